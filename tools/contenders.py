"""The optimizers that the benchmarks time. Each takes whole steps from zero weights on the same gradients."""

from __future__ import annotations

import functools
import math
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import paddle
from paddle.base.framework import EagerParamBase
from shapes import Row

from paddle_muon import Blocks, Muon
from paddle_muon.backends.base import Rates
from paddle_muon.ortho.cost import method_cost
from paddle_muon.ortho.exact import exact, relative_error
from paddle_muon.ortho.schedules import Schedule, make_schedule

LR, MOMENTUM, DECAY = 0.01, 0.95, 0.1
QUINTIC = make_schedule("quintic", None, None)
ON_GPU = paddle.get_device() != "cpu"


@functools.cache
def gradient(shape: tuple[int, ...]) -> np.ndarray:
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def blocks_of(row: Row, array: Any) -> list[Any]:
    """Views of each block of a NumPy array or a PyTorch or Paddle tensor."""
    bounds = np.cumsum([0, *row.widths]).tolist()
    experts = [array[number] for number in range(row.shape[0])] if len(row.shape) == 3 else [array]
    return [expert[:, lo:hi] for expert in experts for lo, hi in zip(bounds, bounds[1:])]


def scale(block: Any) -> float:
    return 0.2 * max(block.shape[-2:]) ** 0.5


@functools.cache
def _exact_first_block(row: Row, schedule: Schedule) -> np.ndarray:
    block = blocks_of(row, gradient(row.shape))[0]
    return -LR * scale(block) * exact(block, schedule)


class Contender:
    schedule: Schedule | None = QUINTIC

    def __init__(self, rows: Sequence[Row]) -> None:
        self.rows = rows

    def step(self) -> None:
        raise NotImplementedError

    def first_block(self, index: int) -> np.ndarray:
        return blocks_of(self.rows[index], self.weights[index].numpy())[0]

    def wait(self) -> None:
        if ON_GPU:
            paddle.device.synchronize()

    def timed_step(self) -> float:
        self.wait()
        start = time.perf_counter()
        self.step()
        self.wait()
        return time.perf_counter() - start

    def error(self) -> float | None:
        """After one step: the worst relative error, over one block of each kind, against float64."""
        if self.schedule is None:
            return None
        kinds = {row: index for index, row in enumerate(self.rows)}
        return max(
            relative_error(self.first_block(i), _exact_first_block(row, self.schedule)) for row, i in kinds.items()
        )


def paddle_weights(rows: Sequence[Row], dtype: str = "float32") -> list[Any]:
    weights = [EagerParamBase.from_tensor(paddle.zeros(row.shape, dtype)) for row in rows]
    for row, weight in zip(rows, weights):
        setattr(weight, "grad" if dtype == "float32" else "main_grad", paddle.to_tensor(gradient(row.shape)))
    return weights


class Ours(Contender):
    def __init__(self, rows: Sequence[Row], dtype: str = "float32", weights: Any = None, **options: Any) -> None:
        super().__init__(rows)
        self.weights = weights or paddle_weights(rows, dtype)
        layouts = {w.name: Blocks(row.column_blocks) for row, w in zip(rows, self.weights) if row.column_blocks}
        self.optimizer = Muon(LR, self.weights, weight_decay=DECAY, muon_param_info_map=layouts, **options)

    def step(self) -> None:
        self.optimizer.step()


class OurAdamW(Contender):
    """Without the finite check, which Paddle's AdamW does not make."""

    schedule = None

    def __init__(self, rows: Sequence[Row]) -> None:
        super().__init__(rows)
        self.step = Muon(
            LR, [{"params": paddle_weights(rows), "use_muon": False}], weight_decay=DECAY, on_nonfinite="ignore"
        ).step


class PaddleAdamW(Contender):
    schedule = None

    def __init__(self, rows: Sequence[Row]) -> None:
        super().__init__(rows)
        self.step = paddle.optimizer.AdamW(LR, parameters=paddle_weights(rows), weight_decay=DECAY).step


class PaddleLoop(Contender):
    """The textbook algorithm in Paddle's operators, one matrix at a time, as upstream runs it."""

    def __init__(self, rows: Sequence[Row], weights: Any = None) -> None:
        super().__init__(rows)
        self.weights = weights or paddle_weights(rows)
        self.moments = [paddle.zeros(row.shape) for row in rows]

    @paddle.no_grad()
    def step(self) -> None:
        for row, weight, moment in zip(self.rows, self.weights, self.moments):
            moment.lerp_(weight.grad, 1 - MOMENTUM)
            direction = paddle.lerp(weight.grad, moment, MOMENTUM)
            updates = [self._orthogonalize(block) * scale(block) for block in blocks_of(row, direction)]
            across = len(row.widths)
            joined = paddle.concat([paddle.concat(updates[i : i + across], 1) for i in range(0, len(updates), across)])
            weight.scale_(1 - LR * DECAY).subtract_(joined.reshape(row.shape) * LR)

    @staticmethod
    def _orthogonalize(block: Any) -> Any:
        tall = block.shape[0] > block.shape[1]
        x = block.T if tall else block
        x = (x / (paddle.linalg.norm(x) + 1e-9)).astype("bfloat16" if ON_GPU else "float32")
        for a, b, c in QUINTIC.steps:
            gram = paddle.matmul(x, x, transpose_y=True)
            x = a * x + paddle.matmul(b * gram + c * paddle.matmul(gram, gram), x)
        return (x.T if tall else x).astype("float32")


