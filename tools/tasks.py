"""What tools/compare_optimizers.py trains: three small models from scratch, and three fine-tunings."""

from __future__ import annotations

import functools
import sysconfig
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from corpus import Corpus, read_text

CONTEXT = 64


class Run(NamedTuple):
    optimizer: str
    lr: float
    seed: int
    steps: int
    batch: int
    text: str | None
    warmup: float = 0.05
    task: str = "gpt"
    width: int = 96
    decay: float = 0.1


class Task(NamedTuple):
    model: Any
    training_loss: Callable[[int], Any]
    """From the step's number."""
    held_out_loss: Callable[[], float]


@functools.cache
def corpus_of(text: str | None) -> Corpus:
    if text:
        return Corpus(read_text(Path(text)), CONTEXT)
    sources = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    return Corpus("\n\n".join(path.read_text("ascii", errors="ignore") for path in sources), CONTEXT)


def make_task(run: Run) -> Task:
    """It imports Paddle, so only the workers call it."""
    import paddle

    paddle.seed(run.seed)
    return _characters(run) if run.task == "gpt" else _pythia(run) if run.task in ("full", "lora") else _digits(run)


def _characters(run: Run) -> Task:
    from train_gpt import GPT, Config, loss_on, validation_loss

    corpus = corpus_of(run.text)
    model = GPT(Config(len(corpus.alphabet), run.width, context=CONTEXT))
    return Task(
        model,
        lambda step: loss_on(model, corpus.training_windows(step, run.batch, CONTEXT, run.seed)),
        lambda: validation_loss(model, corpus, 256),
    )


def _pythia(run: Run) -> Task:
    from pretrained import Pythia, held_out_text_loss, text_loss

    model = Pythia(lora=run.task == "lora")
    return Task(model, lambda step: text_loss(model, step, run.batch, run.seed), lambda: held_out_text_loss(model))


def _digits(run: Run) -> Task:
    from image_models import ConvNet, ViT, held_out_loss, training_loss

    if run.task == "resnet":
        from pretrained import ResNet

        model = ResNet()
    else:
        model = ViT() if run.task == "vit" else ConvNet()
    return Task(model, lambda step: training_loss(model, step, run.batch, run.seed), lambda: held_out_loss(model))
