"""What the two ways of taking gradients to their owners share: `WholeGradients` and `ShardedGradients`."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Container, Hashable, Sequence
from dataclasses import dataclass

import numpy as np
import paddle
from paddle import Tensor

from ..params.specs import ParamSpec
from .buffers import FlatBuffer
from .placement import Gradients
from .topology import Topology
from .transport import Pending


@dataclass(frozen=True)
class ExchangeSettings:
    comm_overlap: bool = False
    accumulate_steps: int = 1
    comm_buffer_size_MB: int = 256
    shard_gradients: bool = False

    @property
    def bucket_elements(self) -> int:
        return max(1, int(self.comm_buffer_size_MB * 2**18))

    @property
    def during_backward(self) -> bool:
        """Whether gradients leave during the backward pass."""
        return self.comm_overlap or self.shard_gradients


class GradientExchange(ABC):
    def __init__(self, topology: Topology, settings: ExchangeSettings) -> None:
        self.topology, self.settings = topology, settings
        self.buffers: dict[ParamSpec, FlatBuffer] = {}

    @abstractmethod
    def add(self, buffers: Sequence[FlatBuffer]) -> None:
        """Takes on these buffers' parameters. It needs no other rank."""

    def prepare(self) -> None:  # noqa: B027
        """Gets ready to send what was added during a backward pass. Every rank must call it."""

    @abstractmethod
    def after_backward(self, spec: ParamSpec) -> None: ...

    @property
    @abstractmethod
    def has_begun(self) -> bool:
        """Whether a backward pass may have sent gradients since the last step."""

    def wait(self) -> None:  # noqa: B027
        """As `Placement.wait_for_gradients`."""

    def scale_hidden(self, factor: Callable[[Tensor], float]) -> None:  # noqa: B027
        """As `Placement.scale_hidden_gradients`."""

    @abstractmethod
    def send_rest(self, given: Gradients) -> None:
        """Makes the collectives that other ranks may have made already. It takes what it sends out of `given`."""

    @abstractmethod
    def reduce(self, given: Gradients) -> Gradients:
        """The sums over each parameter's group, of the parameters for which any rank has a gradient."""

    @abstractmethod
    def owned_vectors(self) -> list[Tensor]:
        """This rank's parts of those sums."""

    @abstractmethod
    def end_step(self) -> None: ...

    @abstractmethod
    def abandon(self) -> None:
        """Ends what is in flight, with no step."""

    @abstractmethod
    def clear(self, params: Sequence[Tensor], set_to_zero: bool) -> None: ...

    def _average_over_data_ranks(self) -> None:
        data, pending = self.topology.data, Pending()
        owned = self.owned_vectors() if data.size > 1 else []
        for vector in owned:
            pending.add(data.all_reduce(vector))
        pending.wait()
        for vector in owned:
            vector.scale_(self.topology.sep / data.size)

    def _agree_on_presence(self, present_here: Container[ParamSpec]) -> list[ParamSpec]:
        """The parameters for which any rank has a gradient."""
        groups: dict[Hashable, list[ParamSpec]] = {}
        for spec, buffer in self.buffers.items():
            groups.setdefault(buffer.transport.ranks, []).append(spec)
        present = []
        for specs in groups.values():
            here = [spec in present_here for spec in specs]
            # A rank that has them all knows the answer, and need not wait for the device.
            flags = paddle.ones([len(here)], "int32") if all(here) else paddle.assign(np.array(here, np.int32))
            for transport in (self.buffers[specs[0]].transport, self.topology.data):
                transport.all_reduce(flags, maximum=True).wait()
            present += specs if all(here) else [spec for spec, flag in zip(specs, flags.tolist()) if flag]
        return sorted(present, key=lambda spec: spec.index)
