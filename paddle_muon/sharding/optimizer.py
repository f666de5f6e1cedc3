"""The sharded optimizer, as fleet and the scaler see it."""

from __future__ import annotations

import dataclasses
import weakref
from collections.abc import Hashable, Mapping
from types import SimpleNamespace
from typing import Any

import paddle
from paddle import Tensor
from paddle.distributed import fleet
from paddle.distributed.fleet.meta_optimizers.dygraph_optimizer.dygraph_sharding_optimizer import (
    DygraphShardingOptimizer,
)
from paddle.distributed.fleet.utils.mix_precision_utils import MixPrecisionOptimizer

from .. import internals
from ..checks import require_count, require_number
from ..muon import Muon
from ..parallel import fleet_hook
from ..parallel.transport import Pending, Topology
from ..step import limits
from .buffers import FlatBuffer
from .colors import by_color, color_key, require_agreement
from .placement import ExchangeSettings, ShardedPlacement


class MuonShardingOptimizer(DygraphShardingOptimizer):
    """Shards a `Muon`'s state and work over fleet's sharding group.

    Each matrix goes whole to one rank, and AdamW's elements level the memory::

        optimizer = fleet.distributed_optimizer(MuonShardingOptimizer(Muon(3e-4, model=model)))

    Every rank must build it, after `fleet.init`. It reads `comm_overlap`, `accumulate_steps` and
    `comm_buffer_size_MB` from the strategy's `sharding_configs`.

    Args:
        optimizer: A `Muon` that has not stepped or loaded state yet, bare or in a `MixPrecisionOptimizer`.
        hcg: Fleet's hybrid communicate group. By default the one that `fleet.init` made.
    """

    # The base class is here for fleet's and amp.decorate's isinstance checks. Its __init__ would shard anew.
    def __init__(self, optimizer: Any, hcg: Any = None) -> None:
        muon = optimizer._inner_opt if isinstance(optimizer, MixPrecisionOptimizer) else optimizer
        if not isinstance(muon, Muon):
            raise TypeError(
                f"MuonShardingOptimizer wraps a Muon, not a {type(muon).__name__}. "
                "The order is fleet.distributed_optimizer(MuonShardingOptimizer(Muon(...)))."
            )
        holdings = muon._holdings
        if holdings.has_values() or isinstance(holdings.placement, ShardedPlacement):
            raise ValueError(
                "This Muon has state or a sharder already. Wrap a new one, and load state after wrapping it."
            )
        hcg = hcg or getattr(fleet.fleet, "_hcg", None)
        if hcg is None and paddle.distributed.get_world_size() > 1:
            raise RuntimeError("Call fleet.init(is_collective=True, strategy=...) before MuonShardingOptimizer.")
        self._inner_opt = muon
        self._hcg = hcg
        self._released: dict[Hashable, list[FlatBuffer]] = {}
        topology = Topology.of(hcg)
        with topology.world.together(), holdings.working():
            limits.require_reachable(holdings.device, topology)
            settings = _read_settings(getattr(fleet.fleet, "_user_defined_strategy", None), topology)
            colors = by_color(muon._trainable(), topology)
            limits.require_clip_fits(muon._grad_clip, topology, topology.world.size > 1)
            limits.require_ties_known(None, muon._trainable(), topology, settings.comm_overlap)
        self._placement = ShardedPlacement(topology, settings, weakref.WeakMethod(holdings.plan_holds))
        facts = {"learning_rate": muon.get_lr(), **dataclasses.asdict(settings)}
        require_agreement(holdings, topology, muon._grad_clip, facts, colors)
        holdings.reset()
        holdings.placement = self._placement
        with holdings.working():
            holdings.plan(muon._trainable())
        fleet_hook.install()

    def step(self) -> None:
        self.reset_param_storage()
        self._inner_opt.step()

    def minimize(
        self, loss: Tensor, startup_program: Any = None, parameters: Any = None, no_grad_set: Any = None
    ) -> Any:
        self.reset_param_storage()
        return self._inner_opt.minimize(loss, startup_program, parameters, no_grad_set)

    def clear_grad(self, set_to_zero: bool = True) -> None:
        self._inner_opt.clear_grad(set_to_zero)

    def state_dict(self) -> dict[str, Any]:
        """This rank's shard."""
        return self._inner_opt.state_dict()

    def set_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Loads this rank's shard. Every rank must call it."""
        self.reset_param_storage()
        self._inner_opt.set_state_dict(state_dict)

    def sharded_state_dict(self, model_sharded_state_dict: Mapping[str, Any]) -> dict[str, Any]:
        return self._inner_opt.sharded_state_dict(model_sharded_state_dict)

    def clear_param_storage(self, color: Any) -> None:
        """Frees the half-precision weights of one colour (None for the default) until `reset_param_storage`."""
        if not internals.CAN_RELEASE:
            raise NotImplementedError(f"Paddle {paddle.__version__} cannot free weights safely. Upgrade to 3.3.")
        key = color_key(color)
        if key in self._released:
            return
        with self._inner_opt._ready() as holdings:
            buffers = [
                buffer
                for buffer in self._placement.flat_buffers()
                if color_key(getattr(buffer.entries[0].param, "color", None)) == key
                and "master" in holdings.slots(buffer.entries[0])
            ]
            if not buffers:
                raise ValueError(
                    f"No parameter of colour {key!r} has a master weight to come back from. "
                    "Only half-precision parameters under multi_precision=True can be freed."
                )
            holdings.start()
        for buffer in buffers:
            buffer.release_weights()
        self._released[key] = buffers

    def reset_param_storage(self) -> None:
        """Brings freed weights back from the master weights. Every rank must call it; `step` does so too."""
        buffers = [buffer for released in self._released.values() for buffer in released]
        if not buffers:
            return
        self._released = {}
        holdings = self._inner_opt._holdings
        entries = {entry for buffer in buffers for entry in buffer.entries}
        with holdings.working():
            for buffer in buffers:
                buffer.gather_weights(copy=False)
            batches = [batch for batch in holdings.batches if any(p.entry in entries for p in batch.pieces)]
            for batch, state in holdings.lend(batches, write=False):
                for piece, position in batch.placed():
                    if piece.entry in entries:
                        internals.write(piece.weight(), batch.share(state, position, piece.units)["master"])
            pending = Pending()
            for parcel in self._placement.parcels:
                if parcel.entries[0] in entries:
                    pending.add(parcel.send_weights())
            pending.wait()

    # What Paddle's wrappers call.

    def _join_fleet(self, hcg: Any, strategy: Any) -> MuonShardingOptimizer:
        if _read_settings(strategy, self._placement.topology) != self._placement.settings:
            raise ValueError(
                "sharding_configs changed after MuonShardingOptimizer read them. Give the strategy to fleet.init, "
                "and set it up before building the optimizer."
            )
        return self

    def _apply_optimize(self, loss: Any, startup_program: Any, params_grads: Any, param_group_idx: int = 0) -> None:
        self.reset_param_storage()
        self._inner_opt._apply_optimize(loss, startup_program, params_grads)

    def reduce_gradients(self, parameter_list: Any, hcg: Any) -> None:
        """The step reduces the gradients itself."""

    def filter_parameters(self, parameter_list: Any, hcg: Any) -> list[Tensor]:
        """The step also averages over data ranks, so fleet has nothing left to reduce."""
        return []

    def _set_broadcast_overlap(self, broadcast_overlap: bool, layers: Any = None) -> None:
        if broadcast_overlap:
            raise NotImplementedError("Weights cannot be sent during the next forward pass. Use comm_overlap.")

    _set_all_gather_overlap_forward = _set_broadcast_overlap

    def _set_auxiliary_var(self, key: str, val: Any) -> None:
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
        muon = self._inner_opt
        self.reset_param_storage()
        with muon._holdings.working():
            muon._holdings.plan(muon._trainable())
            self._placement.collect(muon._by_entry((p, internals.gradient(p)) for p in muon._parameter_list))

    @property
    def _local_parameter_list(self) -> list[Any]:
        return [SimpleNamespace(main_grad=p.owned_gradient(), grad=None) for p in self._placement.parcels if p.pieces]

    def __getattr__(self, name: str) -> Any:
        if name == "_inner_opt":
            raise AttributeError(name)
        return getattr(self._inner_opt, name)


