"""Times whole Muon steps on a GPU, through the Triton kernels and through the plain operators' algorithm.

It needs a CUDA device, PyTorch and Triton, but not Paddle: the package's own kernels and iterations run on
PyTorch tensors. --all runs everything that docs/gpu-kernels.md lists, and that page explains the figures.
"""

from __future__ import annotations

import argparse
import functools
import itertools
import json
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
import types
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
import triton
from torch import Tensor

TOOLS = Path(__file__).resolve().parent
if "paddle_muon" not in sys.modules:
    # The package's __init__ imports Paddle, and the modules below do not.
    sys.modules["paddle_muon"] = types.ModuleType("paddle_muon")
    sys.modules["paddle_muon"].__path__ = [str(TOOLS.parent / "paddle_muon")]

from torch_backend import DEVICE, Torch, view  # noqa: E402

from paddle_muon.backends.base import BlockOperands, Operands  # noqa: E402
from paddle_muon.backends.triton.framework import RATES  # noqa: E402
from paddle_muon.backends.triton.primitives import Primitives  # noqa: E402
from paddle_muon.core.layout import BlockView  # noqa: E402
from paddle_muon.ortho.methods import Orthogonalizer  # noqa: E402
from paddle_muon.ortho.schedules import PRESETS, Schedule, make_schedule  # noqa: E402

MOMENTUM, KEEP = 0.95, 0.99
SIMPLE = make_schedule("simple", None, None)  # The only preset that torch.optim.Muon can run.
MODELS = json.loads((TOOLS / "model_shapes.json").read_bytes())
MODELS["128 small experts"] = [  # Each is a tensor of its own, so launches dominate.
    {"shape": [1024, 512], "rule": "muon", "column_blocks": [256, 256]},
    {"shape": [256, 1024], "rule": "muon"},
] * 128
Step = Callable[[], object]


@functools.cache
def fused(every_shape: bool = False) -> Any:
    """`Torch`, with every primitive that has a kernel replaced, as in backend="triton"."""
    backend: Any = Torch()
    kernels = Primitives(backend, Torch(), every_shape)  # type: ignore[arg-type]
    backend.rates = RATES
    for name in ("gram", "symmetric", "apply", "add_identity", "descend"):
        setattr(backend, name, getattr(kernels, name))
    backend.directions = lambda *arguments: kernels.directions(*arguments)[:2]
    backend.normalize = lambda x, dtype, norms=None, fade=None: kernels.normalize(x, dtype, norms)
    return backend


def exact(x: Tensor, schedule: Schedule) -> Tensor:
    """Newton-Schulz in float64."""
    if x.shape[-2] > x.shape[-1]:
        return exact(x.mT, schedule).mT
    x = x.double() / x.double().norm(dim=(-2, -1), keepdim=True)
    if schedule.preconditioned:
        x = x * (x @ x.mT).abs().sum(-1, keepdim=True).rsqrt()
    for a, b, c in schedule.steps:
        r = x @ x.mT
        x = a * x + (b * r + c * r @ r) @ x
    return x


def error(x: Tensor, expected: Tensor) -> float:
    return float((x.double() - expected).norm() / expected.double().norm())


def ours(backend: Any, dtype: str, parts: Sequence[BlockOperands]) -> tuple[Step, Callable[[], Tensor]]:
    ortho = Orthogonalizer(backend, SIMPLE, "auto", dtype)

    def step() -> None:
        backend.descend(parts, ortho(*backend.directions(parts, MOMENTUM, True, None)), KEEP, 1.0)

    return step, lambda: blocks_of(parts, "weight")[0]


def blocks_of(parts: Sequence[BlockOperands], field: str) -> Tensor:
    return torch.cat([view(getattr(operands, field), stack).reshape(stack.shape) for operands, stack in parts])


@torch.compile(dynamic=False, fullgraph=True)
def compiled_step(grad: Tensor, moment: Tensor, weight: Tensor, accumulate: bool, dtype: torch.dtype) -> None:
    moment.lerp_(grad, 1 - MOMENTUM)
    tall = grad.shape[1] > grad.shape[2]
    x = grad.lerp(moment, MOMENTUM)
    x = (x / (x.norm(dim=(1, 2), keepdim=True) + 1e-7)).to(dtype)
    for a, b, c in SIMPLE.steps:
        r = x.mT @ x if tall else x @ x.mT
        z = torch.baddbmm(r, r, r, beta=b, alpha=c) if accumulate else b * r + c * (r @ r)
        left, right = (x, z) if tall else (z, x)
        x = torch.baddbmm(x, left, right, beta=a) if accumulate else a * x + left @ right
    weight.mul_(KEEP).sub_(x)


