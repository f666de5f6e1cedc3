"""Measures what offload saves and costs, and how time and memory grow with depth. Needs Linux.

python tools/benchmark_memory.py
"""

from __future__ import annotations

import argparse
import multiprocessing
import re
import statistics
import tempfile
from pathlib import Path
from typing import Any

import shapes

MIB = 2**20


def resident(field: str) -> int:
    return int(re.search(rf"{field}:\s+(\d+) kB", Path("/proc/self/status").read_text())[1]) * 1024


def serve(pipe: Any, rows: list[shapes.Row], dtype: str, options: dict[str, Any]) -> None:
    """One optimizer in a process of its own, since a process's peak memory never falls. It steps when asked."""
    import contenders
    import paddle

    from paddle_muon import load_checkpoint, save_checkpoint

    contenders.Ours(shapes.decoder(32, 1), dtype).step()  # Loads the libraries' code before the baseline is read.
    model = paddle.nn.ParameterList(contenders.paddle_weights(rows, dtype))
    Path("/proc/self/clear_refs").write_text("5")
    baseline = resident("VmRSS")
    ours = contenders.Ours(rows, weights=list(model), **options)
    while request := pipe.recv():
        seconds = ours.timed_step()
        if request == "checkpoint":
            with tempfile.TemporaryDirectory() as directory:
                save_checkpoint(directory, model, ours.optimizer)
                load_checkpoint(directory, model, ours.optimizer)
        pipe.send((seconds, resident("VmHWM") - baseline))


def measure(setups: dict[str, tuple[Any, ...]], repeats: int, checkpoint: bool = False) -> dict[str, tuple[float, ...]]:
    """Each setup's median seconds; its added peak bytes; and those after a save and a load. They take turns."""
    context = multiprocessing.get_context("spawn")
    pipes, processes, results = {}, [], {name: [] for name in setups}
    for name, setup in setups.items():
        pipes[name], theirs = context.Pipe()
        processes.append(context.Process(target=serve, args=(theirs, *setup), daemon=True))
        processes[-1].start()
        theirs.close()
    for request in ["step"] * (repeats + 1) + ["checkpoint" if checkpoint else "step"]:
        for name, pipe in pipes.items():
            pipe.send(request)
            results[name].append(pipe.recv())
    for pipe, process in zip(pipes.values(), processes):
        pipe.send(None)
        process.join()
    return {
        name: (statistics.median(s for s, _ in each[1:]), each[-2][1], each[-1][1]) for name, each in results.items()
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--repeats", type=int, default=6)
    repeats = parser.parse_args().repeats

    rows = [shapes.Row("matrix", (256, 2048))] * 64
    with tempfile.TemporaryDirectory() as directory:
        disk = {"offload": "disk", "offload_dir": directory}
        results = measure({"no offload": (rows, "bfloat16", {}), "disk": (rows, "bfloat16", disk)}, repeats, True)
    print(f"{'64 bf16 matrices of 256 x 2048':32}{'seconds':>9}{'added peak MiB':>16}{'with save and load':>20}")
    for name, (seconds, peak, later) in results.items():
        print(f"{name:32}{seconds:9.3f}{peak / MIB:16.1f}{later / MIB:20.1f}")
    seconds, peak, later = (ours / base for ours, base in zip(results["disk"], results["no offload"]))
    print(f"{'disk / no offload':32}{seconds:9.2f}{peak:16.1%}{later:20.1%}")

    depths = (4, 12, 40)
    results = measure({str(layers): (shapes.decoder(256, layers), "float32", {}) for layers in depths}, repeats)
    print(f"\n{'256-wide GPT':32}{'seconds':>9}{'added peak MiB':>16}{'ms a layer':>12}{'MiB a layer':>13}")
    for layers, (seconds, peak, _) in zip(depths, results.values()):
        print(
            f"{f'{layers} layers':32}{seconds:9.3f}{peak / MIB:16.1f}"
            f"{seconds * 1e3 / layers:12.1f}{peak / MIB / layers:13.2f}"
        )


if __name__ == "__main__":
    main()
