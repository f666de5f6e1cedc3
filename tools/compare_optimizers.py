"""Trains a small model with AdamW and with variants of Muon on the same batches, and compares them.

The GPT sweeps the rate on one seed, and repeats each winner on three. AdamW gets a second sweep with a long warm-up,
which lets it take higher rates. The winners also run shorter schedules, which shows how few tokens reach AdamW's loss.
The other tasks, and the GPT with --by-rate, run every rate on three seeds, to see if AdamW's rate carries over.

python tools/compare_optimizers.py --jobs 2 --plot comparison.png
python tools/compare_optimizers.py --jobs 2 --task lora
"""

from __future__ import annotations

import argparse
import itertools
import json
import multiprocessing
import os
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
from tasks import CONTEXT, Run, Task, corpus_of, make_task

OPTIMIZERS: dict[str, tuple[str, dict[str, Any]]] = {
    "AdamW": ("adamw", {}),
    "Muon": ("muon", {}),
    "Muon, like AdamW": ("muon", {"update_size": "like_adamw"}),
    "Muon, MUD": ("muon", {"ns_method": "mud"}),
    "NorMuon": ("muon", {"normuon_beta": 0.95}),
    "Muon, unsplit": ("muon", {"muon_qkv_update_mode": "full", "muon_ffn_split": False}),
    "Muon, by head": ("muon", {"muon_qkv_update_mode": "per_head"}),
    "Muon, rising momentum": ("muon", {}),
}
PLOTTED = ("AdamW", "Muon", "Muon, MUD", "NorMuon")
BY_RATE = ["AdamW", "Muon", "Muon, like AdamW"]
DEFAULTS = {
    "gpt": {"steps": 500, "batch": 16, "rates": [1.5e-3, 3e-3, 6e-3, 1.2e-2, 2.4e-2]},
    "convnet": {"steps": 100, "batch": 16, "rates": [3e-3, 1e-2, 3e-2, 0.1, 0.3]},
    "vit": {"steps": 100, "batch": 16, "rates": [3e-4, 1e-3, 3e-3, 1e-2, 3e-2, 0.1]},
    "full": {"steps": 40, "batch": 4, "rates": [3e-6, 1e-5, 3e-5, 1e-4, 3e-4]},
    "lora": {"steps": 40, "batch": 4, "rates": [3e-5, 1e-4, 3e-4, 1e-3, 3e-3]},
    "resnet": {"steps": 30, "batch": 16, "rates": [3e-4, 1e-3, 3e-3, 1e-2, 3e-2]},
}
SEEDS = (0, 1, 2)
POINTS = 10
SHORTER = (0.4, 0.6)
LONG_WARMUP = 0.3


