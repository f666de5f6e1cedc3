"""python -m paddle_muon inspect and export."""

import json
import re
import subprocess
import sys
import tracemalloc

import numpy as np
import paddle
import pytest
import safetensors
from frozen_runs import Run
from helpers import RELEASES, read_exported, values
from paddle import nn
from test_checkpoint import build, fill_disk, flip, part, rewrite, train

from paddle_muon import Muon, load_checkpoint, save_checkpoint
from paddle_muon.commands import exporting, main, progress


@pytest.fixture
def saved(tmp_path):
    model, optimizer = build()
    model.tied = model[0].weight
    model.register_buffer("mask", paddle.to_tensor([True, False, True]))
    train(model, optimizer, [1, 2])
    save_checkpoint(tmp_path / "run", model, optimizer, {"epoch": 7})
    return tmp_path / "run", model


def run(*words):
    main(list(map(str, words)))


def test_inspect_prints_the_step_tensors_sizes_and_rules(saved, capsys):
    run("inspect", saved[0])
    printed = capsys.readouterr()
    for line in (
        r"1.weight +\[4, 6\] +bfloat16 +48 B +Muon +FFNInfo\(.*\) +moment1, master +192 B",
        r"2.bias +\[3\] +bfloat16 +6 B +AdamW +moment1, moment2, master +36 B",
        r"seen +\[\] +int64 +8 B +none",
        "0.weight is tied",
        "Step 2, with 0 skipped",
        "Extra: {'epoch': 7}",
        "Muon: 2 tensors, 42 elements",
        r"Verified 2 files, .*",
    ):
        assert re.search(f"^{line}$", printed.out, re.MULTILINE), line
    assert not printed.err


def test_export_writes_every_name_of_the_model_in_its_own_dtype(saved, tmp_path):
    run("export", saved[0], tmp_path / "out.safetensors")
    found = dict(safetensors.deserialize((tmp_path / "out.safetensors").read_bytes()))
    assert {found[name]["dtype"] for name in ("0.weight", "tied")} == {"BF16"}
    assert (found["seen"]["dtype"], found["mask"]["dtype"]) == ("I64", "BOOL")
    np.testing.assert_equal(
        read_exported(tmp_path / "out.safetensors"), {k: values(v) for k, v in saved[1].state_dict().items()}
    )


@pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.name)
@pytest.mark.parametrize("name", ["normuon", "sharded", "tensor-parallel"])
def test_both_commands_read_what_a_release_saved(release, name, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(exporting, "_CHUNK", 7)
    whole = Run(name)
    load_checkpoint(release / name / "checkpoint", whole.model, whole.optimizer)
    run("export", release / name / "checkpoint", tmp_path / "out")
    np.testing.assert_equal(read_exported(tmp_path / "out"), whole.weights())
    run("inspect", release / name / "checkpoint")
    assert re.search(r"qkv +\[6, 16\] .* QKVInfo", capsys.readouterr().out)


def test_export_holds_less_than_a_large_tensor_in_memory_and_shows_progress(tmp_path, capsys, monkeypatch):
    model = nn.Sequential(*(nn.Linear(1024, 512) for _ in range(6)))
    save_checkpoint(tmp_path, model, Muon(model=model))
    monkeypatch.setattr(exporting, "_CHUNK", 1 << 16)
    monkeypatch.setattr(progress, "_DELAY", 0)
    tracemalloc.start()
    try:
        run("export", tmp_path, tmp_path / "out")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 1.25 * 4 * 1024 * 512
    assert re.search("(?s)Verifying: 100%.*Writing: 100%", capsys.readouterr().err)


@pytest.mark.parametrize("command", ["inspect", "export"])
@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: path / "nowhere", "nowhere/manifest.json does not exist"),
        (lambda path: path / "manifest.json", "does not exist. Give the directory"),
        (lambda path: part(path).parent, "does not exist. Give the directory"),
        (lambda path: flip(part(path), -1), "rank0-0.safetensors is damaged"),
        (lambda path: part(path).unlink(), "rank0-0.safetensors is missing"),
        (lambda path: (path / "manifest.json").write_text(json.dumps([1])) and None, "manifest.json is damaged"),
        (lambda path: rewrite(path, lambda document: document.update(version=9)), "format version 9"),
    ],
)
def test_a_bad_directory_gets_one_line_and_nothing_is_written(command, damage, message, saved, tmp_path, capsys):
    path = damage(saved[0]) or saved[0]
    with pytest.raises(SystemExit, match=f"^{command}: .*{message}.*$"):
        run(command, path, *[tmp_path / "out"] * (command == "export"))
    assert [path.name for path in tmp_path.iterdir()] == ["run"]
    assert capsys.readouterr() == ("", "")


def test_export_never_spoils_a_file(saved, tmp_path, monkeypatch):
    path = saved[0]
    for output, message in [
        (path, "is a directory"),
        (tmp_path / "no" / "out", "does not exist"),
        (path / "manifest.json", "own files"),
        (part(path), "own files"),
    ]:
        with pytest.raises(SystemExit, match=message):
            run("export", path, output)
    (tmp_path / "out").write_text("earlier")
    monkeypatch.setattr("os.fsync", fill_disk)
    with pytest.raises(SystemExit, match=r"Cannot write .*No space"):
        run("export", path, tmp_path / "out")
    assert sorted(each.name for each in tmp_path.iterdir()) == ["out", "run"]
    assert (tmp_path / "out").read_text() == "earlier"


@pytest.mark.cpu
def test_from_a_shell_the_error_is_the_only_line(tmp_path):
    result = subprocess.run([sys.executable, "-m", "paddle_muon", "inspect", tmp_path], capture_output=True, text=True)
    assert (result.returncode, result.stdout, result.stderr.count("\n")) == (1, "", 1)
