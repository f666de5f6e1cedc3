"""Times whole optimizer steps beside their peers, interleaved in one process at equal thread counts.

python tools/benchmark.py                              # GPT-2 124M, then other shape classes, at 1 and 2 threads
python tools/benchmark.py --model qwen3-0.6b --layers 1 --threads 2 --suite model
"""

from __future__ import annotations

import argparse
import json
import logging
import os
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import shapes
from shapes import Row

OURS, STANDARD, GRAM, LOOP = "paddle_muon", "PyTorch fp32 standard", "PyTorch fp32 Gram", "plain Paddle loop"
SHIPPED, UNSTACKED = "torch.optim.Muon, bf16", "PyTorch fp32 standard, one matrix at a time"
CLASSES = {
    "64-wide model, 4 layers": shapes.decoder(64, 4),
    "128-wide model, 4 layers": shapes.decoder(128, 4),
    "256-wide model, 4 layers": shapes.decoder(256, 4),
    "576-wide GQA model, 4 layers": [
        Row("qkv", (576, 960), column_blocks=(576, 192, 192)),
        Row("o", (576, 576)),
        Row("gate_up", (576, 3072), column_blocks=(1536, 1536)),
        Row("down", (1536, 576)),
    ]
    * 4,
    "per-head 768 x 64": shapes.decoder(768, 2, head=64)[::4],
    "per-head 2048 x 128": shapes.decoder(2048, 1, head=128)[:1],
    "experts, 16 of 512 x 192": [Row("experts", (16, 512, 192))],
    "one 1536 x 1536": [Row("square", (1536, 1536))],
}


def matmul_peak() -> float:
    """FLOP/s of a large product: the best of NumPy and PyTorch in fp32, or on a GPU of PyTorch in bf16."""
    import contenders
    import torch

    n = 8192 if contenders.ON_GPU else 2048
    array = contenders.gradient((n, n))
    best = float("inf")
    for x in [torch.tensor(array).cuda().bfloat16()] if contenders.ON_GPU else [array, torch.tensor(array)]:
        for _ in range(4):
            start = time.perf_counter()
            float((x @ x)[0, 0])
            best = min(best, time.perf_counter() - start)
    return 2 * n**3 / best


def executed_flops(ours: Any) -> float:
    """Symmetric products count half, where the backend has them, and going to tridiagonal form and back 8 n^3 / 3."""
    from paddle_muon.backends.base import Rates
    from paddle_muon.ortho.cost import method_cost

    engine = ours.optimizer.muon_state
    ortho = engine.ortho
    rates = Rates(0.5 if ortho.backend.rates.symmetric < 1 else 1.0, (4 / 3, 0.0))
    blocks = [(shape, n * e.layout.units) for e in engine.specs for shape, n in e.layout.unit_blocks().items()]
    return sum(n * method_cost(ortho.method_for(*shape), *shape, ortho.schedule, rates) for shape, n in blocks)


def measure(args: argparse.Namespace, threads: int) -> dict[str, Any]:
    import contenders as c
    import paddle
    import torch
    from threadpoolctl import threadpool_info

    logging.getLogger("paddle_muon").setLevel(logging.ERROR)
    torch.set_num_threads(threads)
    paddle.base.core.set_num_threads(threads)
    kernels = sorted({pool["architecture"] for pool in threadpool_info() if "architecture" in pool})
    result: dict[str, Any] = {"threads": threads, "device": paddle.get_device(), "openblas": kernels, "left_out": {}}

    def muons(rows: list[Row]) -> dict[str, Any]:
        return {OURS: c.Ours(rows), STANDARD: c.TorchBatched(rows, False), GRAM: c.TorchBatched(rows, True)}

    if "model" in args.suite:
        model = shapes.read_model(args.shapes, args.model)
        rows, layer = shapes.matrices(model, args.layers), shapes.matrices(model, 1)
        # These two can crawl, and take one matrix at a time. So they run one layer, and their time is scaled up.
        entrants = muons(rows)
        for name, make in ((LOOP, c.PaddleLoop), (SHIPPED, c.TorchMuon)):
            if c.ON_GPU or (seconds := c.expected_seconds(make, layer)) < args.budget:
                entrants[name] = make(layer)
            else:
                result["left_out"][name] = seconds
        for dtype in ("float16", "bfloat16") if c.ON_GPU else ():  # Ours multiplies in fp16 there.
            entrants[f"PyTorch {dtype} standard"] = c.TorchBatched(rows, False, dtype=dtype)
        entrants |= {"Paddle AdamW": c.PaddleAdamW(rows), "paddle_muon's AdamW rule": c.OurAdamW(rows)}
        result["model"] = c.race(entrants, args.repeats, lambda name: print(f"  {name}", file=sys.stderr), args.budget)
        for name in entrants.keys() & {LOOP, SHIPPED}:
            result["model"][name]["seconds"] *= sum(row.size for row in rows) / sum(row.size for row in layer)
        result["peak"] = matmul_peak()
        result["share_of_peak"] = executed_flops(entrants[OURS]) / result["model"][OURS]["seconds"] / result["peak"]
    if "classes" in args.suite:
        result["classes"] = {
            name: c.race(
                muons(rows) | {UNSTACKED: c.TorchBatched(rows, False, stacked=False)},
                3 * args.repeats,
                budget=args.budget,
            )
            for name, rows in CLASSES.items()
        }
    return result


