"""The sharded optimizer, as fleet and the scaler see it."""

from __future__ import annotations

import dataclasses
import functools
import weakref
from collections.abc import Hashable, Mapping
from types import SimpleNamespace
from typing import Any

import paddle
from paddle import Tensor, nn
from paddle.distributed import fleet
from paddle.distributed.fleet.meta_optimizers.dygraph_optimizer.dygraph_sharding_optimizer import (
    DygraphShardingOptimizer,
)
from paddle.distributed.fleet.utils.mix_precision_utils import MixPrecisionOptimizer

from . import internals
from .distributed import fleet_hook
from .distributed.agreement import require_agreement
from .distributed.buffers import FlatBuffer
from .distributed.colors import by_color, color_key
from .distributed.gradients import ExchangeSettings
from .distributed.mesh_placement import BUILD_IT_LAST
from .distributed.sharded_placement import ShardedPlacement
from .distributed.topology import Topology
from .engine import Engine
from .optimizer import Muon
from .params.models import unwrap
from .params.specs import ParamSpec
from .state.encodings import MASTER
from .step import limits
from .step.plan import Hyperparameters
from .validation import require_choice, require_count, require_number


class MuonShardingOptimizer(DygraphShardingOptimizer):
    """Shards a `Muon`'s state and work over fleet's sharding group.

    Each matrix goes whole to one rank. AdamW's parameters are split by element, so that every rank holds the same
    number of bytes. Every rank must build it, after `fleet.init`, and call its methods, which are those of `Muon`.
    It reads `comm_overlap`, `accumulate_steps` and `comm_buffer_size_MB` from the strategy's `sharding_configs`.

    Args:
        optimizer: A `Muon` that has not stepped or loaded state yet, bare or in a `MixPrecisionOptimizer`.
        hcg: Fleet's hybrid communicate group. By default the one that `fleet.init` made.
        shard_gradients: Each rank keeps only the gradients that it owns, as in ZeRO-2. Every backward pass sends the
            others away and frees them, so do not read or change `param.grad` or `param.main_grad`.

    Examples:
        >>> import paddle
        >>> from paddle.distributed import fleet
        >>> from paddle_muon import Muon, MuonShardingOptimizer
        >>> model = paddle.nn.TransformerEncoderLayer(64, 4, 256)
        >>> optimizer = MuonShardingOptimizer(Muon(3e-4, model=model))
        >>> if paddle.distributed.get_world_size() > 1:
        ...     optimizer = fleet.distributed_optimizer(optimizer)
    """

    # The base class is here for fleet's and amp.decorate's isinstance checks. Its __init__ would shard anew.
    def __init__(self, optimizer: Any, hcg: Any = None, *, shard_gradients: bool = False) -> None:
        muon = optimizer._inner_opt if isinstance(optimizer, MixPrecisionOptimizer) else optimizer
        if not isinstance(muon, Muon):
            raise TypeError(
                f"MuonShardingOptimizer wraps a Muon, not a {type(muon).__name__}. "
                "The order is fleet.distributed_optimizer(MuonShardingOptimizer(Muon(...)))."
            )
        engine = muon.muon_engine
        if any(spec.param.is_dist() for spec in engine.specs):
            raise ValueError(f"MuonShardingOptimizer is for fleet. {BUILD_IT_LAST}")
        if engine.has_values() or engine.placement.shards:
            raise ValueError(
                "This Muon has state or a sharder already. Wrap a new one, and load state after wrapping it."
            )
        hcg = hcg or getattr(fleet.fleet, "_hcg", None)
        if hcg is None and paddle.distributed.get_world_size() > 1:
            raise RuntimeError("Call fleet.init(is_collective=True, strategy=...) before MuonShardingOptimizer.")
        topology, clip = Topology.of(hcg), internals.plain_clip(muon._grad_clip)
        with topology.world.together(), engine.working():
            limits.require_reachable(engine.device, topology)
            require_choice("shard_gradients", shard_gradients, (True, False))
            strategy = getattr(fleet.fleet, "_user_defined_strategy", None)
            # A rank that is alone in its group owns every gradient anyway.
            settings = _read_settings(strategy, topology, shard_gradients and topology.sharding.size > 1)
            colors = by_color(engine.trainable(), topology)
            limits.require_clip_fits(clip, topology, topology.world.size > 1)
            limits.require_ties_known(None, engine.trainable(), topology, settings.during_backward)
        facts = _describe_settings(engine, clip, learning_rate=muon.get_lr(), **dataclasses.asdict(settings))
        require_agreement(topology, facts, colors, functools.partial(_describe_parameter, engine))
        self._engine, self._hcg = engine, hcg
        self._placement = ShardedPlacement(topology, settings, weakref.WeakMethod(engine.placement_holds))
        self._released: dict[Hashable, list[FlatBuffer]] = {}
        self._inner_opt = muon
        with engine.working():
            engine.join(self._placement)
            engine.place(engine.trainable())
            self._placement.prepare()
        fleet_hook.install()
        if settings.shard_gradients:
            fleet_hook.install_for_sharded_gradients()

    def step(self) -> None:
        self.reset_param_storage()
        self._inner_opt.step()

    def minimize(
        self, loss: Tensor, startup_program: Any = None, parameters: Any = None, no_grad_set: Any = None
    ) -> Any:
        listed = {getattr(param, "name", param) for param in parameters or ()}
        trained = {spec.param.name for spec in self._engine.trainable()}
        if self._placement.hides_gradients and (no_grad_set or (listed and not trained <= listed)):
            raise NotImplementedError(
                "With shard_gradients, minimize cannot leave parameters out: their gradients are with their owners "
                "already. Set stop_gradient before the backward pass."
            )
        self.reset_param_storage()
        return self._inner_opt.minimize(loss, startup_program, parameters, no_grad_set)

    def apply_gradients(self, params_grads: Any) -> None:
        self.reset_param_storage()
        self._inner_opt.apply_gradients(params_grads)

    def clear_grad(self, set_to_zero: bool = True) -> None:
        self._inner_opt.clear_grad(set_to_zero)

    def state_dict(self) -> dict[str, Any]:
        return self._inner_opt.state_dict()

    def set_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        self.reset_param_storage()
        self._inner_opt.set_state_dict(state_dict)

    load_state_dict = set_state_dict

    def load_adamw_state(self, state: Mapping[str, Any]) -> None:
        self.reset_param_storage()
        self._inner_opt.load_adamw_state(state)

    def sharded_state_dict(self, model_sharded_state_dict: Mapping[str, Any]) -> dict[str, Any]:
        return self._inner_opt.sharded_state_dict(model_sharded_state_dict)

    def wait_for_weights(self) -> None:
        """Waits for the weights that travel during the next forward pass, if that overlap is on.

        Call it before you use a weight through a reference that you took before the step. Reading it from the model
        waits by itself, and so does saving. It needs no other rank.
        """
        self._placement.wait_for_weights()

    def clear_param_storage(self, color: Any) -> None:
        """Frees some half-precision weights until `reset_param_storage`, or the next step.

        Args:
            color: The key in those parameters' `param.color`, or None for the parameters that have none. If no
                parameter here has it, there is nothing to free.
        """
        if not internals.CAN_RELEASE:
            raise NotImplementedError(f"Paddle {paddle.__version__} cannot free weights safely. Upgrade to 3.3.")
        if self._engine.options.compact_master:
            raise NotImplementedError(
                "With compact_master a weight is half of its master, so clear_param_storage would lose it. Use one or "
                "the other."
            )
        key = color_key(color)
        if key in self._released or key not in {color_key(getattr(p, "color", None)) for p in self._parameter_list}:
            return
        with self._engine.saving() as state:
            buffers = [
                buffer
                for buffer in self._placement.flat_buffers()
                if color_key(getattr(buffer.specs[0].param, "color", None)) == key
                and MASTER in state.params[buffer.specs[0]].slots
            ]
            if not buffers:
                raise ValueError(
                    f"No parameter of colour {key!r} has a master weight to come back from. "
                    "Only half-precision parameters under multi_precision=True can be freed."
                )
            state.start()
        for buffer in buffers:
            buffer.release_weights()
        self._released[key] = buffers

    def reset_param_storage(self) -> None:
        """Brings freed weights back from the master weights. Every rank must call it; `step` does so too."""
        buffers = [buffer for released in self._released.values() for buffer in released]
        if not buffers:
            return
        self._released = {}
        specs = {spec for buffer in buffers for spec in buffer.specs}
        with self._engine.working():
            for buffer in buffers:
                buffer.gather_weights(copy=False)
            state = self._engine.state
            batches = [batch for batch in state.batches if any(each.spec in specs for each in batch.slices)]
            for batch, lent in state.lend(batches, write=False):
                for each, position in batch.positions():
                    if each.spec in specs:
                        internals.write(each.weight(), batch.state_of(lent, position, each.units)[MASTER])
            self._placement.weights.send_now(buffers)

    # What Paddle's wrappers call.

    def on_fleet_wrap(self, hcg: Any, strategy: Any) -> MuonShardingOptimizer:
        """Not for users: `fleet.distributed_optimizer` calls it."""
        if (
            _read_settings(strategy, self._placement.topology, self._placement.hides_gradients)
            != self._placement.settings
        ):
            raise ValueError(
                "sharding_configs changed after MuonShardingOptimizer read them. Give the strategy to fleet.init, "
                "and set it up before building the optimizer."
            )
        return self

    def _apply_optimize(self, loss: Any, startup_program: Any, params_grads: Any, param_group_idx: int = 0) -> None:
        self.reset_param_storage()
        self._inner_opt._apply_optimize(loss, startup_program, params_grads)

    def reduce_gradients(self, parameter_list: Any, hcg: Any) -> None:
        """Not for users: fleet calls it. The step reduces the gradients itself."""

    def filter_parameters(self, parameter_list: Any, hcg: Any) -> list[Tensor]:
        """Not for users: fleet calls it. The step also averages over data ranks, so nothing is left to reduce."""
        return []

    def _set_broadcast_overlap(self, broadcast_overlap: bool, layers: nn.Layer | None = None) -> None:
        """Lets the new weights travel during the next forward pass of `layers`. Every rank must call it."""
        with self._placement.topology.world.together():
            if broadcast_overlap and not isinstance(layers, nn.Layer):
                raise TypeError(f"layers must be the model whose forward pass is to overlap, not {layers!r}.")
        if len(set(self._placement.topology.world.share(bool(broadcast_overlap)))) > 1:
            raise ValueError("Some ranks turn the overlap with the forward pass on, and others off. Make them agree.")
        self._placement.weights.overlap_with_forward(
            unwrap(layers) if broadcast_overlap and layers is not None else None
        )

    def _set_all_gather_overlap_forward(self, all_gather_overlap_forward: bool, layers: nn.Layer | None = None) -> None:
        self._set_broadcast_overlap(all_gather_overlap_forward, layers)

    def _set_auxiliary_var(self, key: str, val: Any) -> None:
        if key == "found_inf" and self._placement.reducing_early and self._placement.hides_gradients:
            raise NotImplementedError(
                "This scaler has not unscaled the gradients that shard_gradients keeps. Use the step or minimize of a "
                "paddle.amp.GradScaler, plain or from fleet.distributed_scaler."
            )
        if key == "found_inf" and self._placement.reducing_early:
            raise NotImplementedError(
                "The scaler unscaled gradients that comm_overlap was still sending. With comm_overlap, use "
                "fleet.distributed_scaler and no parameter groups."
            )
        self._inner_opt._set_auxiliary_var(key, val)

    # Under comm_overlap, fleet's scaler calls scale_grads on each of `_comm_buffers`, and then unscales
    # the gradients of `_local_parameter_list`.

    @property
    def _comm_buffers(self) -> list[Any]:
        return [SimpleNamespace(scale_grads=self._finish_reduction)]

    def _finish_reduction(self) -> None:
        with self._engine.working():
            self._engine.reduce_for_scaler()

    @property
    def _local_parameter_list(self) -> list[Any]:
        return [SimpleNamespace(main_grad=grad, grad=None) for grad in self._placement.owned_gradients()]

    def __getattr__(self, name: str) -> Any:
        if name == "_inner_opt":
            raise AttributeError(name)
        return getattr(self._inner_opt, name)

    def __setattr__(self, name: str, value: Any) -> None:
        """What is read from the inner optimizer is set on it too, where it takes effect."""
        inner = vars(self).get("_inner_opt")
        is_inners = (
            inner is not None and name not in vars(self) and not hasattr(type(self), name) and hasattr(inner, name)
        )
        setattr(inner, name, value) if is_inners else super().__setattr__(name, value)


