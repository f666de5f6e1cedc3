"""Every lasting patch of Paddle. Importing the package applies none, and other optimizers pass through untouched."""

from __future__ import annotations

import functools
import inspect
import pkgutil
import types
from collections.abc import Callable
from typing import Any, NamedTuple

import paddle

from ..names import Missing, find


class Patch(NamedTuple):
    target: str
    """A method of a class in `names.MODULES`, or a function of a module there."""
    replacement: str
    """A function in this package. It gets the original method, and then that method's arguments."""
    reason: str
    optional: bool = False
    """Whether a Paddle that lacks the target has no need of the patch."""


SCALER = "a GradScaler"
FLEET = "fleet's wrappers"
AUTO_PARALLEL = "auto-parallel"
GROUP_SHARDED = "group_sharded_parallel"
EARLY_GRADIENTS = "comm_overlap and shard_gradients"
DISTRIBUTED_CHECKPOINT = "Paddle's distributed checkpoint"
FORWARD_OVERLAP = "overlap with the forward pass"

# fmt: off
PATCHES = {
    # When a Muon is built.
    SCALER: [
        Patch("AmpScaler._unscale", "scaler.unscale", "It misses main_grad, and the gradients that a sharder keeps."),
        Patch("AmpScaler.minimize", "scaler.step", "Fleet's scalers replace _unscale on the object, but keep this."),
        Patch("GradScaler.step", "scaler.step", "Likewise."),
    ],
    # When a Muon is built in a job of several ranks.
    FLEET: [
        Patch("HybridParallelOptimizer.__init__", "fleet.init_hybrid", "It would put its own sharder around ours."),
        Patch("HybridParallelOptimizer._set_broadcast_overlap", "fleet.set_overlap", "It passes on only True.", True),
        Patch("HybridParallelOptimizer._set_all_gather_overlap_forward", "fleet.set_overlap", "Likewise.", True),
        Patch("MixPrecisionOptimizer.clear_grad", "fleet.clear_main_grads", "It tells the optimizer inside nothing."),
        Patch("DygraphShardingOptimizer.step", "fleet.step_and_send", "A signal must wait until the weights are sent."),
        Patch("DygraphShardingOptimizer.set_state_dict", "fleet.set_state_dict", "It drops Muon's keys."),
        Patch("HybridParallelOptimizer.__setattr__", "fleet.set_attribute", "A setting would stay on the wrapper."),
        Patch("distributed.save_state_dict", "fleet.save_state_dict", "It takes the ranks' shards for replicas."),
    ],
    AUTO_PARALLEL: [
        Patch("_ShardOptimizer.__init__", "fleet.refuse_shard_optimizer", "Its error names no way out.", True),
    ],
    GROUP_SHARDED: [
        Patch("GroupShardedOptimizerStage2.__init__", "group_sharded.init_stage_2", "Muon must learn the groups."),
        Patch("GroupShardedOptimizerStage2._step", "fleet.step_and_send", "A signal must wait for the weights."),
        Patch("GroupShardedStage2.__init__", "group_sharded.init_stage_2_model", "It may average gradients twice."),
        Patch("GroupShardedStage2._grad_scale", "group_sharded.before_stage_2_step", "It may leave some unreduced."),
        Patch("GroupShardedStage3.__init__", "group_sharded.init_stage_3", "Muon must learn the groups and slices."),
        Patch("GroupShardedStage3._clear_gradients", "group_sharded.clear_gradients", "It ends a step for Muon too."),
        Patch("GroupShardedStage3._update_params_slice", "group_sharded.unless_muon", "It swaps in stand-ins.", True),
        Patch("GroupShardedStage3.init_optimizer_for_slice_param", "group_sharded.unless_muon", "Likewise.", True),
    ],
    # When they are turned on.
    EARLY_GRADIENTS: [
        Patch("eager.run_backward", "fleet.run_backward", "Paddle's final hooks also run after recomputed segments."),
        Patch("Layer.clear_gradients", "other_code.clear_layer_gradients", "It misses the gradients that have left."),
        Patch("EagerParamBase.clear_gradient", "other_code.clear_gradient", "Likewise."),
        Patch("utils.clip_grad_norm_", "other_code.clip_norm", "Likewise."),
        Patch("utils.clip_grad_value_", "other_code.clip_value", "Likewise."),
        Patch("Optimizer._apply_optimize", "other_code.apply_optimize", "Likewise."),
        Patch("Optimizer.__init__", "other_code.init_optimizer", "An optimizer that takes over needs the gradients."),
        Patch("AdamW.__init__", "other_code.init_optimizer", "Likewise, and it does not call its base's."),
    ],
    DISTRIBUTED_CHECKPOINT: [
        Patch("distributed.load_state_dict", "fleet.load_state_dict", "The saved rules decide what there is to load."),
        Patch("dcp.utils.minimal_nd_slice", "fleet.box_of_range", "Its box may miss part of the range.", True),
    ],
    FORWARD_OVERLAP: [
        Patch("StaticFunction.__call__", "fleet.call_compiled", "It looks its weights up only while it is traced."),
        Patch("EagerParamBase.detach", "fleet.view_of_weight", "A view that is kept can be read without a lookup."),
        Patch("EagerParamBase.data", "fleet.view_of_weight", "Likewise.", True),
    ],
}
# fmt: on


