"""Trains a small character-level GPT with Muon, on one process or sharded over several.

python tools/train_gpt.py
python -m paddle.distributed.launch --nproc_per_node 2 tools/train_gpt.py     # CPU
python -m paddle.distributed.launch --devices 0,1 tools/train_gpt.py --bf16   # GPU
"""

from __future__ import annotations

import argparse
import functools
import math
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gloo_support
import numpy as np
import paddle
import paddle.distributed as dist
import paddle.nn.functional as F
from corpus import Corpus, read_text
from paddle import Tensor, nn
from paddle.distributed import fleet
from tqdm import tqdm

from paddle_muon import Muon, MuonShardingOptimizer, load_checkpoint, save_checkpoint


@dataclass
class Config:
    vocabulary: int
    width: int = 96
    layers: int = 3
    heads: int = 4
    kv_heads: int = 2
    context: int = 64
    dropout: float = 0.0


class Block(nn.Layer):
    def __init__(self, config: Config) -> None:
        super().__init__()
        width, self.kv_heads = config.width, config.kv_heads
        self.head_dim, self.group = width // config.heads, config.heads // config.kv_heads
        self.attention_norm, self.mlp_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv_proj = nn.Linear(width, (config.heads + 2 * config.kv_heads) * self.head_dim, bias_attr=False)
        self.o_proj = nn.Linear(width, width, bias_attr=False)
        self.gate_up_proj = nn.Linear(width, 2 * 3 * width, bias_attr=False)
        self.down_proj = nn.Linear(3 * width, width, bias_attr=False)
        self.dropout = nn.Dropout(config.dropout)

    def attend(self, x: Tensor, mask: Tensor) -> Tensor:
        batch, length, width = x.shape
        # Grouped order: for each key-value head, its query heads, then K, then V.
        qkv = self.qkv_proj(x).reshape([batch, length, self.kv_heads, self.group + 2, self.head_dim])
        q, k, v = paddle.split(qkv.transpose([0, 2, 3, 1, 4]).contiguous(), [self.group, 1, 1], axis=2)
        q, k, v = (part.reshape([batch * self.kv_heads, -1, self.head_dim]) for part in (q, k, v))
        logits = paddle.matmul(q * self.head_dim**-0.5, k, transpose_y=True) + mask
        heads = paddle.matmul(F.softmax(logits), v).reshape([batch, -1, length, self.head_dim])
        return self.o_proj(heads.transpose([0, 2, 1, 3]).reshape([batch, length, width]))

    def forward(self, x: Tensor, mask: Tensor) -> Tensor:
        x = x + self.attend(self.attention_norm(x), mask)
        gate, up = paddle.chunk(self.gate_up_proj(self.mlp_norm(x)), 2, axis=-1)
        return x + self.dropout(self.down_proj(F.silu(gate) * up))


