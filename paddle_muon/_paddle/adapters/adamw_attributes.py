"""The attributes of `paddle.optimizer.AdamW` that scripts read and set. Each works on `Muon`, or raises."""

from __future__ import annotations

from collections.abc import Callable, Iterator, MutableMapping
from typing import Any, NoReturn

from ...state.encodings import MASTER
from ...state.manager import StateManager


def _option(name: str) -> Any:
    return property(
        lambda self: getattr(self.muon_state.options, name),
        lambda self, value: self.muon_state.set_option(name, value),
    )


def _always(name: str, fixed: Any, way_out: str) -> Any:
    def refuse_others(self: Any, value: Any) -> None:
        if value not in (fixed, None):
            raise NotImplementedError(f"Muon does not support {name}={value!r}. {way_out}")

    return property(lambda self: fixed, refuse_others)


class _StateElsewhere(MutableMapping[str, Any]):
    """In place of a dict of state by parameter name. An empty one would let loops over it silently do nothing."""

    def __init__(self, name: str) -> None:
        self._name = name

    def _refuse(self, *_: Any) -> NoReturn:
        raise NotImplementedError(
            f"Muon keeps its state in batches, not in {self._name}. Read it with state_dict(), change it with "
            "set_state_dict(), and move it off the device with offload=."
        )

    __getitem__ = __setitem__ = __delitem__ = __len__ = clear = _refuse

    def __iter__(self) -> Iterator[str]:
        self._refuse()

    def __contains__(self, key: object) -> bool:
        return False  # Fleet asks, to copy a master weight that every tensor-parallel rank computes for itself anyway.


def _state_elsewhere(name: str, exists: Callable[[StateManager], bool]) -> Any:
    stand_in = _StateElsewhere(name)

    def refuse_after_first(self: Any, value: Any) -> None:  # Paddle's constructor sets it once.
        if vars(self).get(f"{name}_was_set"):
            stand_in.clear()
        vars(self)[f"{name}_was_set"] = True

    return property(lambda self: stand_in if exists(self.muon_state) else {}, refuse_after_first)


class AdamWAttributes:
    muon_state: StateManager

    _weight_decay = _option("weight_decay")
    _momentum = _option("momentum")
    _beta1 = _option("adam_beta1")
    _beta2 = _option("adam_beta2")
    _epsilon = _option("adam_epsilon")
    _lr_ratio = _option("lr_ratio")
    _apply_decay_param_fun = _option("apply_decay_param_fun")

    regularization = _always("regularization", None, "Set _weight_decay.")
    _lazy_mode = _always("_lazy_mode", False, "Use paddle.optimizer.AdamW for sparse embeddings.")
    _use_lowprecision_moment = _always("_use_lowprecision_moment", False, 'Pass momentum_dtype="bfloat16".')
    _use_fusion_storage = _always("_use_fusion_storage", False, "Its state is in flat buffers already.")

    _accumulators = _state_elsewhere("_accumulators", lambda state: bool(state.batches))
    _master_weights = _state_elsewhere("_master_weights", lambda state: any(MASTER in b.slots for b in state.batches))

    @property
    def _amsgrad(self) -> bool:
        return self.muon_state.options.amsgrad

    @_amsgrad.setter
    def _amsgrad(self, value: bool) -> None:
        if value not in (self._amsgrad, None):
            raise NotImplementedError(f"_amsgrad decides the state, so it cannot change. Pass amsgrad={value} to Muon.")

    @property
    def _multi_precision(self) -> bool:
        return self.muon_state.multi_precision

    @_multi_precision.setter
    def _multi_precision(self, value: bool) -> None:
        self.muon_state.multi_precision = bool(value)
