"""Fails if code that depends on the device or the back end was not run by any test.

`make coverage` measures the tests, and then runs this.
"""

from __future__ import annotations

import ast
import re
import sys
from collections.abc import Iterator
from pathlib import Path

import coverage

PACKAGE = Path(__file__).parents[1] / "paddle_muon"
# Every line and branch of these files must run.
DEVICE_FILES = re.compile(
    r"core/device|backends/(select|paddle_ops|triton/.*)|distributed/(transport|backend_agreement)|state/offload"
)
# In the other files, so must every statement that asks one of these questions, with all that it guards.
QUESTION = re.compile(
    r"\b(is_(cpu|cuda|pinned|\w+_place|compiled_with_\w+)|has_kernel|capability|product_dtypes|rounds_to_nearest"
    r"|carries|interpreting|timing_events|_events|FLAGS_\w+|paddle\.device|get_device"
    r"|(group|world|transport)\.backend|backend(?= [!=]=)|backend\.(name|converts|why_no_kernels))\b"
)
# These choose within one line, where coverage cannot see which way was taken.
_CHOICES = (ast.IfExp, ast.BoolOp)


def asks(node: ast.AST) -> bool:
    return bool(QUESTION.search(ast.unparse(node)))


def dependent_lines(tree: ast.Module) -> set[int]:
    lines: set[int] = set()
    for node in ast.walk(tree):
        is_simple = isinstance(node, ast.stmt) and not hasattr(node, "body")
        if (is_simple and asks(node)) or (isinstance(node, ast.If) and asks(node.test)):
            lines.update(range(node.lineno, node.end_lineno + 1))
    return lines


def hidden_calls(tree: ast.Module) -> Iterator[int]:
    """The lines where an answer about the device decides, unseen, whether a call is made.

    The condition of an `if` statement hides none: once both branches are taken, all its operands have been evaluated.
    """
    conditions = {node.test for node in ast.walk(tree) if isinstance(node, ast.If)}
    for node in ast.walk(tree):
        if isinstance(node, _CHOICES) and node not in conditions:
            parts = node.values if isinstance(node, ast.BoolOp) else [node.test, node.body, node.orelse]
            first = next((index for index, part in enumerate(parts) if asks(part)), len(parts))
            if any(isinstance(each, ast.Call) for part in parts[first + 1 :] for each in ast.walk(part)):
                yield node.lineno


def problems(measured: coverage.Coverage, path: Path) -> Iterator[tuple[int, str]]:
    tree = ast.parse(path.read_bytes())
    whole = DEVICE_FILES.fullmatch(path.relative_to(PACKAGE).with_suffix("").as_posix())
    dependent = dependent_lines(tree)
    unrun = measured.analysis2(str(path))[3]
    one_way = [line for line, (exits, taken) in measured.branch_stats(str(path)).items() if 0 < taken < exits]
    yield from ((line, "never ran") for line in unrun if whole or line in dependent)
    yield from ((line, "went only one way") for line in one_way if whole or line in dependent)
    yield from ((line, "hides a call from coverage; use an if statement") for line in hidden_calls(tree))


def main() -> None:
    measured = coverage.Coverage()
    measured.load()
    found = [
        f"{path.relative_to(PACKAGE.parent)}:{line}: {problem}"
        for path in sorted(PACKAGE.rglob("*.py"))
        for line, problem in sorted(problems(measured, path))
    ]
    if found:
        sys.exit("\n".join([*found, "Only a card would run this code. Test it on the simulated device, or delete it."]))
    print("Every line and branch that depends on the device or the back end has run.")


if __name__ == "__main__":
    main()