def compiled(accumulate: bool, dtype: torch.dtype, parts: Sequence[BlockOperands]) -> tuple[Step, Callable[[], Tensor]]:
    """Its state is stacked beforehand, so it pays for no cutting or joining."""
    grad = blocks_of(parts, "grad")
    moment, weight = torch.zeros_like(grad), torch.zeros_like(grad)
    return lambda: compiled_step(grad, moment, weight, accumulate, dtype), lambda: weight[0]


def torch_muon(parts: Sequence[BlockOperands]) -> tuple[Step, Callable[[], Tensor]]:
    params = []
    for grad in blocks_of(parts, "grad"):
        params.append(torch.zeros_like(grad))
        params[-1].grad = grad
    optimizer = torch.optim.Muon(params, lr=1.0, weight_decay=1 - KEEP, momentum=MOMENTUM)
    rows, cols = params[0].shape
    return optimizer.step, lambda: params[0] / max(1, rows / cols) ** 0.5


def model_parts(layer: list[dict[str, Any]], layers: int) -> list[list[BlockOperands]]:
    """Some layers' matrices with Gaussian gradients, cut where they lie, and grouped by block shape."""
    torch.manual_seed(0)
    groups = defaultdict(list)
    for entry in layer * layers:
        if entry["rule"] != "muon":
            continue
        rows, cols = entry["shape"]
        grad, start = torch.randn(rows * cols, device=DEVICE), 0
        operands = Operands(grad, torch.zeros_like(grad), torch.zeros_like(grad))
        for width, run in itertools.groupby(entry.get("column_blocks", [cols])):
            stack = BlockView(start, ((len(list(run)), width),), ((rows, cols),), ((width, 1),))
            groups[rows, width].append((operands, stack))
            start += stack.shape[0] * width
    return list(groups.values())


