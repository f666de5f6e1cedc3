"""The time that a step spends in Python and in Paddle's dispatch, which is what a fast card waits for.

python tools/benchmark_host.py
"""

from __future__ import annotations

import argparse
import logging
import statistics
import time
from collections.abc import Callable
from typing import Any

import paddle
from paddle import nn

from paddle_muon import FFNInfo, Muon


def make_model(tensors: int, side: int) -> nn.Layer:
    model = nn.LayerList([nn.Linear(side, side, bias_attr=False) for _ in range(tensors)])
    for param in model.parameters():
        param.grad = paddle.randn(param.shape)
    return model


def seconds(function: Callable[[], Any]) -> float:
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def time_steps(tensors: int, side: int, repeats: int) -> tuple[float, float]:
    """The two take turns, so that a change in the machine's speed reaches both."""
    ours = Muon(1e-3, model=make_model(tensors, side), grad_clip=nn.ClipGradByGlobalNorm(1.0), backend="paddle")
    adamw = paddle.optimizer.AdamW(
        1e-3, parameters=make_model(tensors, side).parameters(), grad_clip=nn.ClipGradByGlobalNorm(1.0)
    )
    times = [(seconds(ours.step), seconds(adamw.step)) for _ in range(2 + repeats)][2:]
    return statistics.median(t for t, _ in times), statistics.median(t for _, t in times)


def time_building(tensors: int) -> tuple[float, float]:
    model, built = make_model(tensors, 4), []
    layouts = {name: FFNInfo() for name, _ in model.named_parameters()}
    building = seconds(lambda: built.append(Muon(model=model, muon_param_info_map=layouts)))
    return building, statistics.median(seconds(built[0].summary) for _ in range(5))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tensors", type=int, default=1500)
    parser.add_argument("--repeats", type=int, default=21)
    args = parser.parse_args()
    logging.getLogger("paddle_muon").setLevel(logging.ERROR)
    print(f"{'a step with a global clip':28}{'Muon, ms':>10}{'AdamW, ms':>11}{'ratio':>7}")
    for side in (4, 8, 16):
        ours, adamw = time_steps(args.tensors, side, args.repeats)
        title = f"{args.tensors} matrices of {side} x {side}"
        print(f"{title:28}{ours * 1e3:10.1f}{adamw * 1e3:11.1f}{ours / adamw:7.2f}")
    print(f"\n{'with a map entry for each':28}{'building, us a tensor':>22}{'summary()':>11}")
    for tensors in (args.tensors, 4 * args.tensors):
        building, summary = time_building(tensors)
        print(f"{f'{tensors} tensors':28}{building / tensors * 1e6:22.1f}{summary / tensors * 1e6:11.1f}")


if __name__ == "__main__":
    main()
