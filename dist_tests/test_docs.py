"""Every code block in the READMEs and the manual runs."""

import re
import shlex
import subprocess
import sys

import pytest
from launching import ROOT, launch

# The Trainer's page needs PaddleFormers, so tests/formers runs its Python.
PAGES = [ROOT / "README.md", ROOT / "README.zh-CN.md", *sorted((ROOT / "docs").glob("*.md"))]

# Appended to a documented command, so that it runs its whole path in little time.
SHORTENED = {
    "tools/benchmark.py": ["--shapes", "{shapes}", "--layers", "1", "--repeats", "1", "--threads", "1"],
    "tools/benchmark_host.py": ["--tensors", "100", "--repeats", "1"],
    "tools/benchmark_memory.py": ["--repeats", "1"],
    "tools/benchmark_ranks.py": ["--layers", "1", "--repeats", "1"],
    "tools/compare_optimizers.py": ["--steps", "5", "--batch", "1", "--rates", "0.003", "--results", "{tmp}/runs"],
    "tools/train_gpt.py": ["--steps", "3"],
}


def blocks(language):
    for page in PAGES:
        for number, code in enumerate(re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL), 1):
            if page.name != "paddleformers.md":
                yield f"{page.name}-{number}", code


def commands():
    lines = (line for _, code in blocks("bash") for line in code.splitlines())
    return sorted({tuple(shlex.split(line, comments=True)) for line in lines} - {()})


@pytest.mark.parametrize("code", [pytest.param(code, id=name) for name, code in blocks("python")])
def test_a_python_block_runs(code, tmp_path, recwarn):
    if "fleet.init" in code:
        (tmp_path / "train.py").write_text(code)
        status, logs = launch(2, tmp_path / "train.py", [], tmp_path)
        assert status == 0, logs
    else:
        exec(code, {})
        assert not [warning for warning in recwarn if warning.filename == "<string>"]


@pytest.mark.parametrize("words", [words for words in commands() if words[0] != "python"], ids=" ".join)
def test_a_setup_command_names_a_real_target_or_extra(words):
    """CI runs these itself, or the same installs; a test cannot, from inside them."""
    if words[0] == "make":
        assert subprocess.run([*words, "--dry-run"], cwd=ROOT, capture_output=True).returncode == 0
    else:
        (extra,) = re.fullmatch(r"pip install \.\[(\w+)\]", " ".join(words)).groups()
        assert re.search(rf"^{extra} = \[", (ROOT / "pyproject.toml").read_text(), re.MULTILINE)


@pytest.mark.slow
@pytest.mark.parametrize("words", [words for words in commands() if words[0] == "python"], ids=" ".join)
def test_a_python_command_runs(words, tmp_path):
    shapes = tmp_path / "shapes.json"
    shapes.write_text('{"gpt2-124m": [{"shape": [32, 96], "rule": "muon", "column_blocks": [32, 32, 32]}]}')
    script = next((word for word in words if word in SHORTENED), None)
    arguments = [word.replace("docs/", f"{tmp_path}/") for word in words[1:]]
    arguments += [word.format(shapes=shapes, tmp=tmp_path) for word in SHORTENED.get(script, [])]
    if "paddle.distributed.launch" in words:
        status, logs = launch(2, ROOT / script, arguments[arguments.index(script) + 1 :], tmp_path)
    else:
        result = subprocess.run([sys.executable, *arguments], cwd=ROOT, capture_output=True, text=True)
        status, logs = result.returncode, [result.stdout, result.stderr]
    assert status == 0, logs
    assert re.search(r"\d\.\d", logs[0]), "It printed no figure."


def test_every_link_leads_somewhere():
    for page in PAGES:
        for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            path = page.parent / target if target else page
            assert path.exists(), f"{page.name} links to {target}"
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE) if anchor else []
            assert not anchor or anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]