def start(run: Run) -> tuple[Task, Any, Callable[[int], None]]:
    """The task, its optimizer, and a function that takes one training step."""
    from train_gpt import make_optimizer

    name, options = OPTIMIZERS[run.optimizer]
    if run.optimizer == "Muon, rising momentum":
        options = {"momentum": lambda step: 0.85 + 0.1 * min(1, step / (LONG_WARMUP * run.steps))}
    task, sampled = make_task(run), max(1, run.steps // POINTS)
    optimizer = make_optimizer(
        task.model, name, run.lr, run.steps, run.warmup, run.decay, metrics_every=sampled, **options
    )

    def step(number: int) -> None:
        task.training_loss(number).backward()
        optimizer.step()
        optimizer.clear_grad()
        optimizer._learning_rate.step()

    return task, optimizer, step


def train(run: Run) -> tuple[Run, list[tuple[float, float, float]]]:
    """(tokens, size of the matrices' updates, held-out loss): at ten points for the GPT, and otherwise at the end."""
    (task, optimizer, step), curve = start(run), []
    points = min(POINTS, run.steps) if run.task == "gpt" else 1
    for numbers in np.array_split(np.arange(run.steps), points):
        for number in numbers.tolist():
            step(number)
        curve.append(((number + 1) * run.batch * CONTEXT, update_size(optimizer), task.held_out_loss()))
    return run, curve


def update_size(optimizer: Any) -> float:
    """The mean root mean square of the last update of Muon's weights. NaN for AdamW, or if that step took no sample."""
    specs = optimizer.muon_state.specs if hasattr(optimizer, "muon_state") else ()
    metrics = optimizer.metrics() if specs else {}
    sizes = [metrics[key] for spec in specs if spec.is_muon and (key := f"update_rms/{spec.name}") in metrics]
    return float(np.mean(sizes)) if sizes else np.nan


def seconds_a_step(runs: list[Run]) -> list[float]:
    """Median wall times, taking turns step by step: whole runs, minutes apart, would differ by the machine's drift."""
    started, times = [start(run) for run in runs], np.zeros((min(30, runs[0].steps), len(runs)))
    for number, row in enumerate(times):
        for column, (task, _, step) in enumerate(started):
            before = time.perf_counter()
            step(number)
            task.model.lm_head.weight.sum().item()  # Waits for the device.
            row[column] = time.perf_counter() - before
    return np.median(times, 0).tolist()


class Results:
    """Finished runs, also kept in a file so that an interrupted comparison goes on where it stopped."""

    def __init__(self, path: Path, jobs: int) -> None:
        self._path, self._jobs = path, jobs
        lines = path.read_text().splitlines() if path.exists() else []
        self._curves = {Run(*run): np.array(curve) for run, curve in map(json.loads, lines)}

    def get(self, runs: list[Run]) -> list[np.ndarray]:
        todo = [run for run in dict.fromkeys(runs) if run not in self._curves]
        if todo:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with multiprocessing.get_context("spawn").Pool(self._jobs) as pool, self._path.open("a", 1) as file:
                for run, curve in pool.imap_unordered(train, todo):
                    self._curves[run] = np.array(curve)
                    file.write(json.dumps([run, curve]) + "\n")
                    print(
                        f"  {run.optimizer}, rate {run.lr:g}, seed {run.seed}, {run.steps} steps: {curve[-1][-1]:.4f}"
                    )
                pool.close()
                pool.join()  # Leaving the block would kill the workers, and Paddle reports that as a crash.
        return [self._curves[run] for run in runs]


def crossing(points: np.ndarray, target: float) -> np.ndarray:
    """(tokens, seconds) at which rows of (tokens, seconds, loss) first reach `target`; NaN unless two bracket it."""
    for before, after in zip(points, points[1:]):
        if before[2] > target >= after[2]:
            return (before + (after - before) * (before[2] - target) / (before[2] - after[2]))[:2]
    return np.full(2, np.nan)


def plot(curves: dict[str, np.ndarray], target: float, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 3.4), layout="constrained")
    for axes, column, label in zip(figure.subplots(1, 2, sharey=True), (0, 1), ("training tokens", "seconds")):
        for name, seeds in curves.items():
            mean = seeds.mean(0)
            axes.plot(mean[:, column], mean[:, 2], label=name)
            axes.fill_between(mean[:, column], seeds[:, :, 2].min(0), seeds[:, :, 2].max(0), alpha=0.2)
        axes.axhline(target, color="gray", linestyle=":")
        axes.set(xlabel=label, ylabel="" if column else "validation loss")
        axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--task", choices=DEFAULTS, default="gpt", help='all but gpt need the extra "bench"')
    parser.add_argument("--by-rate", action="store_true", help="for the GPT, run every rate on every seed")
    parser.add_argument("--seeds", type=int, default=len(SEEDS), help="how many, where every rate runs on each")
    parser.add_argument("--widths", type=int, nargs="+", default=[96], help="the GPT's, each a multiple of 4")
    parser.add_argument(
        "--decays", type=float, nargs="+", default=[0.1], help="a table for each of these and each width"
    )
    parser.add_argument("--text", help="a text file; by default the source of Python's standard library")
    parser.add_argument("--steps", type=int)
    parser.add_argument("--batch", type=int)
    parser.add_argument("--rates", type=float, nargs="+")
    parser.add_argument("--optimizers", nargs="+", choices=OPTIMIZERS, help="the first is the one to beat")
    parser.add_argument("--jobs", type=int, default=1, help="runs at a time, one thread each")
    parser.add_argument("--results", type=Path, default=Path("build/comparison.jsonl"), help="delete it to start anew")
    parser.add_argument("--plot", type=Path)
    parser.set_defaults(**DEFAULTS[parser.parse_args().task])
    args = parser.parse_args()
    if min(args.batch, args.jobs, args.seeds, *args.rates, *args.widths) <= 0 or args.steps < 3:
        parser.error("--batch, --jobs, --seeds, --rates and --widths must be positive, and --steps at least 3")
    by_rate = args.by_rate or args.task != "gpt"
    if not by_rate and len(args.widths) * len(args.decays) > 1:
        parser.error("several --widths or --decays need --by-rate")
    args.optimizers = args.optimizers or (BY_RATE if by_rate else [name for name in OPTIMIZERS if name != BY_RATE[2]])
    if args.task == "gpt":
        try:
            characters = len(corpus_of(args.text).train)
        except (OSError, ValueError) as error:
            parser.error(f"--text {args.text}: {error}")
        print(f"{characters:,} training characters; a run sees {args.steps * args.batch * CONTEXT:,}")
    elif args.text or args.plot:
        parser.error("--text and --plot are for --task gpt")
    os.environ["OMP_NUM_THREADS"] = "1"
    results = Results(args.results, args.jobs)
    for width, decay in itertools.product(args.widths, args.decays):
        first = Run("", 0.0, 0, args.steps, args.batch, args.text, task=args.task, width=width, decay=decay)
        sweeps = {name: [first._replace(optimizer=name, lr=lr) for lr in args.rates] for name in args.optimizers}
        if "AdamW" in sweeps and not by_rate:
            sweeps["AdamW, long warm-up"] = [run._replace(warmup=LONG_WARMUP) for run in sweeps["AdamW"][1:-1]]
        (compare_by_rate if by_rate else compare_on_text)(args, sweeps, results)


