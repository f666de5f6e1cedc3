"""The sharded optimizer, as fleet and the scaler see it."""

from __future__ import annotations

import dataclasses
import functools
import weakref
from collections.abc import Hashable, Mapping
from typing import Any, Literal

import paddle
from paddle import Tensor

from ._paddle import memory, optimizers, parallel
from ._paddle.adapters import patches
from ._paddle.adapters.sharder import SharderProtocol, without_mix_precision
from .core.validation import as_choice, require_choice, require_count, require_number
from .distributed.agreement import require_agreement
from .distributed.colors import by_color, color_key
from .distributed.gradients import ExchangeSettings
from .distributed.mesh_distributor import BUILD_IT_LAST
from .distributed.ownership import FlatGroup
from .distributed.sharded_distributor import ShardedDistributor
from .distributed.state_layout import is_even_faster, laid_out
from .distributed.topology import Topology
from .optimizer import Muon
from .params.hyperparameters import Hyperparameters
from .params.specs import ParamSpec
from .state import limits
from .state.encodings import MASTER
from .state.manager import StateManager
from .state.slices import slices_of


class MuonShardingOptimizer(SharderProtocol):
    """Shards a `Muon`'s state and work over fleet's sharding group.

    Every rank must build it, after `fleet.init`, and call its methods, which are those of `Muon`.
    It reads `comm_overlap`, `accumulate_steps` and `comm_buffer_size_MB` from the strategy's `sharding_configs`.

    Args:
        optimizer: A `Muon` that has not stepped or loaded state yet, bare or in a `MixPrecisionOptimizer`.
        hcg: Fleet's hybrid communicate group. By default the one that `fleet.init` made.
        shard_gradients: Each rank keeps only the gradients that it owns, as in ZeRO-2. Every backward pass sends the
            others away and frees them, so `param.grad` and `param.main_grad` are None.
        state_layout: "whole" gives each matrix to one rank, and splits AdamW's parameters by element so that the ranks
            hold equally many bytes. "even" splits everything by element, and sends blocks to the ranks that
            orthogonalise them. "auto" is "even" on several machines, with `comm_overlap`, if there are few matrices
            for each rank. A state dict that is loaded keeps the layout that it was saved in.

    Examples:
        >>> import paddle
        >>> from paddle.distributed import fleet
        >>> from paddle_muon import Muon, MuonShardingOptimizer
        >>> model = paddle.nn.TransformerEncoderLayer(64, 4, 256)
        >>> optimizer = MuonShardingOptimizer(Muon(3e-4, model=model))
        >>> if paddle.distributed.get_world_size() > 1:
        ...     optimizer = fleet.distributed_optimizer(optimizer)
    """

    def __init__(
        self,
        optimizer: Any,
        hcg: Any = None,
        *,
        shard_gradients: bool = False,
        state_layout: Literal["auto", "whole", "even"] = "auto",
    ) -> None:
        muon = without_mix_precision(optimizer)
        if not isinstance(muon, Muon):
            raise TypeError(
                f"MuonShardingOptimizer wraps a Muon, not a {type(muon).__name__}. "
                "The order is fleet.distributed_optimizer(MuonShardingOptimizer(Muon(...)))."
            )
        state = muon.muon_state
        if any(spec.param.is_dist() for spec in state.specs):
            raise ValueError(f"MuonShardingOptimizer is for fleet. {BUILD_IT_LAST}")
        if state.has_values() or state.distributor.shards:
            raise ValueError(
                "This Muon has state or a sharder already. Wrap a new one, and load state after wrapping it."
            )
        hcg = hcg or parallel.hybrid_group()
        if hcg is None and paddle.distributed.get_world_size() > 1:
            raise RuntimeError("Call fleet.init(is_collective=True, strategy=...) before MuonShardingOptimizer.")
        topology, clip = Topology.of(hcg), optimizers.clip_of(muon)
        with topology.world.together(), state.working():
            limits.require_reachable(state.device, topology)
            require_choice("shard_gradients", shard_gradients, (True, False))
            layout = as_choice(state_layout)
            require_choice("state_layout", layout, ("auto", "whole", "even"))
            strategy = parallel.strategy()
            # A rank that is alone in its group owns every gradient anyway.
            settings = _read_settings(strategy, topology, shard_gradients and topology.sharding.size > 1)
            patches.require(patches.FLEET)
            if settings.during_backward:
                patches.require(patches.EARLY_GRADIENTS)
            trainable = state.parameters.trainable()
            colors = by_color(trainable, topology)
            limits.require_clip_fits(clip, topology, topology.world.size > 1)
            limits.require_ties_known(None, trainable, topology, settings.during_backward)
        facts = _describe_settings(
            state, clip, learning_rate=muon.get_lr(), state_layout=layout, **dataclasses.asdict(settings)
        )
        require_agreement(topology, facts, colors, functools.partial(_describe_parameter, state))
        distributor = ShardedDistributor(topology, settings, weakref.ref(muon))
        self._released: dict[Hashable, list[FlatGroup]] = {}
        super().__init__(muon, hcg, distributor)
        with state.working():
            state.join(distributor)
            if layout == "even" or (layout == "auto" and is_even_faster(trainable, topology, settings.comm_overlap)):
                state.replace_specs([laid_out(spec, topology, True) for spec in state.specs])
            state.assign(state.parameters.trainable())
            distributor.gradients.prepare()

    def step(self) -> None:
        self.reset_param_storage()
        self._muon.step()

    def minimize(
        self, loss: Tensor, startup_program: Any = None, parameters: Any = None, no_grad_set: Any = None
    ) -> Any:
        listed = {getattr(param, "name", param) for param in parameters or ()}
        trained = {spec.param.name for spec in self.muon_state.parameters.trainable()}
        if self._distributor.settings.during_backward and (no_grad_set or (listed and not trained <= listed)):
            raise NotImplementedError(
                "With comm_overlap or shard_gradients, minimize cannot leave parameters out: their gradients have "
                "been sent. Set stop_gradient before the backward pass."
            )
        self.reset_param_storage()
        return self._muon.minimize(loss, startup_program, parameters, no_grad_set)

    def apply_gradients(self, params_grads: Any) -> None:
        self.reset_param_storage()
        self._muon.apply_gradients(params_grads)

    def clear_grad(self, set_to_zero: bool = True) -> None:
        self._muon.clear_grad(set_to_zero)

    def state_dict(self) -> dict[str, Any]:
        return self._muon.state_dict()

    def set_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        self.reset_param_storage()
        self._muon.set_state_dict(state_dict)

    load_state_dict = set_state_dict

    def load_adamw_state(self, state: Mapping[str, Any]) -> None:
        self.reset_param_storage()
        self._muon.load_adamw_state(state)

    def sharded_state_dict(self, model_sharded_state_dict: Mapping[str, Any]) -> dict[str, Any]:
        return self._muon.sharded_state_dict(model_sharded_state_dict)

    def wait_for_weights(self) -> None:
        """Waits for the weights that travel during the next forward pass, if that overlap is on.

        Call it before you read a slice or a reshaped view of a weight that you have kept.
        It needs no other rank.
        """
        self._distributor.wait_for_weights()

    def clear_param_storage(self, color: Any) -> None:
        """Frees some half-precision weights until `reset_param_storage`, or the next step.

        Args:
            color: The key in those parameters' `param.color`, or None for the parameters that have none. If no
                parameter here has it, there is nothing to free.
        """
        if not memory.CAN_RELEASE:
            raise NotImplementedError(f"Paddle {paddle.__version__} cannot free weights safely. Upgrade to 3.3.")
        if self.muon_state.options.compact_master:
            raise NotImplementedError(
                "With compact_master a weight is half of its master, so clear_param_storage would lose it. Use one or "
                "the other."
            )
        key = color_key(color)
        if key in self._released or key not in map(_color_of, self.muon_state.specs):
            return
        with self.muon_state.saving() as state:
            groups = [group for group in self._distributor.groups if group.color == key]
            groups = [group for group in groups if MASTER in state.params[group.members[0]].slots]
            if not groups:
                raise ValueError(
                    f"No parameter of colour {key!r} has a master weight to come back from. "
                    "Only half-precision parameters under multi_precision=True can be freed."
                )
            state.take_in_edits()
            state.start()
        for group in groups:
            for spec in group.members:
                memory.release(spec.param)
        self._released[key] = groups

    def reset_param_storage(self) -> None:
        """Brings freed weights back from the master weights. Every rank must call it; `step` does so too."""
        if not self._released:
            return
        state, groups = self.muon_state, [group for released in self._released.values() for group in released]
        specs = {spec for group in groups for spec in group.members}
        self._released = {}
        with state.working():
            for spec in specs:
                memory.rehome(spec.param, paddle.empty([spec.size], spec.param.dtype))
            batches = [batch for batch in state.batches if any(owned.spec in specs for owned in batch.slices)]
            for batch, lent in state.lend(batches, write=False):
                for part in slices_of(batch, lent, state.params, encoded=False):
                    if part.spec in specs and part.slot.name == MASTER:
                        memory.write(part.spec.elements(part.start, part.stop), part.values)
            self._distributor.weights.send_now(groups)

    def on_fleet_wrap(self, hcg: Any, strategy: Any) -> MuonShardingOptimizer:
        """Not for users: `fleet.distributed_optimizer` calls it."""
        distributor = self._distributor
        if _read_settings(strategy, distributor.topology, distributor.settings.shard_gradients) != distributor.settings:
            raise ValueError(
                "sharding_configs changed after MuonShardingOptimizer read them. Give the strategy to fleet.init, "
                "and set it up before building the optimizer."
            )
        return self


