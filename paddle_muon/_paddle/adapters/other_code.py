"""What replaces the parts of Paddle that touch gradients, when a sharder may have sent those. patches.py says why."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from typing import Any

import paddle
from paddle import Tensor

from ...core.device import Device
from ...distributed.distributor import SHARDERS, require_not_sent, sharders_of
from .. import autograd
from . import patches
from .scaler import reduced_gradients

Method = Callable[..., Any]


def _params_of(optimizer: Any) -> list[Tensor]:
    listed = optimizer._parameter_list or ()
    return [param for item in listed for param in (item["params"] if isinstance(item, dict) else [item])]


def init_optimizer(original: Method, self: Any, /, *arguments: Any, **options: Any) -> None:
    original(self, *arguments, **options)
    for sharder in sharders_of(_params_of(self)):
        sharder.wait_for_weights()
        only_averages = isinstance(self, (paddle.incubate.ModelAverage, paddle.incubate.LookAhead))
        sharder.is_paused |= not (only_averages or sharder.gradients.have_left)


def apply_optimize(original: Method, self: Any, /, *arguments: Any, **options: Any) -> Any:
    require_not_sent(_params_of(self))
    return original(self, *arguments, **options)


def clear_layer_gradients(original: Method, self: Any, /, *arguments: Any, **options: Any) -> None:
    params = [param for param in self.parameters() if not param.stop_gradient]
    set_to_zero = patches.bound(original, self, *arguments, **options).arguments.get("set_to_zero", True)
    in_layer = set(map(id, params))
    for sharder in sharders_of(params):
        trained = [spec.param for spec in muon.muon_state.parameters.trainable()] if (muon := sharder.muon()) else []
        if trained and sharder.sends_early and in_layer.issuperset(map(id, trained)):
            with Device.of(params[0]).plain_arithmetic():
                sharder.clear(trained, set_to_zero)
        else:
            _require_at_rest(sharder, "only one layer's")
    original(self, *arguments, **options)


def clear_gradient(original: Method, self: Tensor, /, *arguments: Any, **options: Any) -> None:
    sharder = SHARDERS.get(id(self))
    if sharder is not None:
        _require_at_rest(sharder, "only one parameter's")
        sharder.gradients.note_cleared([self], *arguments, **options)
    original(self, *arguments, **options)


def _require_at_rest(sharder: Any, whose: str) -> None:
    if sharder.gradients.have_left or sharder.gradients.reduced is not None:
        raise NotImplementedError(
            f"The sharder has sent this backward pass's gradients, so it cannot drop {whose}. Call the optimizer's "
            "clear_grad() to drop them all, or set stop_gradient before the backward pass."
        )


def clip_norm(original: Method, /, *arguments: Any, **options: Any) -> Tensor:
    call = patches.bound(original, *arguments, **options)
    given = call.arguments
    params = given["parameters"] = _as_list(given["parameters"])
    if not any(sharder.sends_early for sharder in sharders_of(params)):
        return original(*call.args, **call.kwargs)
    order = float(given["norm_type"])
    if not order > 0:
        raise NotImplementedError(f"A sharder's gradients can be clipped by a positive norm_type only, not {order}.")
    shares, state = _shares_of(params)
    with state.device.plain_arithmetic():
        norms = [paddle.linalg.vector_norm(grad, order) * mean for grad, mean, is_counted in shares if is_counted]
        own = paddle.linalg.vector_norm(paddle.stack([paddle.zeros([], "float32"), *norms]), order).reshape([1])
        total = own if math.isinf(order) else own**order
        state.topology.world.all_reduce(total, maximum=math.isinf(order)).wait()
        total = total if math.isinf(order) else total ** (1 / order)
        if given["error_if_nonfinite"] and not math.isfinite(total.item()):
            raise RuntimeError("The gradients' norm is non-finite, so it cannot be clipped (error_if_nonfinite=True).")
        factor = (float(given["max_norm"]) / (total + 1e-6)).clip(max=1.0)  # As in Paddle's own.
        for grad, _, _ in shares:
            grad.multiply_(factor)
    return total.reshape([])


def clip_value(original: Method, /, *arguments: Any, **options: Any) -> None:
    call = patches.bound(original, *arguments, **options)
    params = call.arguments["parameters"] = _as_list(call.arguments["parameters"])
    if not any(sharder.sends_early for sharder in sharders_of(params)):
        original(*call.args, **call.kwargs)
        return
    shares, state = _shares_of(params)
    with state.device.plain_arithmetic():
        for grad, mean, _ in shares:
            limit = float(call.arguments["clip_value"]) / mean
            grad.clip_(-limit, limit)


def _as_list(params: Tensor | Iterable[Tensor]) -> list[Tensor]:
    return [params] if isinstance(params, Tensor) else list(params)


def _shares_of(params: list[Tensor]) -> tuple[list[tuple[Tensor, float, bool]], Any]:
    """This rank's share of each reduced gradient, its factor for the mean, and whether this rank counts it."""
    muons = [muon for sharder in sharders_of(params) if (muon := sharder.muon())]
    for param in params:
        is_sharded = any(id(param) in muon.muon_state.parameters.by_id for muon in muons)
        if not is_sharded and not param.stop_gradient and autograd.gradient(param) is not None:
            raise NotImplementedError(
                f"The gradient of {param.name} is this rank's own, and those of the sharder's parameters have been "
                "summed over the ranks, so they cannot be clipped together. Clip each optimizer's parameters apart."
            )
    wanted, shares = set(map(id, params)), []
    for muon in muons:
        reduced = reduced_gradients(muon)
        ownership = muon.muon_state.distributor.ownership
        for spec, grad in reduced:
            if id(spec.param) in wanted:
                shares.append((grad, ownership.mean(spec), ownership.is_first_copy(spec)))
    return shares, muons[0].muon_state
