"""Fine-tunes a pretrained model on a text file, with PaddleFormers' Trainer and Muon.

    python tools/finetune.py notes.txt --steps 50 --output tuned

It needs PaddleFormers: see docs/paddleformers.md.
"""

from __future__ import annotations

import argparse
import importlib.util
import math
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import paddle
from corpus import read_text

from paddle_muon import compat
from paddle_muon.state.manager import find_state

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
HELD_OUT = 8  # Windows that training never sees.


class Windows(paddle.io.Dataset):
    def __init__(self, tokens: np.ndarray) -> None:
        self.tokens = tokens

    def __len__(self) -> int:
        return len(self.tokens)

    def __getitem__(self, index: int) -> dict[str, np.ndarray]:
        # PaddleFormers' models do not shift the labels themselves.
        return {"input_ids": self.tokens[index, :-1], "labels": self.tokens[index, 1:]}


def make_parser() -> argparse.ArgumentParser:
    def count(text: str) -> int:
        if int(text) < 1:
            raise argparse.ArgumentTypeError(f"{text} is not positive")
        return int(text)

    def rate(text: str) -> float:
        if not 0 < float(text) < math.inf:
            raise argparse.ArgumentTypeError(f"{text} is not a positive number")
        return float(text)

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text", nargs="?", type=Path, help="a UTF-8 file (default: Python's help topics)")
    parser.add_argument("--model", default=DEFAULT_MODEL, help="a Hugging Face name or a folder (%(default)s)")
    parser.add_argument("--steps", type=count, default=10)
    parser.add_argument("--batch", type=count, default=2, help="windows in a step")
    parser.add_argument("--context", type=count, default=64, help="tokens in a window")
    parser.add_argument("--learning-rate", type=rate, default=2e-4)
    parser.add_argument("--qkv-mode", choices=("split_head", "split_qkv", "fused_qkv"), default="split_qkv")
    parser.add_argument("--output", type=Path, help="a new folder for the tuned model")
    parser.add_argument("--compare", action="store_true", help="also time one step of a plain Paddle loop")
    return parser


def find_model(name: str) -> str:
    from huggingface_hub import snapshot_download

    if Path(name).is_dir():
        return name
    return snapshot_download(name, allow_patterns=["*.json", "*.safetensors", "*.txt", "*.model"])


def cut_windows(ids: list[int], context: int, batch: int) -> tuple[Windows, Windows]:
    """Training and held-out windows, which share no token."""
    count, needed = len(ids) // (context + 1), HELD_OUT + batch
    if count < needed:
        raise ValueError(f"it has {len(ids)} tokens, and {needed * (context + 1)} are needed. Lower --context.")
    windows = np.array(ids[: count * (context + 1)], np.int64).reshape(count, context + 1)
    windows = np.random.default_rng(0).permutation(windows)
    return Windows(windows[HELD_OUT:]), Windows(windows[:HELD_OUT])


@paddle.no_grad()
def mean_loss(model: Any, windows: Windows) -> float:
    model.eval()
    rows = ({key: paddle.to_tensor(ids[None]) for key, ids in windows[i].items()} for i in range(len(windows)))
    loss = statistics.mean(model(**row)[0].item() for row in rows)
    model.train()
    return loss


def now() -> float:
    if paddle.get_device() != "cpu":
        paddle.device.synchronize()
    return time.perf_counter()


def train(model: Any, windows: Windows, options: argparse.Namespace, directory: str) -> Any:
    from paddleformers.trainer import PrinterCallback, Trainer, TrainerCallback, TrainingArguments

    whole: list[float] = []
    stepping: list[float] = []

    class Report(TrainerCallback):
        def on_step_begin(self, *_: Any, **__: Any) -> None:
            self.step_began = now()

        def on_optimizer_begin(self, *_: Any, **__: Any) -> None:
            self.optimizer_began = now()

        def on_optimizer_end(self, *_: Any, **__: Any) -> None:
            stepping.append(now() - self.optimizer_began)
            whole.append(now() - self.step_began)

        def on_log(self, _: Any, state: Any, __: Any, logs: dict[str, Any], **___: Any) -> None:
            if "loss" in logs:
                times = f"{whole[-1]:.2f} s, of which the optimizer {stepping[-1]:.2f} s"
                print(f"step {state.global_step}: loss {logs['loss']:.3f}, {times}", flush=True)

    arguments = TrainingArguments(
        output_dir=directory,
        optim="muon",
        muon_qkv_update_mode=options.qkv_mode,
        learning_rate=options.learning_rate,
        max_steps=options.steps,
        per_device_train_batch_size=options.batch,
        device=paddle.get_device().split(":")[0],
        amp_master_grad=False,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
    )
    trainer = Trainer(model=model, args=arguments, train_dataset=windows, callbacks=[Report()])
    trainer.remove_callback(PrinterCallback)
    trainer.train()
    print(f"median step: {statistics.median(whole):.2f} s; the optimizer: {statistics.median(stepping):.2f} s")
    return trainer.optimizer


def time_plain_loop(optimizer: Any) -> float:
    """One step on zero weights of the shapes of Muon's blocks. It leaves out the AdamW parameters and the clip."""
    from contenders import PaddleLoop
    from shapes import Row

    rows = [
        Row(spec.name, shape)
        for spec in find_state(optimizer).specs
        if spec.is_muon
        for shape, count in spec.layout.unit_blocks().items()
        for _ in range(count * spec.layout.units)
    ]
    return PaddleLoop(rows).timed_step()


def main(argv: list[str] | None = None) -> None:
    parser = make_parser()
    options = parser.parse_args(argv)
    if importlib.util.find_spec("paddleformers") is None:
        parser.error('PaddleFormers is not installed. Run: pip install ".[paddleformers]"')
    if options.output and options.output.exists() and (options.output.is_file() or any(options.output.iterdir())):
        parser.error(f"{options.output} is in use. Give --output a new or empty folder.")
    try:
        text = read_text(options.text)
    except (OSError, ValueError) as error:
        parser.error(f"cannot read {options.text}: {error}")

    compat.install()
    from paddleformers.transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer
    from paddleformers.utils.log import logger

    logger.set_level("ERROR")
    try:
        folder = find_model(options.model)
        config, tokenizer = AutoConfig.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    except (OSError, ValueError) as error:
        parser.error(f"cannot load the model {options.model}: {error}")
    try:
        ids = tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
        training, held_out = cut_windows(ids, options.context, options.batch)
    except ValueError as error:
        parser.error(f"cannot train on {options.text or 'the help topics'}: {error}")
    config.use_cache = False
    if paddle.get_device() == "cpu":  # The fused kernels are for GPUs.
        config.fuse_rms_norm = config.apply_rope_fusion = False
    model = AutoModelForCausalLM.from_pretrained(folder, config=config, dtype="float32")

    before = mean_loss(model, held_out)
    with tempfile.TemporaryDirectory() as directory:
        optimizer = train(model, training, options, directory)
    print(f"held-out loss: {before:.3f} before, {mean_loss(model, held_out):.3f} after", flush=True)
    if options.output:
        model.save_pretrained(str(options.output))
        tokenizer.save_pretrained(str(options.output))
        print(f"saved to {options.output}")
    if options.compare:
        print(f"a plain Paddle loop, on the same matrices: {time_plain_loop(optimizer):.2f} s")


if __name__ == "__main__":
    main()