def _color_of(spec: ParamSpec) -> Hashable:
    return color_key(getattr(spec.param, "color", None))


def _describe_settings(state: StateManager, clip: Any, **others: Any) -> dict[str, str]:
    bounds = {name: getattr(clip, name) for name in ("clip_norm", "min", "max") if hasattr(clip, name)}
    backend = state.ortho.backend.name
    if state.device.is_cuda:  # The ranks have yet to settle what "auto" means there.
        backend = state.device_options.backend
    values = {
        **{name: "a function" if callable(value) else value for name, value in vars(state.options).items()},
        "the Newton-Schulz schedule": state.ortho.schedule,
        "ns_method": state.ortho.method,
        "ns_matmul_dtype": state.ortho.dtype,
        "backend": backend,
        "multi_precision": state.multi_precision,
        "grad_clip": clip and (type(clip).__name__, bounds),
        **others,
    }
    return {name: repr(value) for name, value in values.items()}


def _describe_parameter(state: StateManager, spec: ParamSpec) -> str:
    # Generated names may differ between ranks that build different experts; structured ones may not.
    name = spec.name if spec.in_model else "a tensor"
    rate, decay, momentum, *adam = Hyperparameters([spec], state.options).read(1.0)[0].tolist()
    return (
        f"{name} {spec.shape} {memory.dtype_name(spec.param.dtype)} ({spec.choice.record()}, rate ratio {rate}, "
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
