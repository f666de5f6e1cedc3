"""The private half of Paddle's optimizer protocol, which its wrappers and scalers use on `Muon`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import paddle
from paddle import Tensor

from ...distributed.distributor import Distributor
from ...distributed.topology import Topology
from ...params.groups import Group, GroupWatch, read_group, with_group
from .. import parallel
from . import patches
from .adamw_attributes import AdamWAttributes

_NEVER_CALLED = ("_append_optimize_op", "_create_param_lr")


class OptimizerProtocol(AdamWAttributes, paddle.optimizer.Optimizer):
    _stepped_params: list[Tensor]
    _group_watch: GroupWatch | None = None
    _overflow: Any = None

    def __init__(self, learning_rate: Any, groups: list[Group], grouped: bool, grad_clip: Any, name: Any) -> None:
        for method in _NEVER_CALLED:
            if getattr(type(self), method) is not getattr(paddle.optimizer.Optimizer, method):
                raise TypeError(
                    f"{type(self).__name__} overrides {method}, which Muon never calls, since it updates parameters "
                    "in batches. For a rate of each parameter's own, pass lr_ratio."
                )
        # The base class gets no decay and no groups: it would attach regularizers, which decay a second time.
        super().__init__(learning_rate, list(self.muon_state.parameters.params), None, grad_clip, name)
        self._muon_groups = groups
        if grouped:
            self._show_groups()
        patches.apply(patches.SCALER)
        if paddle.distributed.get_world_size() > 1:
            patches.apply(patches.FLEET, patches.AUTO_PARALLEL, patches.GROUP_SHARDED)

    def _step_with(self, pairs: Any) -> None:
        raise NotImplementedError

    def _add_parameters(self, groups: Sequence[Group]) -> None:
        """Takes on those of the last of `groups`."""
        raise NotImplementedError

    def _note_settings(self) -> None:
        raise NotImplementedError

    @property
    def _under_paddles_sharder(self) -> bool:
        return self.muon_state.topology.sharding.size > 1 and not self.muon_state.distributor.shards

    def _show_groups(self) -> None:
        self._param_groups = list(self._muon_groups)
        self._group_watch = GroupWatch(self._muon_groups, self.muon_state.options)

    def _require_groups_honoured(self) -> None:
        if self._group_watch:
            # Paddle's sharding V1 puts its own list of parameters in _param_groups.
            self._group_watch.require_honoured(self._muon_groups if self._under_paddles_sharder else self._param_groups)

    def _tell_scaler(self, skipped: bool) -> None:
        """It reads this back, so that every rank lowers its scale together."""
        self._auxiliary_vars["found_inf"] = skipped

    @property
    def _parameter_list(self) -> list[Tensor]:
        """Under the sharder it is a copy, so that whoever keeps it counts as holding the weights."""
        distributor = self.muon_state.distributor
        if distributor.gradients is None:
            return self._stepped_params
        distributor.wait_for_weights()
        return list(self._stepped_params)

    @_parameter_list.setter
    def _parameter_list(self, params: list[Tensor]) -> None:
        """Paddle's sharding V1 narrows it to one rank's parameters, and may be used without fleet's wrapper."""
        state, hcg = self.muon_state, parallel.hybrid_group()
        built = hasattr(self, "_stepped_params")
        if params is None:
            raise RuntimeError("Muon runs in dynamic mode only, so not under dist.to_static. Call the model itself.")
        if built and (state.distributor.shards or state.distributor.wrapped):
            if list(map(id, params)) == list(map(id, self._stepped_params)):
                return
            raise NotImplementedError("A sharded Muon keeps its parameters. To leave one alone, set stop_gradient.")
        state.step_only(params)
        if built and hcg and hcg.get_sharding_parallel_world_size() > 1:
            state.join(Distributor(Topology.of(hcg)))
        self._stepped_params = params

    def _add_param_group(self, param_group: dict[str, Any]) -> None:
        """Takes on more parameters, with the keys of a group in `parameters`. Every rank must call it."""
        state, group = self.muon_state, read_group("The new group", param_group)
        if len(self._stepped_params) != len(state.specs) or state.distributor.wrapped:
            raise NotImplementedError(
                "_parameter_list has been changed, or belongs to Paddle's sharder. Build a new Muon."
            )
        first, *others = with_group(self._muon_groups, group)
        self._add_parameters([first, *others])
        self._muon_groups[0]["params"] = first["params"]  # The specs hold the group itself.
        vars(self._muon_groups[0]).update(vars(first))
        self._muon_groups = [self._muon_groups[0], *others]
        self._stepped_params = list(state.parameters.params)
        self._show_groups()
        self._note_settings()

    def _apply_optimize(self, loss: Any, startup_program: Any, params_grads: Any, param_group_idx: int = 0) -> None:
        """`MixPrecisionOptimizer` and Paddle's sharders call this in place of `step`."""
        if isinstance(params_grads, dict):
            raise NotImplementedError("Muon checks and clips all its groups at once. Call step() on it directly.")
        self._step_with(params_grads)

    def _set_auxiliary_var(self, key: str, val: Any) -> None:
        if key == "found_inf":
            patches.require(patches.SCALER)
            self._overflow = val
        super()._set_auxiliary_var(key, val)