def _describe_settings(engine: Engine, clip: Any, **others: Any) -> dict[str, str]:
    bounds = {name: getattr(clip, name) for name in ("clip_norm", "min", "max") if hasattr(clip, name)}
    backend = engine.ortho.backend.name
    if engine.device.is_cuda:  # The ranks have yet to settle what "auto" means there.
        backend = engine.backend_asked
    values = {
        **{name: "a function" if callable(value) else value for name, value in vars(engine.options).items()},
        "the Newton-Schulz schedule": engine.ortho.schedule,
        "ns_method": engine.ortho.method,
        "ns_matmul_dtype": engine.ortho.dtype,
        "backend": backend,
        "multi_precision": engine.multi_precision,
        "grad_clip": clip and (type(clip).__name__, bounds),
        **others,
    }
    return {name: repr(value) for name, value in values.items()}


def _describe_parameter(engine: Engine, spec: ParamSpec) -> str:
    # Generated names may differ between ranks that build different experts; structured ones may not.
    name = spec.name if spec.in_model else "a tensor"
    rate, decay, momentum, *adam = Hyperparameters([spec]).read(engine.options, 1.0)[0].tolist()
    return (
        f"{name} {spec.shape} {internals.dtype_name(spec.param.dtype)} ({spec.choice.record()}, rate ratio {rate}, "
        f"decay {decay}, momentum {momentum}, betas and epsilon {adam}, regularizer {spec.regularizer}, "
        f"hyperball {spec.choice.hyperball}, need_clip {spec.need_clip})"
    )