class GPT(nn.Layer):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.config = config
        self.tokens = nn.Embedding(config.vocabulary, config.width)
        self.positions = nn.Embedding(config.context, config.width)
        self.blocks = nn.LayerList([Block(config) for _ in range(config.layers)])
        self.norm = nn.LayerNorm(config.width)
        self.lm_head = nn.Linear(config.width, config.vocabulary, bias_attr=False)
        for param in self.parameters():
            if param.ndim == 2:
                nn.initializer.Normal(std=0.02)(param)

    def forward(self, ids: Tensor) -> Tensor:
        length = ids.shape[1]
        mask = paddle.triu(paddle.full([length, length], -1e9), 1).tile([self.config.heads // self.config.kv_heads, 1])
        x = self.tokens(ids) + self.positions(paddle.arange(length))
        for block in self.blocks:
            x = block(x, mask)
        return self.lm_head(self.norm(x))


def make_optimizer(
    model: nn.Layer,
    name: str,
    peak_lr: float,
    steps: int,
    warmup_share: float = 0.05,
    decay: float = 0.1,
    **muon_options: Any,
) -> Any:
    """Both optimizers get the same rate, schedule, decay and clip."""
    warmup = max(1, round(steps * warmup_share))
    schedule = paddle.optimizer.lr.LambdaDecay(peak_lr, lambda step: min((step + 1) / warmup, 1 - step / (steps + 1)))
    matrices = {param.name for param in model.parameters() if param.ndim >= 2}
    common = {
        "weight_decay": decay,
        "apply_decay_param_fun": matrices.__contains__,
        "grad_clip": nn.ClipGradByGlobalNorm(1.0),
    }
    if name == "adamw":
        return paddle.optimizer.AdamW(schedule, beta2=0.95, parameters=model.parameters(), **common)
    return Muon(schedule, model=model, **common, **muon_options)


def loss_on(model: nn.Layer, windows: np.ndarray) -> Tensor:
    ids = paddle.to_tensor(windows)
    return F.cross_entropy(model(ids[:, :-1]), ids[:, 1:])


@paddle.no_grad()
def validation_loss(model: GPT, corpus: Corpus, windows: int = 128) -> float:
    model.eval()
    loss = loss_on(model, corpus.validation_windows(windows, model.config.context)).item()
    model.train()
    return loss


@paddle.no_grad()
def sample(model: GPT, corpus: Corpus, length: int = 240) -> str:
    model.eval()
    ids = corpus.validation[:8].tolist()
    for _ in range(length):
        logits = model(paddle.to_tensor([ids[-model.config.context :]]))[:, -1]
        ids.append(paddle.multinomial(F.softmax(logits.astype("float32") / 0.6)).item())
    return corpus.decode(ids)


def save(path: Path, model: GPT, optimizer: Any, next_batch: int) -> Any:
    """With the position in the data and every rank's random state, so that a resumed run goes on bit for bit."""
    random_states = [paddle.get_rng_state()]
    if dist.get_world_size() > 1:  # Their number tells a resumed run whether it has as many ranks.
        dist.all_gather_object(random_states := [], paddle.get_rng_state())
    extra = {"step": next_batch, "random": {paddle.get_device().partition(":")[0]: random_states}}
    return save_checkpoint(path, model, optimizer, extra, blocking=False)


def resume(path: Path | None, model: GPT, optimizer: Any) -> int:
    """Returns the number of the next batch. On other ranks or cards than before, the random state starts anew."""
    if path is None or not (path / "manifest.json").exists():
        return 0
    extra = load_checkpoint(path, model, optimizer)
    random_states = extra.get("random", {}).get(paddle.get_device().partition(":")[0], [])
    if len(random_states) == dist.get_world_size() and len(random_states[0]) == len(paddle.get_rng_state()):
        paddle.set_rng_state(random_states[dist.get_rank()])
    else:
        paddle.seed(1 + dist.get_rank() + extra["step"] * dist.get_world_size())
    return extra["step"]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--text", type=Path, help="a text file; by default Python's own help topics")
    parser.add_argument("--optimizer", choices=["muon", "adamw"], default="muon")
    parser.add_argument("--lr", type=float, default=6e-3, help="the peak learning rate (default %(default)s)")
    parser.add_argument("--steps", type=int, default=500, help="default %(default)s")
    parser.add_argument("--batch", type=int, default=32, help="sequences in a step, over all ranks")
    parser.add_argument("--backend", choices=["auto", "paddle", "blas", "triton"], default="auto")
    parser.add_argument("--resume", type=Path, metavar="DIR", help="save checkpoints here, and go on from one")
    parser.add_argument("--until", type=int, metavar="STEP", help="stop there, as a job with a time limit does")
    parser.add_argument("--dropout", type=float, default=0.0, help="default %(default)s")
    parser.add_argument("--seed", type=int, default=0, help="for the weights, the batches and dropout")
    parser.add_argument("--momentum-dtype", choices=["float32", "bfloat16", "int8"], default="float32")
    parser.add_argument("--offload", metavar="host|DIR", help="keep state in host memory, or on disk in DIR")
    parser.add_argument("--bf16", action="store_true", help="mixed precision, with amp.decorate and master_grad")
    parser.add_argument("--overlap", action="store_true", help="send gradients during the backward pass")
    parser.add_argument("--shard-gradients", action="store_true", help="keep only the gradients that a rank owns")
    args = parser.parse_args()
    if args.bf16 and (paddle.get_device() == "cpu" or not paddle.amp.is_bfloat16_supported()):
        parser.error(f"--bf16 needs a card that has it: Paddle turns it off on {paddle.get_device()}")
    if args.steps < 1 or args.batch < 1 or args.batch % dist.get_world_size():
        parser.error(f"--steps must be positive, and --batch a positive multiple of {dist.get_world_size()}")
    if not 0 <= args.dropout < 1 or (args.until is not None and args.until < 1):
        parser.error("--dropout must be in [0, 1), and --until positive")
    muon_only = ("resume", "offload", "overlap", "backend", "momentum_dtype", "shard_gradients")
    for name in muon_only if args.optimizer == "adamw" else ():
        if getattr(args, name) != parser.get_default(name):
            parser.error(f"--{name.replace('_', '-')} needs --optimizer muon")
    return args


def main() -> None:
    sys.stdout.reconfigure(errors="replace")  # The sample may have characters that the terminal lacks.
    args = parse_arguments()
    rank, ranks = dist.get_rank(), dist.get_world_size()
    say = tqdm.write if rank == 0 else lambda _: None
    try:
        corpus = Corpus(read_text(args.text), Config.context)
    except (OSError, ValueError) as error:
        sys.exit(f"--text {args.text}: {error}")
    if ranks > 1:
        gloo_support.separate_group_stores()  # For CPU runs only.
        strategy = fleet.DistributedStrategy()
        strategy.hybrid_configs = {"dp_degree": 1, "mp_degree": 1, "pp_degree": 1, "sharding_degree": ranks}
        strategy.hybrid_configs["sharding_configs"].comm_overlap = args.overlap
        fleet.init(is_collective=True, strategy=strategy, log_level="ERROR")

    paddle.seed(args.seed)
    model = GPT(Config(len(corpus.alphabet), dropout=args.dropout))
    paddle.seed(1 + rank + args.seed * ranks)  # The same weights on every rank, but other dropout masks.
    options: dict[str, Any] = {"backend": args.backend, "momentum_dtype": args.momentum_dtype}
    if args.offload:
        options |= {"offload": "host"} if args.offload == "host" else {"offload": "disk", "offload_dir": args.offload}
    optimizer = make_optimizer(model, args.optimizer, args.lr, args.steps, **options)
    if args.bf16:
        model, optimizer = paddle.amp.decorate(model, optimizer, level="O2", dtype="bfloat16", master_grad=True)
    autocast = functools.partial(paddle.amp.auto_cast, args.bf16, level="O2", dtype="bfloat16")
    schedule, trained = optimizer._learning_rate, model
    if ranks > 1:
        trained = fleet.distributed_model(model)
        if args.optimizer == "muon":
            optimizer = fleet.distributed_optimizer(
                MuonShardingOptimizer(optimizer, shard_gradients=args.shard_gradients)
            )
        else:
            optimizer = fleet.distributed_optimizer(optimizer)
    first, last = resume(args.resume, model, optimizer), min(args.steps, args.until or args.steps)
    say(f"{len(corpus.train):,} characters, {ranks} rank(s) on {paddle.get_device()}, from step {first}")
    say(f"unigram entropy {corpus.unigram_entropy():.3f}: the loss of guessing from letter frequencies alone")

    saving, optimizer_ms, total_ms = None, 0.0, 0.0
    for step in tqdm(range(first, last), initial=first, total=last, disable=rank > 0, file=sys.stdout, mininterval=2):
        began = time.perf_counter()
        with autocast():
            loss = loss_on(trained, corpus.training_windows(step, args.batch, Config.context, args.seed)[rank::ranks])
        loss.backward()
        optimizer.step()
        optimizer.clear_grad()
        schedule.step()
        metrics = optimizer.metrics() if args.optimizer == "muon" else {}  # It waits for the device.
        if metrics and step == first:
            say(optimizer.summary() + "\n")
        optimizer_ms += metrics.get("step_ms", 0.0)
        total_ms += 1000 * (time.perf_counter() - began)
        if (step + 1) % math.ceil(args.steps / 6) == 0 or step + 1 == last:
            with autocast():
                line = f"step {step + 1}: validation loss {validation_loss(model, corpus):.3f}"
            if metrics:
                line += f", gradient norm {metrics['grad_norm']:.2f}, optimizer {optimizer_ms / total_ms:.0%} of a step"
            say(line)
            optimizer_ms = total_ms = 0.0
            if args.resume:
                saving = save(args.resume, model, optimizer, step + 1)
    if saving:
        saving.wait()
    if rank == 0:
        with autocast():
            print(f"\nA sample:\n{sample(model, corpus)}")


if __name__ == "__main__":
    main()
