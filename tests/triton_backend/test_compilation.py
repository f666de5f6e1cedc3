import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from paddle_muon.backends.triton.products import Tile, candidates

HERE = Path(__file__).parent
# Bytes for one program. sm_86 and sm_89 get sm_80's tiles, with less memory than its 163 KiB.
SHARED_MEMORY = {80: 99 * 1024, 90: 227 * 1024}
OPERAND = {"float16": ".f16", "bfloat16": ".bf16", "float32": ".tf32"}

pytestmark = [pytest.mark.parametrize("arch", SHARED_MEMORY), pytest.mark.xdist_group("compiled")]


@pytest.fixture(scope="module")
def compiled():
    env = {**os.environ, "TRITON_INTERPRET": "0"}
    env["PYTHONPATH"] = os.pathsep.join([str(HERE.parents[1]), *filter(None, [env.get("PYTHONPATH")])])
    command = [sys.executable, str(HERE / "compile_kernels.py")]
    runs = {arch: subprocess.Popen([*command, str(arch)], env=env, stdout=subprocess.PIPE) for arch in SHARED_MEMORY}
    outputs = {arch: run.communicate()[0] for arch, run in runs.items()}
    assert [run.returncode for run in runs.values()] == [0, 0]
    return {arch: [json.loads(line) for line in output.splitlines()] for arch, output in outputs.items()}


def named(records, *names):
    return [record for record in records if record["name"] in names]


def test_every_kernel_and_tile_compiles(compiled, arch):
    names = {"product", "advance", "descend", "measure", "inverse_norms", "rescale", "add_identity", "overlap"}
    names |= {"measure_many", "checksum", "copy_many"}
    names |= {f"{way}_{kind}" for way in ("encode", "decode") for kind in ("int8", "remainders")}
    assert {record["name"] for record in compiled[arch]} == names
    tiles = {(record["dtype"], Tile(*record["tile"])) for record in named(compiled[arch], "product")}
    assert tiles == {(dtype, tile) for dtype in OPERAND for tile in candidates(dtype, arch // 10)}


def test_products_use_tensor_cores_and_accumulate_in_fp32(compiled, arch):
    prefix = "wgmma.mma_async" if arch == 90 else "mma.sync"
    for record in named(compiled[arch], "product"):
        kind = ".f32" + 2 * OPERAND[record["dtype"]]
        assert any(name.startswith(prefix) and kind in name for name in record["instructions"]), record


def test_shared_memory_fits(compiled, arch):
    assert [record for record in compiled[arch] if record["shared"] > SHARED_MEMORY[arch]] == []


def test_no_kernel_uses_atomics(compiled, arch):
    for record in compiled[arch]:
        assert not any(name.startswith(("atom.", "red.")) for name in record["instructions"]), record


def test_passes_over_strided_blocks_load_16_bytes_at_a_time(compiled, arch):
    for record in named(compiled[arch], "advance", "descend", "rescale", "measure_many", "checksum", "copy_many"):
        assert any(name.startswith("ld.global.v4") for name in record["instructions"]), record