def compare_by_rate(args: argparse.Namespace, sweeps: dict[str, list[Run]], results: Results) -> None:
    runs = [run._replace(seed=seed) for sweep in sweeps.values() for run in sweep for seed in range(args.seeds)]
    curves = np.array(results.get(runs)).reshape(len(sweeps), len(args.rates), args.seeds, -1, 3)
    print(f"\n{args.task}, decay {runs[0].decay:g}" + f", width {runs[0].width}" * (args.task == "gpt"))
    print(f"{'held-out loss at rate':22}" + "".join(f"{lr:16g}" for lr in args.rates))
    for name, rows in zip(sweeps, curves):
        losses = rows[:, :, -1, 2]
        spreads = losses.std(1, ddof=1) if args.seeds > 1 else np.full(len(losses), np.nan)
        print(f"{name:22}" + "".join(f"{mean:8.3f} +-{spread:5.3f}" for mean, spread in zip(losses.mean(1), spreads)))
    for name, rows in zip(sweeps, curves):
        best = np.nan_to_num(rows[:, :, -1, 2].mean(1), nan=np.inf).argmin()
        if np.isfinite(sizes := rows[best, :, :, 1].mean(0)).any():
            print(f"{name}, size of its updates at {args.rates[best]:g}:", *(f"{size:.2f}" for size in sizes))


def compare_on_text(args: argparse.Namespace, sweeps: dict[str, list[Run]], results: Results) -> None:
    names = args.optimizers
    swept = [run for runs in sweeps.values() for run in runs]
    final = {run: np.nan_to_num(curve[-1, -1], nan=np.inf) for run, curve in zip(swept, results.get(swept))}
    winners = [min((run for run in swept if run.optimizer == name), key=final.get) for name in names]
    repeated = [winner._replace(seed=seed) for winner in winners for seed in SEEDS]
    shortened = [winner._replace(steps=round(winner.steps * share)) for winner in winners[1:] for share in SHORTER]
    later = results.get(repeated + shortened)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        pace = dict(zip(names, pool.submit(seconds_a_step, winners).result()))
    timed = [
        np.stack([curve[:, 0], curve[:, 0] / (args.batch * CONTEXT) * pace[run.optimizer], curve[:, -1]], 1)
        for run, curve in zip(repeated + shortened, later)
    ]
    curves = dict(zip(names, np.array(timed[: len(repeated)]).reshape(len(names), len(SEEDS), -1, 3)))
    shorter = timed[len(repeated) :]

    print(f"\n{'final loss at rate':24}" + "".join(f"{lr:10g}" for lr in args.rates))
    for name, runs in sweeps.items():
        losses = {run.lr: f"{final[run]:.3f}" for run in runs}
        print(f"{name:24}" + "".join(f"{losses.get(lr, ''):>10}" for lr in args.rates))
    goal, goal_of_seed_0 = curves[names[0]].mean(0)[-1], curves[names[0]][0, -1]
    print(f"\nShares of {names[0]}'s tokens and time to its final loss: along the curve; with a shorter schedule")
    for row, (name, seeds) in enumerate(curves.items()):
        line = f"{name:22} rate {winners[row].lr:<7g} warm-up {winners[row].warmup:<5g}"
        line += f" loss {seeds[:, -1, 2].mean():.3f}"
        line += f" +- {seeds[:, -1, 2].std(ddof=1):.3f}"
        line += f" in {seeds[:, -1, 1].mean():5.1f} s"
        if row:
            ends = np.array([curve[-1] for curve in (*shorter[(row - 1) * len(SHORTER) :][: len(SHORTER)], seeds[0])])
            for points, end in ((seeds.mean(0), goal), (ends, goal_of_seed_0)):
                line += "   tokens {:.2f}, time {:.2f}".format(*crossing(points, end[2]) / end[:2])
        print(line)
    if args.plot:
        plot({name: curves[name] for name in names if name in PLOTTED}, goal[2], args.plot)


if __name__ == "__main__":
    main()
