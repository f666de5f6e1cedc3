"""Every code block in the READMEs and the manual runs."""

import re
import shlex
import subprocess
import sys

import pytest
from helpers import RUNS_HERE
from launching import ROOT, launch

# The Trainer's page needs PaddleFormers, so tests/formers runs its Python.
PAGES = [ROOT / "README.md", ROOT / "README.zh-CN.md", *sorted((ROOT / "docs").glob("*.md"))]

# Appended to a documented command, so that it runs its whole path in little time.
SHORTENED = {
    "tools/benchmark.py": ["--shapes", "{shapes}", "--layers", "1", "--repeats", "1", "--threads", "1"],
    "tools/benchmark_host.py": ["--tensors", "100", "--repeats", "1"],
    "tools/benchmark_memory.py": ["--repeats", "1"],
    "tools/benchmark_ranks.py": ["--layers", "1", "--repeats", "1"],
    "tools/benchmark_saving.py": ["--layers", "1", "--repeats", "1"],
    "tools/compare_optimizers.py": ["--steps", "5", "--batch", "2", "--rates", "0.003", "--results", "{tmp}/runs"],
    "tools/soak.py": ["--steps", "200", "--kills", "2"],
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
def test_a_python_block_runs(code, tmp_path, caplog):
    if "ProcessMesh" in code and RUNS_HERE["simulated"]:
        pytest.skip("Paddle cannot reshard on the simulated device.")
    if "fleet.init" in code or "ProcessMesh" in code:
        (tmp_path / "train.py").write_text(code)
        status, logs = launch(2, tmp_path / "train.py", [], tmp_path)
        assert status == 0, logs
    else:
        exec(code, {})
        assert not [record for record in caplog.records if record.name == "paddle_muon"]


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


@pytest.mark.slow
def test_the_preemption_handler_saves_one_step_on_every_rank_and_resumes_exactly(tmp_path):
    (code,) = [code for _, code in blocks("python") if "SIGUSR1" in code]
    report = "\nprint('RESULT', step, model.parameters()[0].numpy().tolist())\n"
    seeded = code.replace("strategy = fleet", "paddle.seed(0)\nstrategy = fleet")
    # One rank alone gets the signal, in the middle of its tenth step.
    signalled = seeded.replace(
        "first = load_checkpoint",
        "from helpers import cut_short\n"
        "from paddle_muon.distributed.sharded_distributor import ShardedDistributor\n"
        "send = lambda: paddle.distributed.get_rank() and signal.raise_signal(signal.SIGUSR1)\n"
        "cut_short(ShardedDistributor, 'finish', 9, send).start()\n"
        "first = load_checkpoint",
    )
    results = []
    for script in (seeded, signalled, seeded):
        (tmp_path / "train.py").write_text(script + report)
        status, logs = launch(2, tmp_path / "train.py", [], tmp_path)
        assert status == 0, logs
        (result,) = {re.search(r"RESULT (.*)", log)[1] for log in logs}
        results.append(result)
    assert results[1].startswith("9 ")
    assert results[2] == results[0]


def test_every_link_leads_somewhere():
    for page in PAGES:
        for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            path = page.parent / target if target else page
            assert path.exists(), f"{page.name} links to {target}"
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE) if anchor else []
            assert not anchor or anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]