def _read_settings(strategy: Any, topology: Topology, shard_gradients: bool) -> ExchangeSettings:
    if strategy is None:
        return ExchangeSettings(shard_gradients=shard_gradients)
    configs = strategy.hybrid_configs
    sharding, pipeline, tensor = configs["sharding_configs"], configs["pp_configs"], configs["mp_configs"]
    piped, overlap = topology.stages > 1, sharding.comm_overlap
    early = "shard_gradients" if shard_gradients else "comm_overlap" if overlap else None
    refused = {
        "pp_configs.sharding_comm_overlap (use sharding_configs.comm_overlap)": piped
        and pipeline.sharding_comm_overlap,
        "pp_configs.dp_comm_overlap": piped and pipeline.dp_comm_overlap,
        "pp_configs.sync_moment": piped and getattr(pipeline, "sync_moment", False),
        f"pp_configs.delay_scale_loss with {early}": piped and early and pipeline.delay_scale_loss,
        f"mp_configs.sync_grad with {early}": topology.tensor.size > 1 and early and tensor.sync_grad,
        "mp_configs.sync_moment": topology.tensor.size > 1 and tensor.sync_moment,
    }
    for setting, is_set in refused.items():
        if is_set:
            raise NotImplementedError(f"MuonShardingOptimizer does not support {setting}. Turn it off.")
    size = sharding.comm_buffer_size_MB or ExchangeSettings.comm_buffer_size_MB  # Zero leaves it to the sharder.
    require_number("sharding_configs.comm_buffer_size_MB", size, positive=True)
    steps = require_count("sharding_configs.accumulate_steps", sharding.accumulate_steps) if overlap else 1
    return ExchangeSettings(overlap, steps, size, shard_gradients)