def milliseconds(steps: Sequence[Step]) -> list[float]:
    """Times of back-to-back steps, after enough of them for the card to reach its sustained clock rate."""
    times: list[float] = []
    while sum(times) < 1500:
        events = [torch.cuda.Event(enable_timing=True) for _ in range(4)]
        events[0].record()
        for event in events[1:]:
            for step in steps:
                step()
            event.record()
        torch.cuda.synchronize()
        times += [start.elapsed_time(stop) for start, stop in itertools.pairwise(events)]
    return times[len(times) // 3 :]


def benchmark(model: str, layers: int, kernels_only: bool) -> None:
    contenders: dict[str, Callable[[Sequence[BlockOperands]], Any]] = {
        "kernels, fp16": functools.partial(ours, fused(), "float16"),
        "torch.optim.Muon": torch_muon,
    }
    if not kernels_only:
        contenders |= {
            "kernels, bf16": functools.partial(ours, fused(), "bfloat16"),
            "plain operators, fp16": functools.partial(ours, Torch(), "float16"),
            "compiled cuBLAS, bf16 baddbmm": functools.partial(compiled, True, torch.bfloat16),
            "compiled cuBLAS, bf16 bmm": functools.partial(compiled, False, torch.bfloat16),
            "compiled cuBLAS, fp16 baddbmm": functools.partial(compiled, True, torch.float16),
        }
    times: dict[str, list[float]] = defaultdict(list)
    errors = {}
    # Twice round, so that no contender always meets a cooler card.
    for name, contender in [*contenders.items(), *reversed(contenders.items())]:
        groups = model_parts(MODELS[model], layers)
        steps, readers = zip(*map(contender, groups))
        for step in steps:
            step()
        firsts = (exact(blocks_of(parts[:1], "grad")[0], SIMPLE) for parts in groups)
        errors[name] = max(error(-read(), first) for read, first in zip(readers, firsts))
        times[name] += milliseconds(steps)
    medians = {name: statistics.median(values) for name, values in times.items()}
    baseline = min(value for name, value in medians.items() if name.startswith(("compiled", "torch")))
    print(f"\n{f'{model}, {layers} layers':32}{'ms':>8}{'range':>16}{'speed-up':>10}{'error':>10}")
    for name, value in medians.items():
        spread = f"{min(times[name]):.1f}-{max(times[name]):.1f}"
        print(f"{name:32}{value:8.2f}{spread:>16}{baseline / value:10.2f}{errors[name]:10.1e}")


def spectra(rows: int, cols: int) -> Tensor:
    """Blocks whose singular values fall from 1 to 1e-2 and to 1e-6, one of rank 1, and a constant one."""
    n = min(rows, cols)
    u, v = (torch.linalg.qr(torch.randn(side, n, device="cuda").double())[0] for side in (rows, cols))
    values = [torch.logspace(0, low, n, device="cuda") for low in (-2, -6)] + [torch.eye(n, device="cuda")[0]]
    return torch.stack([*((u * s) @ v.mT for s in values), torch.ones_like(u @ v.mT)]).float()


def check_stability() -> Iterator[tuple[str, float, float]]:
    inputs = [spectra(*shape) for shape in ((128, 512), (1001, 259), (1024, 1024), (2048, 8192))]
    methods = [("standard", "float16"), ("gram", "float16"), ("standard", "bfloat16")]
    for backend, preset, (method, dtype) in itertools.product((fused(True), Torch()), PRESETS, methods):
        ortho = Orthogonalizer(backend, make_schedule(preset, None, None), method, dtype)
        squares = [Torch().gram(ortho(x.clone()).float()) for x in inputs]
        for r in squares:
            r.nan_to_num_(1e6, 1e6, 1e6)
        tops = torch.stack([torch.linalg.eigvalsh(r)[:, -1].sqrt() for r in squares]).amax(0).tolist()
        label = f"{'kernels' if backend is fused(True) else 'cuBLAS'} {preset} {method} {dtype}"
        yield f"top singular value, {label} ({' '.join(f'{top:.2f}' for top in tops)})", max(tops), 1.3


def check_steps() -> Iterator[tuple[str, float, float]]:
    stacks = {
        "odd": BlockView(3, ((2, 301 * 517),), ((301, 517),), ((517, 1),)),
        "interleaved": BlockView(64, ((2, 2**20), (2, 128)), ((1000, 1024),), ((4, 256), (64, 1))),
        "transposed": BlockView(0, ((3, 264 * 520),), ((264, 1),), ((520, 264),)),
        "small": BlockView(1, ((70000, 35),), ((5, 7),), ((7, 1),)),
        "past 2**31": BlockView(0, ((2100, 2**20),), ((512, 2048),), ((2048, 1),)),
    }
    limits = {"float32": 2e-5, "float16": 1e-2, "bfloat16": 8e-2}
    for (name, stack), (dtype, limit) in itertools.product(stacks.items(), limits.items()):
        size = stack.offset + sum((count - 1) * stride for count, stride in stack.dims) + 1
        if size > 2**31 and dtype != "float16":
            continue
        grad = torch.randn(size, device="cuda", dtype=getattr(torch, dtype))
        weight, moment = torch.zeros(2, size, device="cuda")
        rounded = torch.zeros(size, device="cuda", dtype=torch.bfloat16)
        parts = [(Operands(grad, weight, moment, rounded=rounded), stack)]
        ours(fused(True), dtype, parts)[0]()
        last = [view(x, stack).reshape(stack.shape)[-50:] for x in (weight, grad)]
        yield f"step, {name}, {dtype}", error(-last[0], exact(last[1], SIMPLE)), limit
        yield "  rounded weight differs", float(not torch.equal(rounded, weight.bfloat16())), 0


def with_tma_stores(directory: str) -> Path:
    """This script in a copy of the checkout whose product kernel writes its tiles with Hopper's copy engine."""
    for name in ("paddle_muon", "tools"):
        shutil.copytree(TOOLS.parent / name, Path(directory, name))
    subprocess.run(["git", "apply", TOOLS / "tma_stores.patch"], cwd=directory, check=True)
    return Path(directory, "tools", Path(__file__).name)


def run_everything(layers: int) -> int:
    """Each part has a process and a time limit of its own, so that one that fails or crawls costs no other."""
    failures = 0
    with tempfile.TemporaryDirectory() as directory:
        parts: dict[str, tuple[int, Callable[[], list[Any]]]] = {
            "timings": (280, lambda: [__file__]),
            "checks": (220, lambda: [__file__, "--check"]),
            "timings with TMA stores": (100, lambda: [with_tma_stores(directory), "--kernels-only"]),
        }
        for name, (limit, command) in parts.items():
            print(f"\n== {name}", flush=True)
            start = time.perf_counter()
            try:
                words = [sys.executable, "-u", *command(), f"--layers={layers}"]
                code: object = subprocess.run(words, timeout=limit).returncode
            except (subprocess.SubprocessError, OSError) as error:
                code = error
            failures += code != 0
            print(f"== {name} ended with {code} after {time.perf_counter() - start:.0f} s")
    return int(failures > 0)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="test accuracy and stability, in 50 GB")
    parser.add_argument("--all", action="store_true", help="the timings, the checks and TMA stores, in ten minutes")
    parser.add_argument("--kernels-only", action="store_true", help="time them beside torch.optim.Muon alone")
    parser.add_argument("--layers", type=int, default=4, help="how many Llama-3-8B layers share a step")
    args = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("PyTorch finds no CUDA device.")
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}, Triton {triton.__version__}")
    if args.all:
        return run_everything(args.layers)
    if not args.check:
        torch._dynamo.config.recompile_limit = 64
        benchmark("llama3-8b", args.layers, args.kernels_only)
        benchmark("gpt2-124m", 12, args.kernels_only)
        benchmark("128 small experts", 1, args.kernels_only)
        return 0
    torch.manual_seed(0)
    failures = 0
    for label, value, limit in itertools.chain(check_steps(), check_stability()):
        failures += not value <= limit
        print(f"{'ok    ' if value <= limit else 'FAILED'} {label}: {value:.3g}")
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
