"""Removes each of the package's waits in turn, in a copy of the checkout, and expects a test to fail.

python tools/simulated_device python tools/remove_waits.py [PART OF A FILE NAME]
"""

from __future__ import annotations

import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[1]
# A wait for a collective or a stream becomes a call that only evaluates its arguments.
_WAIT = re.compile(r"\.(wait|wait_event|synchronize)\(")
_NO_WAIT = ".__class__ and (lambda *_: None)("
# The waits in checkpoint/ are for threads. That in backend_agreement.py matters only under the real NCCL.
# That in compat/ needs the Trainer's environment.
_NOT_THE_DEVICE = "triton|^checkpoint/|^compat/|backend_agreement"
_RANKS = "dist_tests/test_ranks.py"
_FORWARD_OVERLAP = [[_RANKS, "-k", "[sharding2- and (however_a or whatever_follows or freed_weights or is_compiled)"]]
_AUTO_PARALLEL = [[_RANKS, "-k", "any_placements and uneven-plain and not sharding2"]]
_TENSOR_PARALLEL = [[_RANKS, "-k", "[tensor2-every_layout and normuon"]]
# The quickest tests that reach each file's waits.
_TESTS = {
    "state/offload.py": [["tests/test_offload.py", "-k", "host"]],
    "state/manager.py": [["tests/test_offload.py", "-k", "host_waits"]],
    "state/limits.py": [[_RANKS, "-k", "hyperball_sees"]],
    "qk_clip.py": [[_RANKS, "-k", "qk_clip_scales"]],
    "step/clipping.py": [[_RANKS, "-k", "[sharding3-every_clip"]],
    "step/metrics.py": [["tests/test_metrics.py"], [_RANKS, "-k", "[sharding2-each_level"]],
    "distributed/transport.py": [[_RANKS, "-k", "[sharding2-the_update_comes"]],
    "distributed/ownership.py": [[_RANKS, "-k", "[sharding3-every_clip"]],
    "distributed/tensor_parallel.py": _TENSOR_PARALLEL,
    "distributed/reshard.py": _TENSOR_PARALLEL,
    "distributed/flat_slice_rule.py": [[_RANKS, "-k", "flat_slices_of_tensor and plain"]],
    "distributed/mesh_gradients.py": _AUTO_PARALLEL,
    "distributed/gradients.py": [
        [_RANKS, "-k", "[sharding2- and (unused_w or dropped or wrong_num or may_scale)"],
        [_RANKS, "-k", "[data2-sharding2- and (overlap_matches or any_order)"],
    ],
    "distributed/sharded_gradients.py": [[_RANKS, "-k", "[sharding3- and any_order"]],
    "distributed/forward_overlap.py": _FORWARD_OVERLAP,
    "distributed/weights.py": [*_FORWARD_OVERLAP, ["dist_tests/test_across_jobs.py", "-k", "may_exit"]],
    "distributed/sharded_distributor.py": _FORWARD_OVERLAP,
}


def main(only: str = "") -> int:
    survivors = 0
    with tempfile.TemporaryDirectory() as directory:
        copy = shutil.copytree(ROOT, Path(directory, "copy"), ignore=shutil.ignore_patterns(".*", "build", "log"))

        def passes(arguments: list[str]) -> bool:
            result = subprocess.run([sys.executable, "-m", "pytest", "-x", *arguments], cwd=copy, capture_output=True)
            if result.returncode not in (0, 1):
                sys.exit(f"pytest {arguments} did not run:\n{result.stdout.decode()[-2000:]}")
            return result.returncode == 0

        for path in sorted((copy / "paddle_muon").rglob("*.py")):
            name, source = path.relative_to(copy / "paddle_muon").as_posix(), path.read_text()
            waits = list(_WAIT.finditer(source)) if only in name and not re.search(_NOT_THE_DEVICE, name) else []
            waits = [wait for wait in waits if "`" not in source[wait.start() : source.index("\n", wait.start())]]
            if waits and not all(map(passes, _TESTS[name])):
                sys.exit(f"The tests for {name} fail even with every wait.")
            for wait in waits:
                path.write_text(source[: wait.start()] + _NO_WAIT + source[wait.end() :])
                survived = all(map(passes, _TESTS[name]))
                survivors += survived
                line = source.count("\n", 0, wait.start()) + 1
                print(f"{name}:{line}: {'NO TEST FAILS' if survived else 'a test fails'}", flush=True)
            path.write_text(source)
    return 1 if survivors else 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
