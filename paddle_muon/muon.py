"""The optimizer: the order of a step."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal

import paddle
from paddle import Tensor, nn
from paddle.distributed import fleet
from paddle.optimizer.lr import LRScheduler

from . import internals
from .backends.select import make_backend
from .checks import require_choice, require_number, warn
from .device import Device
from .options import Options
from .ortho import Orthogonalizer
from .ortho.schedules import make_schedule
from .parallel import fleet_hook
from .parallel.fleet_hook import USE_OUR_SHARDER
from .parallel.transport import Topology
from .params.entries import Entry, make_entries
from .params.groups import read_groups
from .params.summary import summarize
from .saving import state_dict as state_dicts
from .saving.flex import sharded_state_dict
from .state.offload import default_group_bytes, make_store
from .state.store import Store
from .step import limits
from .step.gate import Gate
from .step.holdings import Holdings
from .step.placement import Gradients, Placement
from .step.update import Update, settings_for


class Muon(paddle.optimizer.Optimizer):
    """Muon for weight matrices and AdamW for the rest, in one optimizer.

    For each matrix W with gradient G::

        M = momentum * M + (1 - momentum) * G
        U = momentum * M + (1 - momentum) * G      # or M, without Nesterov
        W = (1 - lr * weight_decay) * W - lr * scale * orthogonalize(U)

    A fused weight is cut into its blocks first, and each is orthogonalised and scaled alone. The default scale
    gives updates of AdamW's size, so AdamW's learning rate, schedule and decay carry over::

        optimizer = Muon(3e-4, model=model, weight_decay=0.1)
        print(optimizer.summary())

    docs/api.md describes every argument.
    """

    def __init__(
        self,
        learning_rate: float | LRScheduler = 1e-3,
        parameters: Iterable[Any] | None = None,
        *,
        model: nn.Layer | None = None,
        momentum: float = 0.95,
        nesterov: bool = True,
        weight_decay: float = 0.01,
        apply_decay_param_fun: Callable[[str], bool] | None = None,
        lr_ratio: Callable[[Tensor], float] | None = None,
        grad_clip: Any = None,
        name: str | None = None,
        adam_beta1: float = 0.9,
        adam_beta2: float = 0.95,
        adam_epsilon: float = 1e-8,
        adam_lr_ratio: float = 1.0,
        adam_weight_decay: float | None = None,
        multi_precision: bool = True,
        ns_coeff_type: str = "quintic",
        ns_coeffs: Sequence[Sequence[float]] | None = None,
        ns_steps: int | None = None,
        ns_method: Literal["auto", "standard", "gram", "spectral", "mud"] = "auto",
        ns_matmul_dtype: Any = None,
        backend: Literal["auto", "paddle", "blas", "triton"] = "auto",
        muon_version: Literal[1, 2, 3] = 3,
        muon_extra_scale_factor: float = 0.2,
        muon_exclude_patterns: Iterable[str] | None = None,
        muon_param_info_map: Mapping[str, Any] | None = None,
        muon_qkv_update_mode: str = "qkv_sep",
        muon_ffn_split: bool = True,
        muon_max_group_bytes: int | None = None,
        weight_decay_mode: Literal["decoupled", "cautious"] = "decoupled",
        normuon_beta: float | None = None,
        on_nonfinite: Literal["skip", "raise", "ignore"] = "skip",
        offload: Literal["host", "disk"] | None = None,
        offload_dir: Any = None,
    ) -> None:
        if not paddle.in_dynamic_mode():
            raise RuntimeError("Muon runs in dynamic mode only. Call paddle.disable_static() first.")
        if isinstance(learning_rate, (Iterable, nn.Layer)):
            raise TypeError("Muon's first argument is learning_rate, as in Paddle. Write Muon(3e-4, model=model).")
        if not isinstance(learning_rate, LRScheduler):
            learning_rate = require_number("learning_rate", learning_rate)
        require_choice("multi_precision", multi_precision, (True, False))
        groups, grouped = read_groups(parameters, model)
        params = [param for group in groups for param in group["params"]]
        options = Options(
            momentum=momentum,
            nesterov=nesterov,
            weight_decay=weight_decay,
            apply_decay_param_fun=apply_decay_param_fun,
            lr_ratio=lr_ratio,
            adam_beta1=adam_beta1,
            adam_beta2=adam_beta2,
            adam_epsilon=adam_epsilon,
            adam_lr_ratio=adam_lr_ratio,
            adam_weight_decay=adam_weight_decay,
            version=muon_version,
            extra_scale=muon_extra_scale_factor,
            qkv_mode=muon_qkv_update_mode,
            ffn_split=muon_ffn_split,
            max_group_bytes=1 if muon_max_group_bytes is None else muon_max_group_bytes,  # `equip` sets the default.
            weight_decay_mode=weight_decay_mode,
            normuon_beta=normuon_beta,
            on_nonfinite=on_nonfinite,
        )
        schedule = make_schedule(ns_coeff_type, ns_coeffs, ns_steps)
        dtype = None if ns_matmul_dtype is None else internals.dtype_name(ns_matmul_dtype)

        def equip(device: Device) -> tuple[Orthogonalizer, Store]:
            """All that depends on the parameters' device."""
            ortho = Orthogonalizer(make_backend(backend, device), schedule, ns_method, dtype)
            store = make_store(offload, offload_dir, device)
            device.adamw_rate_dtype  # noqa: B018 Asked now, so that no step waits for the answer.
            if muon_max_group_bytes is None:
                options.max_group_bytes = default_group_bytes(offload, device)
            return ortho, store

        entries = make_entries(groups, model, muon_exclude_patterns, muon_param_info_map, options)
        tensor_parallel = any(entry.split for entry in entries)
        topology = Topology.of(fleet.get_hybrid_communicate_group()) if tensor_parallel else Topology.alone()
        holdings = Holdings(entries, options, equip, Placement(topology), lambda e: settings_for(e, options, 1.0))
        limits.require_workable(entries, options, holdings.ortho)
        if topology.world.carries(holdings.device):  # Otherwise the model has yet to move, and the first step checks.
            with holdings.working():
                limits.require_nonzero_for_hyperball(entries, topology)

        # The base class gets no decay and no groups: it would attach regularizers, which decay a second time.
        super().__init__(learning_rate, params, None, grad_clip, name)
        self._own_parameter_list = self._parameter_list
        if grouped:
            self._param_groups = groups
        self._holdings = holdings
        self._multi_precision = multi_precision
        self._scaler_overflow: Any = None
        self._column_scaler: Callable[[], dict[Entry, Tensor]] | None = None
        self._entries_by_id = {id(entry.param): entry for entry in entries}
        self._has_stepped = False
        self._skipped = 0
        self._last_norm: Tensor | None = None  # The global norm before clipping, where the clip needs one.
        if paddle.distributed.get_world_size() > 1:
            fleet_hook.install()

        told = model is not None or muon_exclude_patterns is not None or muon_param_info_map is not None
        if not any(entry.is_muon for entry in entries):
            warn("No parameter takes Muon, so this optimizer is plain AdamW. See optimizer.summary() for why.")
        elif not told and not any("use_muon" in group for group in groups):
            warn(
                "Muon cannot find the output head without model=, and will treat it as a hidden layer. "
                "Pass model=, or say which parameters take AdamW with muon_exclude_patterns ([] for none)."
            )

    def summary(self) -> str:
        """A table of each parameter's rule, blocks and scale, and the reason for them."""
        holdings = self._holdings
        return summarize(holdings.entries, holdings.options, holdings.placement.loads())

    def step(self) -> None:
        """Reduces the gradients, checks and clips them, and updates every parameter that has one."""
        if self._parameter_list is not self._own_parameter_list:
            raise NotImplementedError(
                "Another wrapper, such as group_sharded_parallel, has replaced Muon's parameters. It slices "
                f"matrices, which Muon must see whole. {USE_OUR_SHARDER}"
            )
        self._step((param, internals.gradient(param)) for param in self._parameter_list)

    def minimize(
        self, loss: Tensor, startup_program: Any = None, parameters: Any = None, no_grad_set: Any = None
    ) -> tuple[list[Any], list[tuple[Tensor, Tensor]]]:
        """As in Paddle's dynamic mode, this steps with the gradients of an earlier `loss.backward()`."""
        pairs = [(param, internals.gradient(param)) for param in parameters or self._parameter_list]
        self._step(pairs)
        return [], [(param, grad) for param, grad in pairs if grad is not None]

    def apply_gradients(self, params_grads: Iterable[tuple[Tensor, Tensor]]) -> None:
        """Steps with these (parameter, gradient) pairs."""
        self._step(params_grads)

    def clear_grad(self, set_to_zero: bool = True) -> None:
        """Zeroes every `grad` and `main_grad`, or with `set_to_zero=False` drops them."""
        with self._holdings.device.plain_arithmetic():
            self._holdings.placement.clear_grad(self._own_parameter_list, set_to_zero)

    def state_dict(self) -> dict[str, Any]:
        """This rank's state, and the scheduler's. As in Paddle, the tensors may be views of the live state."""
        with self._ready() as holdings:
            state = state_dicts.export(holdings)
        if isinstance(self._learning_rate, LRScheduler):
            state["LR_Scheduler"] = self._learning_rate.state_dict()
        return state

    def set_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Loads what `state_dict` gave on this rank, or whole tensors under upstream's keys."""
        scheduled = isinstance(self._learning_rate, LRScheduler)
        if scheduled and "LR_Scheduler" not in state_dict:
            raise ValueError(
                'The state dict has no "LR_Scheduler", so the schedule would start over. '
                "Add your scheduler's state_dict() under that key."
            )
        load = state_dicts.load if state_dicts.HEADER in state_dict else state_dicts.load_plain
        with self._holdings.working():
            load(self._holdings, state_dict, self._trainable())
        if scheduled:
            self._learning_rate.set_state_dict(dict(state_dict["LR_Scheduler"]))

    load_state_dict = set_state_dict

    def sharded_state_dict(self, model_sharded_state_dict: Mapping[str, Any]) -> dict[str, Any]:
        """Live views of the state, for `paddle.distributed.save_state_dict` and `load_state_dict`."""
        with self._ready() as holdings:
            return sharded_state_dict(holdings, model_sharded_state_dict)

    def _step(self, pairs: Iterable[tuple[Tensor, Tensor | None]]) -> None:
        overflow, self._scaler_overflow = self._scaler_overflow, None
        holdings = self._holdings
        with holdings.working(), holdings.ortho.backend.session():
            given = self._by_entry(pairs)
            self._prepare_step()
            placement, policy = holdings.placement, holdings.options.on_nonfinite
            grads = placement.collect(given)
            column_scales = self._column_scaler() if self._column_scaler else {}
            gate = Gate(holdings.ortho.backend, placement, holdings.pieces, grads, self._grad_clip)
            verdict = gate.verdict(policy != "ignore", overflow)
            self._last_norm = gate.norm
            names = gate.nonfinite_names() if verdict == "nonfinite" else []
            if verdict == "step":
                clipping = gate.clipping()
                Update(holdings, gate.grads, clipping, float(self.get_lr())).run(column_scales)
            placement.finish(stepped=verdict == "step")
        if overflow is not None:  # The scaler reads this back, so that every rank lowers its scale together.
            self._auxiliary_vars["found_inf"] = verdict != "step"
        if verdict == "nonfinite":
            where = f"The gradient of {', '.join(names[:3])}" if names else "A gradient on another rank"
            if policy == "raise":
                raise FloatingPointError(f'{where} is not finite. Nothing was updated; on_nonfinite="skip" goes on.')
            self._skipped += 1
            warn(f"{where} is not finite, so every rank skipped this step ({self._skipped} skipped so far).")

    def _prepare_step(self) -> None:
        holdings = self._holdings
        trainable = self._trainable()
        holdings.plan(trainable)
        holdings.require_in_place(trainable)
        topology = holdings.placement.topology
        if self._has_stepped:
            holdings.allocate()
        else:
            with topology.world.together():
                limits.require_reachable(holdings.device, topology)
                limits.require_clip_fits(self._grad_clip, topology, topology.sharding.size > 1)
                limits.require_ties_known(self._grad_clip, trainable, topology, overlap=False)
                limits.require_nonzero_for_hyperball(trainable, topology)
                holdings.allocate()
            self._has_stepped = True
        holdings.start()

    @contextlib.contextmanager
    def _ready(self) -> Iterator[Holdings]:
        with self._holdings.working():
            self._holdings.plan(self._trainable())
            self._holdings.allocate()
            yield self._holdings

    def _trainable(self) -> list[Entry]:
        return self._among_own([e for e in self._holdings.entries if not e.param.stop_gradient and e.size])

    def _among_own(self, entries: list[Entry]) -> list[Entry]:
        """Those that this object steps. Paddle's sharding V1 narrows `_parameter_list` to one rank's."""
        if self._parameter_list is self._own_parameter_list:
            return entries
        own, placement = {self._entry(param) for param in self._parameter_list}, self._holdings.placement
        if placement.topology.world.size == 1:
            placement.topology = Topology.of(getattr(fleet.fleet, "_hcg", None))
        return [entry for entry in entries if entry in own]

    def _entry(self, param: Tensor) -> Entry:
        if id(param) not in self._entries_by_id:
            raise ValueError(
                f"{getattr(param, 'name', param)} is not one of this optimizer's parameters. If a sharder fused or "
                f"sliced them, Muon cannot see its matrices. {USE_OUR_SHARDER}"
            )
        return self._entries_by_id[id(param)]

    def _by_entry(self, pairs: Iterable[tuple[Tensor, Tensor | None]]) -> Gradients:
        grads = {self._entry(param): grad for param, grad in pairs}
        return {e: g for e, g in grads.items() if g is not None and e.size and not e.param.stop_gradient}

    # What Paddle's wrappers call.

    @property
    def _multi_precision(self) -> bool:
        return self._holdings.multi_precision

    @_multi_precision.setter
    def _multi_precision(self, value: bool) -> None:
        self._holdings.multi_precision = bool(value)

    def _apply_optimize(self, loss: Any, startup_program: Any, params_grads: Any, param_group_idx: int = 0) -> None:
        """`MixPrecisionOptimizer` and Paddle's sharders call this in place of `step`."""
        if isinstance(params_grads, dict):
            raise NotImplementedError("Muon checks and clips all its groups at once. Call step() on it directly.")
        self._step(params_grads)

    def _set_auxiliary_var(self, key: str, val: Any) -> None:
        if key == "found_inf":
            uses_main_grad = any(getattr(p, "main_grad", None) is not None for p in self._own_parameter_list)
            if uses_main_grad and internals.calling_scaler_skips_main_grad():
                raise ValueError(
                    "A plain GradScaler does not unscale main_grad, so the clip and the moments would see scaled "
                    "gradients. Use fleet.distributed_scaler(scaler) under hybrid parallelism, "
                    "or bfloat16 with no scaler."
                )
            self._scaler_overflow = val
        super()._set_auxiliary_var(key, val)

    def _add_param_group(self, param_group: Any) -> None:
        raise NotImplementedError("Muon takes its groups when it is built. Frozen parameters may be listed too.")

    def _join_fleet(self, hcg: Any, strategy: Any) -> Any:
        """`fleet.distributed_optimizer` got this optimizer without our sharder."""
        configs = strategy.hybrid_configs["sharding_configs"]
        for option in ("split_param", "tensor_fusion", "comm_overlap"):
            if hcg.get_sharding_parallel_world_size() > 1 and getattr(configs, option):
                raise NotImplementedError(
                    f"With sharding_configs.{option}, Paddle's sharder slices or fuses matrices, which Muon must "
                    f"see whole. {USE_OUR_SHARDER}"
                )
        if hcg.get_sharding_parallel_world_size() > 1 and self._holdings.has_values():
            raise ValueError("This Muon has state already. Load state after fleet.distributed_optimizer, not before.")
        self._holdings.placement.topology = Topology.of(hcg)
        return None


def find_muon(optimizer: Any) -> Muon:
    """The `Muon` inside any of fleet's wrappers."""
    for link in fleet_hook.chain(optimizer):
        if isinstance(link, Muon):
            return link
    raise TypeError(f"optimizer must be a Muon, wrapped or not, but this {type(optimizer).__name__} holds none.")
