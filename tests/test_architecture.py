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


def test_the_exported_names_are_the_documented_ones():
    api = (PACKAGE.parent / "docs/api.md").read_text()
    assert set(paddle_muon.__all__) == set(re.findall(r"(?:^|\| |, )`(\w+)\([^`]*`", api, re.MULTILINE)) - set(
        dir(paddle_muon.Muon)
    )
