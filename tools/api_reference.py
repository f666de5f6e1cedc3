"""Writes docs/api.md from the package's docstrings.

python tools/api_reference.py
"""

from __future__ import annotations

import inspect
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import paddle_muon
from paddle_muon import compat

PAGE = Path(__file__).parents[1] / "docs/api.md"
_FIRST = ("Muon", "MuonShardingOptimizer", "save_checkpoint", "load_checkpoint")
_HEAD = """# API

<!-- Made from the docstrings by tools/api_reference.py. Edit those. -->

These names are imported from `paddle_muon`, and `help()` shows the same text. All other modules are private, apart from
`paddle_muon.compat`. `Muon` also has `get_lr`, `set_lr` and `set_lr_scheduler`, as Paddle's optimizers do.
"""


def public() -> dict[str, Any]:
    names = [*_FIRST, *(name for name in paddle_muon.__all__ if name not in _FIRST)]
    return {name: getattr(paddle_muon, name) for name in names} | {
        f"compat.{name}": getattr(compat, name) for name in compat.__all__
    }


def methods(owner: Any) -> Iterator[tuple[str, Any]]:
    for name, method in vars(owner).items() if inspect.isclass(owner) else ():
        is_own = inspect.isfunction(method) and method.__name__ == name and not name.startswith("_")
        if is_own and method.__doc__ and not method.__doc__.startswith("Not for users"):
            yield name, method


def arguments(thing: Any) -> dict[str, inspect.Parameter]:
    return {name: each for name, each in inspect.signature(thing).parameters.items() if name != "self"}


def sections(thing: Any) -> dict[str, str]:
    """A docstring's text under "", and its Args, Returns and Examples under those names."""
    text, *rest = re.split(r"^(Args|Returns|Examples):\n", inspect.cleandoc(thing.__doc__), flags=re.MULTILINE)
    return {"": text.strip()} | {title: textwrap.dedent(body).strip() for title, body in zip(rest[::2], rest[1::2])}


def described_arguments(thing: Any) -> list[tuple[list[str], str]]:
    items = re.findall(r"^(\w[\w, ]*): (.*(?:\n .*)*)", sections(thing).get("Args", ""), re.MULTILINE)
    return [(names.split(", "), " ".join(text.split())) for names, text in items]


def describe(title: str, name: str, thing: Any) -> Iterator[str]:
    found, parameters = sections(thing), arguments(thing)
    # Defaults and the keyword-only arguments are in the table.
    shown = [f"*{n}" if p.kind == p.VAR_POSITIONAL else n for n, p in parameters.items() if p.kind != p.KEYWORD_ONLY]
    yield title
    yield f"`{name}({', '.join(shown + ['*, ...'] * (len(shown) < len(parameters)))})`"
    yield found[""]
    if parameters:
        rows = ["| Argument | Default | Meaning |", "|---|---|---|"]
        for names, text in described_arguments(thing):
            defaults = [parameters[n].default for n in names if parameters[n].default is not inspect.Parameter.empty]
            cells = (", ".join(f"`{each}`" for each in column) for column in (names, map(repr, defaults)))
            rows.append(f"| {' | '.join(cells)} | {text} |")
        yield "\n".join(rows)
    if "Returns" in found:
        yield f"Returns: {found['Returns']}"
    if "Examples" in found:
        yield f"```pycon\n{found['Examples'].replace('  # doctest: +SKIP', '')}\n```"


def page() -> str:
    parts = []
    for name, thing in public().items():
        parts += describe(f"## {name}", name, thing)
        for method_name, method in methods(thing):
            parts += describe(f"### {name}.{method_name}", method_name, method)
    return "\n".join([_HEAD, "\n\n".join(parts), ""])


if __name__ == "__main__":
    PAGE.write_text(page())