class TorchContender(Contender):
    def __init__(self, rows: Sequence[Row]) -> None:
        import torch

        super().__init__(rows)
        self.torch, self.device = torch, "cuda" if ON_GPU else "cpu"

    def wait(self) -> None:
        if ON_GPU:
            self.torch.cuda.synchronize()


class TorchBatched(TorchContender):
    """PyTorch at its best: equal blocks stacked once (or not), batched products, fused accumulation."""

    def __init__(self, rows: Sequence[Row], gram: bool, stacked: bool = True, dtype: str = "float32") -> None:
        super().__init__(rows)
        self.gram, self.dtype, self.batches, self.places = gram, getattr(self.torch, dtype), [], {}
        by_shape: dict[tuple[int, ...], list[tuple[int, int, np.ndarray]]] = {}
        for index, row in enumerate(rows):
            for number, block in enumerate(blocks_of(row, gradient(row.shape))):
                by_shape.setdefault(block.shape, []).append((index, number, block))
        for shape, members in by_shape.items():
            room = max(1, (1 << (26 if ON_GPU else 18)) // (shape[0] * shape[1]))  # On CPU, what the cache holds.
            room = room if stacked else 1
            for start in range(0, len(members), room):
                grad = self.torch.tensor(np.stack([m[2] for m in members[start : start + room]]), device=self.device)
                self.batches.append((self.torch.zeros_like(grad), grad, self.torch.zeros_like(grad)))
                for position, (index, number, _) in enumerate(members[start : start + room]):
                    self.places[index, number] = self.batches[-1][0][position]

    def first_block(self, index: int) -> np.ndarray:
        return self.places[index, 0].cpu().numpy()

    def step(self) -> None:
        for weight, grad, moment in self.batches:
            x = grad.lerp(moment.lerp_(grad, 1 - MOMENTUM), MOMENTUM)
            x /= x.norm(dim=(1, 2), keepdim=True) + 1e-9
            tall = x.shape[1] > x.shape[2]
            x = (x.mT if tall else x).to(self.dtype)
            x = self._gram(x) if self.gram and x.shape[2] > 1.5 * x.shape[1] else self._standard(x)
            weight.mul_(1 - LR * DECAY).add_(x.mT if tall else x, alpha=-LR * scale(x))

    @staticmethod
    def _standard(x: Any) -> Any:
        for a, b, c in QUINTIC.steps:
            gram = x @ x.mT
            x = x.baddbmm(gram.baddbmm(gram, gram, beta=b, alpha=c), x, beta=a)
        return x

    def _gram(self, x: Any) -> Any:
        identity = self.torch.eye(x.shape[1], device=self.device)
        for segment in QUINTIC.segments:
            r, q = x @ x.mT, None
            for number, (a, b, c) in enumerate(segment, 1):
                z = r.baddbmm(r, r, beta=b, alpha=c)
                q = z + a * identity if q is None else q.baddbmm(q, z, beta=a)
                if number < len(segment):
                    r = r.baddbmm(r, z, beta=a)
                    r = r.baddbmm(z, r, beta=a)
            x = q @ x
        return x


class TorchMuon(TorchContender):
    """`torch.optim.Muon` as shipped, in bf16, with each block as a parameter."""

    schedule = make_schedule("simple", None, None)

    def __init__(self, rows: Sequence[Row]) -> None:
        super().__init__(rows)
        self.weights = []
        for row in rows:
            grads = [
                self.torch.tensor(block.copy(), device=self.device) for block in blocks_of(row, gradient(row.shape))
            ]
            self.weights.append([self.torch.nn.Parameter(self.torch.zeros_like(grad)) for grad in grads])
            for weight, grad in zip(self.weights[-1], grads):
                weight.grad = grad
        every = [weight for blocks in self.weights for weight in blocks]
        self.step = self.torch.optim.Muon(every, LR, DECAY, adjust_lr_fn="match_rms_adamw").step

    def first_block(self, index: int) -> np.ndarray:
        return self.weights[index][0].detach().cpu().numpy()


def race(
    contenders: dict[str, Contender],
    repeats: int,
    progress: Callable[[str], None] = lambda _: None,
    budget: float = math.inf,
) -> dict[str, Any]:
    """Each one's error and median seconds. They take turns, so that a slow spell of the machine hits all.

    One that has used up its `budget` of seconds takes no more turns. If its warm-up did, that is its time.
    """
    errors, warm_ups, times = {}, {}, {name: [] for name in contenders}
    for name, contender in contenders.items():
        progress(name)
        warm_ups[name], errors[name] = contender.timed_step(), contender.error()
    for _ in range(repeats):
        for name, contender in contenders.items():
            if warm_ups[name] + sum(times[name]) < budget:
                time.sleep(0.25)  # Paddle's OpenMP threads spin for 0.2 s, and would take a core from the next in line.
                times[name].append(contender.timed_step())
    return {
        name: {"seconds": float(np.median(times[name] or warm_ups[name])), "error": errors[name]} for name in contenders
    }


def expected_seconds(make: Callable[[Sequence[Row]], Contender], rows: Sequence[Row]) -> float:
    """For one step, from the rate on one small block. A step cannot be stopped, and bf16 may be 100 times slower."""

    def flops(some: Sequence[Row]) -> float:
        blocks = [(row.shape[-2], width, math.prod(row.shape[:-2])) for row in some for width in row.widths]
        return sum(count * method_cost("standard", *shape, QUINTIC, Rates()) for *shape, count in blocks)

    probe = make([Row("probe", (256, 256))])
    return min(probe.timed_step() for _ in range(2)) * flops(rows) / flops(probe.rows)
