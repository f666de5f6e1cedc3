import ast
import re
from pathlib import Path

import paddle_muon

PACKAGE = Path(paddle_muon.__file__).parent


def test_imports_flow_down_the_table_in_the_docs():
    table = (PACKAGE.parent / "docs/architecture.md").read_text().split("\n## ")[0]
    rows = [re.findall(r"`(\w+)(?:/|\.py)`", line) for line in table.splitlines() if line.startswith("| `")]
    level = {name: number for number, row in enumerate(rows) for name in row} | {"__init__": -1, "__main__": -1}
    for path in PACKAGE.rglob("*.py"):
        parts = path.relative_to(PACKAGE).with_suffix("").parts
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.level == len(parts):
                for target in [node.module.split(".")[0]] if node.module else [alias.name for alias in node.names]:
                    assert level[target] > level[parts[0]], f"{path} imports {target}"
                    assert target != "compat"


# Private in name only: these are how Paddle's wrappers talk to any optimizer.
PADDLES_PROTOCOL = {"_inner_opt", "_apply_optimize", "_set_auxiliary_var", "_hcg"}
# Paddle's and PaddleFormers' own, though the package has attributes of the same names.
PADDLES_PROTOCOL |= {"_groups", "_load_flex_checkpoint", "_wrap_distributed_optimizer"}


def test_no_module_reads_another_ones_private_attributes():
    defined, read = {}, []
    for path in PACKAGE.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.FunctionDef):
                defined.setdefault(node.name, set()).add(path)
            elif isinstance(node, ast.Attribute) and re.match(r"_[a-z]", node.attr):
                if getattr(node.value, "id", None) != "self":
                    read.append((path, node.attr))
                elif isinstance(node.ctx, ast.Store):
                    defined.setdefault(node.attr, set()).add(path)
    ours = [(path.name, name) for path, name in read if path not in defined.get(name, {path})]
    assert [each for each in ours if each[1] not in PADDLES_PROTOCOL and each[0] != "internals.py"] == []