def _read_settings(strategy: Any, topology: Topology) -> ExchangeSettings:
    if strategy is None:
        return ExchangeSettings()
    configs = strategy.hybrid_configs
    sharding, pipeline, tensor = configs["sharding_configs"], configs["pp_configs"], configs["mp_configs"]
    piped, overlap = topology.stages > 1, sharding.comm_overlap
    refused = {
        "pp_configs.sharding_comm_overlap (use sharding_configs.comm_overlap)": piped
        and pipeline.sharding_comm_overlap,
        "pp_configs.dp_comm_overlap": piped and pipeline.dp_comm_overlap,
        "pp_configs.sync_moment": piped and getattr(pipeline, "sync_moment", False),
        "pp_configs.delay_scale_loss with comm_overlap": piped and overlap and pipeline.delay_scale_loss,
        "mp_configs.sync_grad with comm_overlap": topology.tensor.size > 1 and overlap and tensor.sync_grad,
        "mp_configs.sync_moment": topology.tensor.size > 1 and tensor.sync_moment,
    }
    for setting, is_set in refused.items():
        if is_set:
            raise NotImplementedError(f"MuonShardingOptimizer does not support {setting}. Turn it off.")
    require_number("sharding_configs.comm_buffer_size_MB", sharding.comm_buffer_size_MB, positive=True)
    steps = require_count("sharding_configs.accumulate_steps", sharding.accumulate_steps) if overlap else 1
    return ExchangeSettings(overlap, steps, sharding.comm_buffer_size_MB)
