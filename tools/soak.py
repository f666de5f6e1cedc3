"""A long sharded run that is killed again and again, and resumes on other numbers of ranks, beside an undisturbed one.

python tools/soak.py
"""

from __future__ import annotations

import argparse
import itertools
import json
import os
import random
import signal
import sys
import tempfile
import threading
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "dist_tests"))

import gloo_support
import numpy as np
import paddle
import paddle.distributed as dist
import paddle.nn.functional as F
from corpus import Corpus, read_text
from paddle import nn
from paddle.distributed import fleet
from paddle.distributed.fleet.utils.mix_precision_utils import MixPrecisionLayer

from paddle_muon import FFNInfo, Muon, MuonShardingOptimizer, load_checkpoint, save_checkpoint

CONTEXT, BATCH, WIDTH = 6, 96, 48


class Model(nn.Layer):
    """Guesses a character from the few before it. It has bf16 weights, and computes in fp32 as CPU Paddle must."""

    def __init__(self, letters: int) -> None:
        super().__init__()
        self.embed = nn.Embedding(letters, 8)
        self.gate_up, self.down = nn.Linear(8 * CONTEXT, 2 * WIDTH, bias_attr=False), nn.Linear(WIDTH, WIDTH)
        self.lm_head = nn.Linear(WIDTH, letters, bias_attr=False)

    def forward(self, windows: np.ndarray) -> paddle.Tensor:
        table, gate_up, down, bias, head = (param.astype("float32") for param in self.parameters())
        # paddle.to_tensor would leak a little at each call, and this measures the optimizer's memory.
        x = F.embedding(paddle.assign(windows[:, :-1].astype(np.int32)), table).flatten(1)
        gate, up = paddle.chunk(x @ gate_up, 2, -1)
        labels = paddle.assign(windows[:, -1].astype(np.int32))
        return F.cross_entropy(F.linear(F.silu(gate) * up, down, bias).tanh() @ head, labels)


def resident_mib() -> float:
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 2**20


def train(directory: Path, steps: int, die_at: int, offload: bool) -> None:
    """One rank. The last one kills itself at some moment after step `die_at`."""
    rank, ranks = dist.get_rank(), dist.get_world_size()
    if ranks > 1:
        gloo_support.separate_group_stores()
        strategy = fleet.DistributedStrategy()
        strategy.hybrid_configs = {"dp_degree": 1, "sharding_degree": ranks}
        strategy.hybrid_configs["sharding_configs"].comm_overlap = True
        fleet.init(is_collective=True, strategy=strategy, log_level="ERROR")
    paddle.seed(0)
    corpus = Corpus(read_text(None), CONTEXT)
    model = MixPrecisionLayer(Model(len(corpus.alphabet)).to(dtype="bfloat16"), "bfloat16")
    schedule = paddle.optimizer.lr.LambdaDecay(5e-3, lambda step: 1 - step / steps)
    options = {"offload": "disk", "offload_dir": directory} if offload else {}
    clip, layouts = nn.ClipGradByGlobalNorm(1.0), {"gate_up": FFNInfo()}
    optimizer = MuonShardingOptimizer(
        Muon(schedule, model=model, grad_clip=clip, muon_param_info_map=layouts, **options)
    )
    saved, every = directory / "checkpoint", max(1, steps // 100)
    first = load_checkpoint(saved, model, optimizer) if (saved / "manifest.json").exists() else 0
    for step in range(first, steps):
        if step == die_at and rank == ranks - 1:
            threading.Timer(random.uniform(0, 0.03), os.kill, (os.getpid(), signal.SIGKILL)).start()
        model(corpus.training_windows(step, BATCH, CONTEXT)[rank::ranks]).backward()
        optimizer.step()
        optimizer.clear_grad()
        schedule.step()
        if (step + 1) % every == 0 or step + 1 == steps:
            save_checkpoint(saved, model, optimizer, extra=step + 1)
            if rank == 0:
                with (directory / "memory").open("a") as log:
                    print(first, step + 1, resident_mib(), file=log)
    if rank == 0:
        with paddle.no_grad():
            (directory / "loss").write_text(json.dumps(model(corpus.validation_windows(8000, CONTEXT)).item()))


def run(directory: Path, steps: int, kills: int) -> tuple[float, float]:
    """Returns the final loss, and the most that any job's memory grew after its first tenth."""
    from launching import launch

    directory.mkdir()
    every, chance = max(1, steps // 100), random.Random(0)
    # Every other kill comes at the step before a save, so that it is likely to land in that save.
    deaths = [
        steps * (k + 1) // (kills + 1) // every * every - (1 if k % 2 else chance.randint(2, every + 1))
        for k in range(kills)
    ]
    for number, (die_at, ranks) in enumerate(zip([*deaths, -1], itertools.cycle([2, 3, 1, 4]))):
        ending = f"killed after step {die_at}" if die_at >= 0 else f"to step {steps}"
        print(f"  {ranks} rank(s){', with disk offload' * (number % 3 == 1)}, {ending}", flush=True)
        arguments = ["--rank-of", directory, "--steps", steps, "--die-at", die_at, *["--offload"] * (number % 3 == 1)]
        code, logs = launch(ranks, Path(__file__).resolve(), arguments, directory, timeout=3600)
        if die_at < 0 and code:
            sys.exit("\n".join(logs))
    jobs: dict[str, list[float]] = {}
    for first, _, resident in map(str.split, (directory / "memory").read_text().splitlines()):
        jobs.setdefault(first, []).append(float(resident))
    growth = max(max(sizes[len(sizes) // 10 :]) - sizes[len(sizes) // 10] for sizes in jobs.values())
    return json.loads((directory / "loss").read_text()), growth


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=20_000)
    parser.add_argument("--kills", type=int, default=8)
    for hidden, options in (
        ("--rank-of", {"type": Path}),
        ("--die-at", {"type": int}),
        ("--offload", {"action": "store_true"}),
    ):
        parser.add_argument(hidden, help=argparse.SUPPRESS, **options)
    args = parser.parse_args()
    if args.rank_of:
        train(args.rank_of, args.steps, args.die_at, args.offload)
        return
    if args.kills < 0 or args.steps < 10 * (args.kills + 1):
        parser.error("--kills must not be negative, and --steps must allow 10 steps for each job")
    results = []
    with tempfile.TemporaryDirectory() as directory:
        for title, kills in (("Undisturbed", 0), ("Disturbed", args.kills)):
            print(f"{title}:", flush=True)
            results.append(run(Path(directory, title), args.steps, kills))
            print("  validation loss {:.4f}; memory grew by at most {:.1f} MiB in a job".format(*results[-1]))
    if abs(results[0][0] - results[1][0]) > 0.02 or max(growth for _, growth in results) > 16:
        sys.exit("The losses differ by more than 0.02, or memory grew by more than 16 MiB.")


if __name__ == "__main__":
    main()
