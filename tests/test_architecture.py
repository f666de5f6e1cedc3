"""The package keeps to its layers, and to one home for Paddle's private API."""

import ast
import functools
import re
from pathlib import Path

import pytest

import paddle_muon

PACKAGE = Path(paddle_muon.__file__).parent
TREES = {path.relative_to(PACKAGE).as_posix(): ast.parse(path.read_text()) for path in PACKAGE.rglob("*.py")}
CLASSES = {node.name: node for tree in TREES.values() for node in ast.walk(tree) if isinstance(node, ast.ClassDef)}
OUTSIDE = {name: tree for name, tree in TREES.items() if not name.startswith("_paddle/")}


def imports_of(name, tree):
    """The path of each thing that a module imports from the package, without its suffix."""
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and node.level:
            parent = [*name.split("/")[: -node.level], *(node.module.split(".") if node.module else ())]
            yield from ("/".join([*parent, alias.name]) for alias in node.names)


def test_imports_flow_down_the_table_in_the_docs():
    table = (PACKAGE.parent / "docs/architecture.md").read_text().split("\n## ")[0]
    cells = [line.split("|")[1] for line in table.splitlines() if line.startswith("| `")]
    rows = {name: number for number, cell in enumerate(cells) for name in re.findall(r"`([\w/]+?)(?:/|\.py)`", cell)}
    rows |= {"__init__": -1, "__main__": -1}

    def layer(path):
        return max((name for name in rows if f"{path}/".startswith(f"{name}/")), key=len)

    for name, tree in TREES.items():
        own = layer(name.removesuffix(".py"))
        for other in {layer(path) for path in imports_of(name, tree)} - {own}:
            assert rows[other] > rows[own], f"{name} imports {other}"
            assert other != "compat"


PUBLIC_MODULES = {
    "paddle",
    "paddle.distributed",
    "paddle.distributed.fleet.meta_parallel",
    "paddle.optimizer",
    "paddle.optimizer.lr",
    "paddle.regularizer",
}
INNER_MODULES = re.compile(r"paddle\.(base|framework|pir|_[a-zA-Z]\w*)\b|\bfleet\.(fleet|base|meta_optimizers|utils)\b")
NOT_PADDLES = {
    "backends/triton/launch.py": {"_active"},  # Triton's.
    "checkpoint/background.py": {"_exit"},  # C's.
    "compat/formers.py": {"_load_flex_checkpoint", "_new_gradclip", "_wrap_distributed_optimizer"},
    "compat/suites.py": {"_collect_params", "_inherited_"},
    "compat/patching.py": {"_initializing"},  # importlib's.
    **{f"distributed/{name}.py": {"_replace"} for name in ("block_exchange", "buckets", "reshard")},  # A named tuple's.
    "rules/sizing.py": {"_fields"},
}


def defined_in(tree):
    for node in ast.walk(tree):
        if isinstance(node, (ast.FunctionDef, ast.ClassDef)):
            yield node.name
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            yield node.id
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store) and ast.unparse(node.value) == "self":
            yield node.attr


def private_uses(tree, inherited=()):
    """Each use of a private name that the module has not made, or of one of Paddle's inner modules."""
    own = set(defined_in(tree))
    for node in ast.walk(tree):
        names, known = [], own
        if isinstance(node, ast.Attribute):
            yield from [ast.unparse(node)] if INNER_MODULES.fullmatch(ast.unparse(node)) else []
            names, known = [node.attr], own.union(inherited if ast.unparse(node.value) == "self" else ())
        elif isinstance(node, ast.Call) and re.search(r"attr|\.set|\.get|\.pop|\.object", ast.unparse(node.func)):
            names = [each.value for each in node.args if isinstance(each, ast.Constant)]
        elif isinstance(node, ast.Subscript) and isinstance(node.slice, ast.Constant):
            names = [node.slice.value]
        elif isinstance(node, ast.Import):
            modules = (alias.name for alias in node.names)
            yield from (name for name in modules if name.split(".")[0] == "paddle" and name not in PUBLIC_MODULES)
        elif isinstance(node, ast.ImportFrom) and not node.level and node.module.split(".")[0] == "paddle":
            full = [f"{node.module}.{alias.name}" for alias in node.names]
            yield from (name for name in full if node.module not in PUBLIC_MODULES or INNER_MODULES.search(name))
            names = [alias.name for alias in node.names]
        yield from (name for name in names if re.fullmatch(r"_[a-zA-Z]\w*", str(name)) and name not in known)


def inherited_in(tree):
    """What the package's own base classes give the module's classes. Paddle's names among those do not count."""
    bases = [ast.unparse(base) for node in ast.walk(tree) if isinstance(node, ast.ClassDef) for base in node.bases]
    return {name for base in bases if base in CLASSES for name in defined_in(CLASSES[base])} - paddles_protocol()


@functools.cache
def paddles_protocol():
    """The private names in Paddle's optimizers, which ours derive from."""
    from paddle.distributed.fleet.meta_optimizers.dygraph_optimizer import dygraph_sharding_optimizer
    from paddle.optimizer import adamw, optimizer

    sources = (Path(module.__file__).read_text() for module in (optimizer, adamw, dygraph_sharding_optimizer))
    return {name for source in sources for name in re.findall(r"(?:def |self\.)(_[a-z]\w*)", source)}


def test_no_private_name_of_paddles_or_of_another_module_is_used_outside_its_home():
    found = {
        name: set(private_uses(tree, inherited_in(tree))) - NOT_PADDLES.get(name, set())
        for name, tree in OUTSIDE.items()
    }
    assert {name: uses for name, uses in found.items() if uses} == {}


@pytest.mark.parametrize("name", ["optimizer.py", "sharded_optimizer.py", "compat/upstream.py"])
def test_the_optimizers_leave_paddles_private_protocol_to_the_adapters(name):
    assert set(defined_in(TREES[name])) & paddles_protocol() == set()


@pytest.mark.parametrize(
    "line",
    [
        "tensor._slice(0, 2)",
        "self._learning_rate",
        "optimizer._grad_clip = None",
        "getattr(optimizer, '_inner_opt', None)",
        "vars(layer)['_parameters']",
        "paddle._C_ops.sgd_(x)",
        "paddle.base.core.Place()",
        "fleet.fleet",
        "import paddle.base",
        "from paddle import base",
        "from paddle import _C_ops",
        "from paddle.amp.auto_cast import amp_global_state",
    ],
)
def test_each_way_to_reach_a_private_name_is_seen(line):
    assert list(private_uses(ast.parse(line)))
