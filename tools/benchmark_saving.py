"""Measures how long a blocking and a non-blocking save hold training up.

python tools/benchmark_saving.py [--directory DIR]
"""

from __future__ import annotations

import argparse
import statistics
import tempfile
import time

import contenders
import numpy as np
import paddle
import shapes
from tqdm import trange

from paddle_muon import save_checkpoint


def busy_seconds(rounds: int) -> float:
    """Stands in for the thread that feeds a card: short calls from Python, on one core."""
    vector, began = np.ones(1 << 12, np.float32), time.perf_counter()
    for _ in range(rounds):
        vector.sum()
    return time.perf_counter() - began


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--directory", help="where to save; by default the system's temporary directory")
    parser.add_argument("--layers", type=int, default=12, help="of a 768-wide GPT (default %(default)s)")
    parser.add_argument("--repeats", type=int, default=7)
    args = parser.parse_args()

    rows = shapes.decoder(768, args.layers)
    model = paddle.nn.ParameterList(contenders.paddle_weights(rows, "bfloat16"))
    ours = contenders.Ours(rows, weights=list(model))
    ours.step()
    seconds: dict[str, list[float]] = {"blocking": [], "non-blocking, the call": [], "and training slowed by": []}
    with tempfile.TemporaryDirectory(dir=args.directory) as directory:
        began = time.perf_counter()
        saving = save_checkpoint(directory, model, ours.optimizer, blocking=False)
        first = time.perf_counter() - began
        saving.wait()
        for _ in trange(args.repeats, leave=False):
            began = time.perf_counter()
            save_checkpoint(directory, model, ours.optimizer)
            blocking = time.perf_counter() - began
            rounds = round(1.5 * blocking / busy_seconds(10_000) * 10_000)  # Enough to outlast the writing.
            undisturbed, began = busy_seconds(rounds), time.perf_counter()
            saving = save_checkpoint(directory, model, ours.optimizer, blocking=False)
            call = time.perf_counter() - began
            busy_seconds(rounds)
            saving.wait()
            for times, value in zip(
                seconds.values(), (blocking, call, time.perf_counter() - began - call - undisturbed)
            ):
                times.append(value)
    size = sum(int(param.size) for param in model) * 10 / 2**20
    print(f"{f'A checkpoint of {size:.0f} MiB':28}{'seconds':>9}{'of blocking':>13}")
    for name, times in (seconds | {"a run's first call": [first]}).items():
        median = statistics.median(times)
        print(f"{name:28}{median:9.3f}{median / statistics.median(seconds['blocking']):13.2f}")


if __name__ == "__main__":
    main()
