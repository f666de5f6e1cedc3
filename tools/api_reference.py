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

Import these names from `paddle_muon`; everything else in it is private. `help()` shows the same text, with an example.
`Muon` also has `get_lr`, `set_lr` and `set_lr_scheduler`, as Paddle's optimizers do.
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


def spelled(parameter: inspect.Parameter) -> str:
    """An argument as a signature shows it, with its default."""
    return f"`{parameter.replace(annotation=parameter.empty)}`"


def argument_lists(thing: Any) -> Iterator[str]:
    """The arguments that may go by position, and then the keyword-only ones."""
    parameters = arguments(thing)
    order = list(parameters)
    positional, keyword_only = [], []
    for names, text in sorted(described_arguments(thing), key=lambda item: order.index(item[0][0])):
        is_keyword_only = parameters[names[0]].kind == inspect.Parameter.KEYWORD_ONLY
        items = keyword_only if is_keyword_only else positional
        items.append(f"- {', '.join(spelled(parameters[name]) for name in names)}: {text}")
    if positional:
        yield "\n".join(positional)
    if keyword_only:
        yield "By keyword:"
        yield "\n".join(keyword_only)


def describe(title: str, thing: Any) -> Iterator[str]:
    found = sections(thing)
    yield title
    yield found[""]
    yield from argument_lists(thing)
    if "Returns" in found:
        yield f"Returns: {found['Returns']}"


def page() -> str:
    parts = []
    for name, thing in public().items():
        parts += describe(f"## {name}", thing)
        for method_name, method in methods(thing):
            parts += describe(f"### {name}.{method_name}", method)
    return "\n".join([_HEAD, "\n\n".join(parts)]) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page())