def report(result: dict[str, Any], title: str) -> None:
    print(f"\n{result['device']}, {result['threads']} thread(s), OpenBLAS kernels {result['openblas']}")
    if "model" in result:
        print(f"{title:28}{'seconds':>9}{'/ ours':>9}{'error':>10}")
        for name, row in result["model"].items():
            error = "" if row["error"] is None else f"{row['error']:.1e}"
            ratio = row["seconds"] / result["model"][OURS]["seconds"]
            print(f"{name:28}{row['seconds']:9.3f}{ratio:9.2f}{error:>10}")
        for name, seconds in result["left_out"].items():
            print(f"{name} is left out: one layer would take about {seconds:.0f} s, which is over --budget.")
        print(f"Ours runs at {result['share_of_peak']:.0%} of the matmul peak, {result['peak'] / 1e9:.0f} GFLOP/s.")
    if "classes" in result:
        print(f"{'shape class':32}{'ours, ms':>9}   PyTorch fp32 / ours: one at a time, stacked, stacked Gram")
        for name, rows in result["classes"].items():
            ours = rows[OURS]["seconds"]
            ratios = "".join(f"{rows[each]['seconds'] / ours:12.2f}" for each in (UNSTACKED, STANDARD, GRAM))
            print(f"{name:32}{ours * 1e3:9.1f}{'':20}{ratios}")


def plot(results: list[dict[str, Any]], title: str, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(4.5 * len(results) + 1, 2.6), layout="constrained")
    # Not the bf16 one, which mostly shows whether the CPU has bf16 units.
    names = [name for name in (OURS, GRAM, STANDARD, LOOP) if all(name in each["model"] for each in results)]
    for axes, result in zip(figure.subplots(1, len(results), sharey=True, squeeze=False)[0], results):
        rows = [result["model"][name] for name in names]
        bars = axes.barh(names, [row["seconds"] for row in rows], color=["#d95f02"] + ["#8c96a3"] * 3)
        axes.bar_label(bars, [f"{row['seconds']:.2f} s, error {row['error']:.0e}" for row in rows], padding=3, size=8)
        axes.set(
            title=f"{title}, {result['threads']} thread(s)",
            xlabel="seconds for one step",
            ylim=(len(names) - 0.4, -0.6),
        )
        axes.set_xlim(0, 1.55 * max(row["seconds"] for row in rows))
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--shapes", type=Path, default=shapes.DEFAULT_FILE)
    parser.add_argument("--model", default="gpt2-124m")
    parser.add_argument("--layers", type=int, default=4, help="how many of the model's layers (default 4)")
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--budget", type=float, default=30, help="seconds for each contender (default 30)")
    parser.add_argument("--suite", nargs="+", choices=["model", "classes"], default=["model", "classes"])
    parser.add_argument("--plot", type=Path, help="writes a PNG of the model suite")
    parser.add_argument("--child", type=int, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if (
        min(args.layers, args.repeats, *args.threads) < 1
        or not args.budget > 0
        or (args.plot and "model" not in args.suite)
    ):
        parser.error("--layers, --repeats, --threads and --budget must be positive, and --plot needs the model suite")
    try:
        shapes.read_model(args.shapes, args.model)
    except (OSError, ValueError) as error:
        parser.error(str(error))
    if args.child:
        print(json.dumps(measure(args, args.child)))
        return
    results, title = [], f"{args.model}, {args.layers} layer(s)"
    for threads in args.threads:  # Thread pools are sized when a library loads, so each count gets a process.
        command = [sys.executable, *sys.argv, "--child", str(threads)]
        environment = {**os.environ, "OMP_NUM_THREADS": str(threads)}
        output = subprocess.run(command, env=environment, stdout=subprocess.PIPE, text=True, check=True).stdout
        results.append(json.loads(output.splitlines()[-1]))
        report(results[-1], title)
    if args.plot:
        plot(results, title, args.plot)


if __name__ == "__main__":
    main()
