"""The page's examples and the fine-tuning tool, run as a user would."""

import re
import subprocess
import sys
from pathlib import Path

import finetune
import numpy as np
import pytest
from tiny import WORDS, make_model
from tokenizers import Tokenizer, models, pre_tokenizers

ROOT = Path(__file__).parents[2]
EXAMPLES = re.findall(r"```python\n(.*?)```", (ROOT / "docs/paddleformers.md").read_text(), re.DOTALL)
SHORT = ["--context", "8", "--batch", "4"]


def run(directory, *arguments):
    result = subprocess.run([sys.executable, *map(str, arguments)], cwd=directory, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:]
    return result.stdout + result.stderr  # The Trainer logs to the second.


@pytest.mark.parametrize("example", EXAMPLES, ids=["install", "mixin", "upstream"])
def test_each_example_runs_and_uses_both_rules(example, tmp_path):
    (tmp_path / "example.py").write_text(example)
    summary = run(tmp_path, "example.py").lower()
    assert re.search(r"muon .*_proj.weight|linear_0.w_0 .* muon", summary)
    assert re.search(r"embed.* adamw|adamw .*embed", summary)


@pytest.fixture(scope="module")
def pretrained(tmp_path_factory):
    from transformers import PreTrainedTokenizerFast

    folder = tmp_path_factory.mktemp("pretrained")
    words = Tokenizer(models.WordLevel({f"w{number}": number for number in range(WORDS)}, unk_token="w0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)
    make_model("llama").save_pretrained(str(folder))
    (folder / "text.txt").write_text(" ".join(f"w{1 + number % 13}" for number in range(900)))
    (folder / "short.txt").write_text("w1 w2 w3")
    (folder / "latin.txt").write_bytes("café".encode("latin-1"))
    return folder


def held_out_losses(output):
    return tuple(map(float, re.search(r"held-out loss: (\S+) before, (\S+) after", output).groups()))


def test_finetuning_lowers_the_loss_and_saves_a_model_that_loads(pretrained, tmp_path):
    tool = [ROOT / "tools/finetune.py", pretrained / "text.txt", *SHORT, "--learning-rate", "0.02"]
    first = run(tmp_path, *tool, "--model", pretrained, "--output", "tuned", "--compare")
    before, after = held_out_losses(first)
    assert after < 0.6 * before
    assert len(re.findall(r"^step \d+: loss", first, re.MULTILINE)) == 10
    assert "a plain Paddle loop" in first
    again, _ = held_out_losses(run(tmp_path, *tool, "--model", "tuned", "--steps", "1"))
    assert again == pytest.approx(after, abs=2e-3)


def test_held_out_windows_share_no_token_with_training():
    training, held_out = finetune.cut_windows(list(range(1000)), 8, 4)
    assert len(held_out) == finetune.HELD_OUT and not np.intersect1d(training.tokens, held_out.tokens).size


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["absent.txt"], "cannot read absent.txt"),
        (["latin.txt"], "is not UTF-8"),
        (["short.txt"], "it has 3 tokens, and 108 are needed"),
        (["text.txt", "--steps", "0"], "0 is not positive"),
        (["text.txt", "--learning-rate", "nan"], "nan is not a positive number"),
        (["text.txt", "--output", "."], "is in use"),
    ],
)
def test_bad_input_gets_a_message(installed, pretrained, monkeypatch, capsys, arguments, message):
    monkeypatch.chdir(pretrained)
    with pytest.raises(SystemExit):
        finetune.main([*arguments, *SHORT, "--model", str(pretrained)])
    assert message in capsys.readouterr().err
