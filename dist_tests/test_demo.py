import os
import re
import subprocess
import sys

import pytest
from corpus import Corpus, read_text
from helpers import ON_CARD
from launching import ROOT, launch

from paddle_muon.commands import main

DEMO = ROOT / "tools/train_gpt.py"


def losses(output):
    return [float(loss) for loss in re.findall(r"validation loss (\d+\.\d+)", output)]


def test_the_demo_learns_on_two_ranks_and_resumes_on_one(tmp_path):
    arguments = ["--batch", "8", "--resume", tmp_path / "run", "--offload", tmp_path / "scratch"]
    arguments += ["--bf16", "--overlap"] if ON_CARD else []
    code, (output, _) = launch(2, DEMO, [*arguments, "--steps", "48"], tmp_path)
    assert code == 0, output
    assert "share of work" in output
    assert re.search(r"gradient norm \d.*optimizer \d+% of a step", output)
    assert losses(output)[-1] < float(re.search(r"unigram entropy (\d+\.\d+)", output)[1]) - 0.4
    resumed = subprocess.run([sys.executable, DEMO, *arguments, "--steps", "50"], capture_output=True, text=True)
    assert "from step 48" in resumed.stdout, resumed.stderr
    assert losses(resumed.stdout) == pytest.approx(losses(output)[-1:], abs=0.05)


@pytest.mark.slow
def test_the_demo_resumes_bit_for_bit_with_dropout_on_two_ranks(tmp_path):
    for name, stop in (("whole", 6), ("broken", 3), ("broken", 6)):
        arguments = ["--batch", "4", "--dropout", "0.2", "--steps", "6", "--until", stop, "--resume", tmp_path / name]
        code, logs = launch(2, DEMO, arguments, tmp_path)
        assert code == 0, logs
        main(["export", str(tmp_path / name), str(tmp_path / f"{name}.safetensors")])
    assert "from step 3" in logs[0]
    assert (tmp_path / "whole.safetensors").read_bytes() == (tmp_path / "broken.safetensors").read_bytes()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_text_reads_the_same_however_it_was_saved_and_loses_its_repeats(encoding, newline, tmp_path):
    paragraphs = [f"第 {number} 段\nof the text" for number in range(40)]
    (tmp_path / "text").write_text("\n\n".join(paragraphs * 2), encoding, newline=newline)
    corpus = Corpus(read_text(tmp_path / "text"), 8)
    assert len(corpus.train) + len(corpus.validation) == len("\n\n".join(paragraphs))
    assert corpus.decode(corpus.train).startswith("第 0 段\nof the text\n\n第 1 段")


def test_the_demo_prints_any_text_under_an_ascii_locale(tmp_path):
    (tmp_path / "text").write_text("\n\n".join(f"第 {number} 段文字" for number in range(400)), "utf-8")
    ascii_only = os.environ | {"LC_ALL": "C", "PYTHONCOERCECLOCALE": "0", "PYTHONUTF8": "0"}
    command = [sys.executable, DEMO, "--text", tmp_path / "text", "--steps", "1", "--batch", "1"]
    result = subprocess.run(command, env=ascii_only, capture_output=True)
    assert result.returncode == 0, result.stderr
    assert b"?" in result.stdout.split(b"A sample:")[1]
