"""PaddleFormers' `Trainer` scales the gradients between the backward pass and the step, when some may have left."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from paddle import Tensor

from ..distributed.colors import color_key
from ..state.manager import state_in


def training_step(trainer: Any, stock: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    """With `stage1_overlap` it would scale them in flight."""
    loss = stock(*arguments, **options)
    state = state_in(trainer.optimizer)
    if state and state.distributor.gradients:
        with state.device.plain_arithmetic():
            state.distributor.gradients.in_flight.wait()
    return loss


def optimizer_step(trainer: Any, stock: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    """With `shard_gradients` it has not found them."""
    args, state = trainer.args, state_in(trainer.optimizer)

    def factor(param: Tensor) -> float:
        if color_key(getattr(param, "color", None)) == "moe_expert":
            return args.hybrid_parallel_expert_grad_scale / args.gradient_accumulation_steps
        whole = getattr(param, "context_parallel_disable_scale_grad", False)
        return (1 if whole else max(1, args.context_parallel_size)) / args.gradient_accumulation_steps

    if state and state.distributor.gradients:
        with state.working():
            state.distributor.gradients.scale_hidden(factor)
    return stock(*arguments, **options)