def apply(*features: str) -> None:
    """Patches every target that exists. Doing it again changes nothing."""
    for feature in features:
        for patch in PATCHES[feature]:
            owner, name = _locate(patch)
            original = _method(owner, name)
            if not original or hasattr(original, "wrapped_by_paddle_muon"):
                continue
            replacement = pkgutil.resolve_name(f"{__package__}.{patch.replacement}")
            if inspect.ismodule(owner) and inspect.isfunction(original):
                _wrap_in_place(original, replacement)
            elif not callable(original):
                setattr(owner, name, _WrappedProperty(_wrapped(original.__get__, replacement), original.__set__))
            else:
                setattr(owner, name, _wrapped(original, replacement))


def require(feature: str) -> None:
    """Applies a feature's patches, or raises if this Paddle lacks a target of theirs."""
    for patch in PATCHES[feature]:
        if not (patch.optional or _method(*_locate(patch))):
            raise NotImplementedError(
                f"Paddle {paddle.__version__} has no {patch.target}, which Muon must patch to work with {feature}. "
                "Upgrade paddle_muon, or use a Paddle version that its README lists."
            )
    apply(feature)


class _WrappedProperty(property):
    wrapped_by_paddle_muon = True


def _locate(patch: Patch) -> tuple[Any, str]:
    owner, *inner, name = patch.target.split(".")
    return functools.reduce(lambda outer, part: getattr(outer, part, Missing), inner, find(owner)), name


def _method(owner: Any, name: str) -> Any:
    method = getattr(owner, name, None)
    return None if method is object.__init__ else method


def _wrapped(original: Callable[..., Any], replacement: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def method(*arguments: Any, **options: Any) -> Any:
        return replacement(original, *arguments, **options)

    method.wrapped_by_paddle_muon = True  # type: ignore[attr-defined]
    return method


def _wrap_in_place(decorated: Any, replacement: Callable[..., Any]) -> None:
    """A script may have imported the function by name, so the object itself gets new code."""
    function = inspect.unwrap(decorated)
    original = types.FunctionType(function.__code__, function.__globals__, function.__name__, function.__defaults__)
    function.__signature__ = inspect.signature(function)
    function.__code__, function.__defaults__ = _pass_on.__code__, None
    function.__kwdefaults__ = {"wrapped_by_paddle_muon": _wrapped(original, replacement)}
    decorated.wrapped_by_paddle_muon = True


def _pass_on(*arguments: Any, wrapped_by_paddle_muon: Callable[..., Any], **options: Any) -> Any:
    return wrapped_by_paddle_muon(*arguments, **options)


def bound(method: Callable[..., Any], *arguments: Any, **options: Any) -> inspect.BoundArguments:
    """A call's arguments by name, so that a replacement need not repeat the signature."""
    found = inspect.signature(method).bind(*arguments, **options)
    found.apply_defaults()
    return found
