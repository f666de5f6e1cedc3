"""Every flag, private name and operator that the package uses exists in the installed Paddle."""

import ast
import importlib
import inspect
import pkgutil
import re
from pathlib import Path

import paddle
import pytest
from gpu_kernels import GPU_KERNELS, only_gpu_kernels
from paddle.base import core
from paddle.distributed import fleet
from paddle.distributed.fleet.meta_parallel.sharding import group_sharded_stage2, group_sharded_stage3

import paddle_muon
from paddle_muon.core.device import Device
from paddle_muon.tracing import moves, products

PADDLE = Path(paddle.__file__).parent
SOURCES = {path: path.read_text() for path in Path(paddle_muon.__file__).parent.rglob("*.py")}
TREES = {path: ast.parse(source) for path, source in SOURCES.items()}

# What a CPU build may lack: a file in the wheels of both 3.0.0 and 3.3.1, and its text that shows the name.
GPU_ONLY = {
    "FLAGS_gemm_use_half_precision_compute_type": (
        "include/paddle/phi/kernels/funcs/blas/blas_impl.cu.h",
        "FLAGS_gemm_use_half_precision_compute_type",
    ),
    "cuda_stream": ("utils/dlpack.py", ".cuda_stream"),
    "elapsed_time": ("device/__init__.py", "event_base.elapsed_time"),
    # paddle/fluid/pybind/pybind.cc binds these two under those names. The CPU build of 3.3.1 has them too.
    "get_cublas_switch": ("include/paddle/phi/backends/context_pool.h", "bool AllowTF32Cublas("),
    "set_cublas_switch": ("include/paddle/phi/backends/context_pool.h", "void SetAllowTF32Cublas("),
}
# The package asks whether these exist before it uses them.
NEWER_THAN_3_0 = {"XPUPinnedPlace", "_clear_to_zero_allocation", "_holder_size", "masked_fill", "masked_fill_"}
ABSENT_HERE = GPU_ONLY.keys() | (NEWER_THAN_3_0 if paddle.__version__.startswith("3.0.") else set())
# Triton's, importlib's, a named tuple's, and the suites'.
NOT_PADDLES = {"_active", "_initializing", "_fields", "_replace", "_collect_params"}


def nodes(kind):
    return [node for tree in TREES.values() for node in ast.walk(tree) if isinstance(node, kind)]


def test_every_flag_exists():
    flags = {flag for source in SOURCES.values() for flag in re.findall(r"FLAGS_\w+", source)}
    assert "FLAGS_use_stride_kernel" in flags
    assert [flag for flag in flags - ABSENT_HERE if flag not in core.globals()] == ["FLAGS_selected_cpus"]
    assert "FLAGS_selected_cpus" in (Path(paddle.__file__).parent / "distributed/launch/context/device.py").read_text()


def imported_from_paddle(tree):
    """Each local name, with its full one."""
    found = {}
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            found |= {alias.asname or alias.name: alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom) and not node.level:
            found |= {alias.asname or alias.name: f"{node.module}.{alias.name}" for alias in node.names}
    return {local: full for local, full in found.items() if full.split(".")[0] == "paddle"}


def exists(dotted):
    try:
        pkgutil.resolve_name(dotted)
    except (AttributeError, ImportError):
        return False
    return True


def test_every_name_in_paddles_modules_exists():
    used = set()
    for tree in TREES.values():
        imported = imported_from_paddle(tree)
        used.update(imported.values())
        for node in ast.walk(tree):
            if isinstance(node, ast.Attribute) and re.fullmatch(r"[\w.]+", dotted := ast.unparse(node)):
                root, _, rest = dotted.partition(".")
                if root in imported and not dotted.startswith("fleet.fleet."):  # fleet.init sets its attributes.
                    used.add(f"{imported[root]}.{rest}")
    assert "paddle._C_ops.adamw_" in used
    assert [name for name in used if not ABSENT_HERE & set(name.split(".")) and not exists(name)] == []


def attributes_of_paddles_objects():
    compiled = [paddle.Tensor, core.DenseTensor, core.Place, core.ProcessGroup, core.Tracer]
    modules = [paddle, paddle.base.framework, paddle._C_ops, core, core.eager, paddle.distributed.auto_parallel.api]
    written = [
        paddle.nn.Layer,
        paddle.nn.layer.conv,
        paddle.nn.clip,
        paddle.optimizer.Optimizer,
        paddle.amp.AmpScaler,
        paddle.regularizer,
        paddle.DataParallel,
        paddle.jit.dy2static.program_translator.StaticFunction,
        fleet.Fleet,
        fleet.meta_optimizers.dygraph_optimizer.HybridParallelOptimizer,
        group_sharded_stage2,
        group_sharded_stage3,
        importlib.import_module(group_sharded_stage2.GroupShardedOptimizerStage2.__module__),
    ]
    names = {name for owner in compiled + modules for name in dir(owner)}
    return names.union(*(re.findall(r"(?:def |\.)(_\w+)", inspect.getsource(owner)) for owner in written))


def test_every_private_attribute_exists():
    attributes = nodes(ast.Attribute)
    ours = {node.name for node in nodes(ast.FunctionDef)}
    ours |= {node.id for node in nodes(ast.Name) if isinstance(node.ctx, ast.Store)}
    ours |= {node.attr for node in attributes if isinstance(node.ctx, ast.Store) and ast.unparse(node.value) == "self"}
    used = {node.attr for node in attributes}
    for call in nodes(ast.Call):
        if ast.unparse(call.func).endswith(("getattr", "hasattr")):
            used.update(node.value for node in call.args[1:2] if isinstance(node, ast.Constant))
    private = {name for name in used if re.match(r"_[a-zA-Z]", name)} - ours - NOT_PADDLES
    assert "_start_coalescing" in private
    assert private - attributes_of_paddles_objects() - ABSENT_HERE == set()


@pytest.mark.skipif(paddle.__version__.startswith("3.0."), reason="some are newer")
def test_every_operator_that_has_a_rule_exists():
    names = {*moves._RULES, *moves.RESHAPES, *products._MATMULS} - {"getitem", "setitem"}
    assert [name for name in names if not hasattr(paddle._C_ops, name)] == []


def test_every_kernel_exists():
    assert GPU_KERNELS.keys() - core._get_registered_phi_kernels("all").keys() == set()


@pytest.mark.simulated
def test_a_kernel_that_a_cuda_build_lacks_fails_a_test(monkeypatch):
    with (
        monkeypatch.context() as patch,
        pytest.raises(AssertionError, match=r"may lack \[\('eye', 'float32'\)\]"),
        only_gpu_kernels(),
        Device.default().plain_arithmetic(),
    ):
        patch.setitem(GPU_KERNELS, "eye", ["float64"])
        paddle.eye(2)


@pytest.mark.parametrize("name", GPU_ONLY)
def test_what_only_a_gpu_build_has_is_in_this_versions_source(name):
    file, text = GPU_ONLY[name]
    assert text in (PADDLE / file).read_text()
    assert any(name in source for source in SOURCES.values())
