"""The private half of the protocol of Paddle's sharders, which fleet and its scaler use on `MuonShardingOptimizer`."""

from __future__ import annotations

from types import SimpleNamespace
from typing import Any

from paddle import Tensor, nn

from ...distributed.sharded_distributor import ShardedDistributor
from ..names import find
from ..sublayers import unwrap
from . import patches
from .scaler import reduced_gradients

# Fleet and amp.decorate look for this class. Its __init__ would shard anew.
_Base: Any = find("DygraphShardingOptimizer")


def without_mix_precision(optimizer: Any) -> Any:
    return optimizer._inner_opt if isinstance(optimizer, find("MixPrecisionOptimizer")) else optimizer


class SharderProtocol(_Base):
    def __init__(self, muon: Any, hcg: Any, distributor: ShardedDistributor) -> None:
        self._hcg = hcg
        self._distributor = distributor
        self._muon = muon
        self._inner_opt = muon
        if muon._param_groups is muon._stepped_params:
            muon._param_groups = list(muon._param_groups)
        muon._stepped_params = list(muon._stepped_params)  # A script may hold the old list.

    def _apply_optimize(self, loss: Any, startup_program: Any, params_grads: Any, param_group_idx: int = 0) -> None:
        self.reset_param_storage()
        self._muon._apply_optimize(loss, startup_program, params_grads)

    def reduce_gradients(self, parameter_list: Any, hcg: Any) -> None:
        """Not for users: fleet calls it. The step reduces the gradients itself."""

    def filter_parameters(self, parameter_list: Any, hcg: Any) -> list[Tensor]:
        """Not for users: fleet calls it. The step also averages over data ranks, so nothing is left to reduce."""
        return []

    def _set_broadcast_overlap(self, broadcast_overlap: bool, layers: nn.Layer | None = None) -> None:
        """Lets the new weights travel during the next forward pass of `layers`. Every rank must call it."""
        world = self._distributor.topology.world
        with world.together():
            if broadcast_overlap and not isinstance(layers, nn.Layer):
                raise TypeError(f"layers must be the model whose forward pass is to overlap, not {layers!r}.")
        if len(set(world.share(bool(broadcast_overlap)))) > 1:
            raise ValueError("Some ranks turn the overlap with the forward pass on, and others off. Make them agree.")
        if broadcast_overlap:
            patches.require(patches.FORWARD_OVERLAP)
        self._distributor.weights.overlap_with_forward(unwrap(layers) if broadcast_overlap else None)

    def _set_all_gather_overlap_forward(self, all_gather_overlap_forward: bool, layers: nn.Layer | None = None) -> None:
        self._set_broadcast_overlap(all_gather_overlap_forward, layers)

    def _set_auxiliary_var(self, key: str, val: Any) -> None:
        if key == "found_inf" and self._distributor.gradients.have_left:
            raise NotImplementedError(
                "This scaler has not unscaled the gradients that comm_overlap or shard_gradients has sent. Use the "
                "step or minimize of a paddle.amp.GradScaler, plain or from fleet.distributed_scaler."
            )
        self._muon._set_auxiliary_var(key, val)

    # Under comm_overlap, fleet's scaler calls scale_grads on each of `_comm_buffers`, and then unscales the gradients
    # of `_local_parameter_list`. Reading that list reduces them.

    @property
    def _comm_buffers(self) -> list[Any]:
        return []

    @property
    def _local_parameter_list(self) -> list[Any]:
        return [SimpleNamespace(main_grad=grad, grad=None) for _, grad in reduced_gradients(self._muon)]

    def __getattr__(self, name: str) -> Any:
        if name == "_muon":
            raise AttributeError(name)
        return getattr(self._muon, name)

    def __setattr__(self, name: str, value: Any) -> None:
        """What is read from the inner optimizer is set on it too, where it takes effect."""
        inner = vars(self).get("_inner_opt")
        is_own = inner is None or name in vars(self) or hasattr(type(self), name)
        if is_own or not hasattr(inner, name):
            super().__setattr__(name, value)
        else:
            setattr(inner, name, value)
