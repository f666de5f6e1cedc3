"""`Muon`: its arguments, and Paddle's optimizer protocol. The engine does the work."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal

import paddle
from paddle import Tensor, nn
from paddle.distributed import fleet
from paddle.optimizer.lr import LRScheduler
from paddle.regularizer import L2Decay

from . import group_sharded, internals, scaler_guard
from .adamw_attributes import AdamWAttributes
from .checkpoint import other_optimizers, schedulers
from .checkpoint import state_dict as state_dicts
from .checkpoint.flex import require_plain_arrays, sharded_state_dict
from .distributed import fleet_hook
from .distributed.placement import Placement
from .distributed.topology import Topology
from .engine import DeviceOptions, Engine
from .options import Options
from .ortho.schedules import make_schedule
from .params.groups import GroupWatch, read_group, read_groups
from .params.models import OneOrMoreModels, as_model, unwrap
from .params.specs import ParamSpec, make_specs
from .params.summary import summarize
from .step import limits
from .validation import require_choice, require_number, warn


class Muon(AdamWAttributes, paddle.optimizer.Optimizer):
    """Muon for weight matrices and AdamW for the rest, in one optimizer.

    For each matrix W with gradient G:

        M = momentum * M + (1 - momentum) * G
        U = momentum * M + (1 - momentum) * G      # or M, without Nesterov
        W = (1 - lr * weight_decay) * W - lr * scale * orthogonalize(U)

    A fused weight is first cut into its blocks, such as Q, K and V, and each is orthogonalised and scaled alone. The
    default scale gives updates of AdamW's size, so AdamW's learning rate, schedule and decay carry over. Embeddings,
    the output head, biases and norms take the update of `paddle.optimizer.AdamW`.

    Args:
        learning_rate: A number or an `LRScheduler`, for both Muon and AdamW.
        parameters: Parameters, or groups of them. A group is a dict with `params`, and optionally `learning_rate` (a
            multiplier), `weight_decay`, `momentum`, `use_muon`, `name`, and AdamW's `beta1`, `beta2` and `epsilon`.
            By default, the model's trainable parameters.
        model: The model, or a list or a dict of several. Its layer types, names and config tell which parameter takes
            Muon, and how fused ones are cut.
        momentum: The factor of Muon's moving average of gradients. It may be a function that takes the number of
            updates made so far, from 0. So may `weight_decay`, `adam_weight_decay`, and a group's settings of them.
        nesterov: Whether to orthogonalise Nesterov's look-ahead U, or the momentum M itself.
        weight_decay: Decoupled, as in AdamW. An `L2Decay` stands for its coefficient.
        apply_decay_param_fun: Takes a `param.name`, and says whether that parameter decays.
        lr_ratio: Takes a parameter, and returns a multiplier for its rate.
        grad_clip: `ClipGradByGlobalNorm`, `ClipGradByNorm` or `ClipGradByValue`. With no sharding and no model
            parallelism, it may be a subclass of your own.
        name: Not used. Paddle's optimizers all take it.
        adam_beta1: AdamW's first moment factor.
        adam_beta2: AdamW's second moment factor.
        adam_epsilon: AdamW's epsilon.
        adam_lr_ratio: AdamW's rate, as a multiple of `learning_rate`.
        adam_weight_decay: AdamW's decay. By default, `weight_decay`. A group's `weight_decay` overrides both.
        multi_precision: Whether bf16 and fp16 parameters get fp32 master weights.
        ns_coeff_type: The Newton-Schulz coefficients: "quintic", "simple", "polar_express", "aol", "deepseekv4", or
            "custom" for `ns_coeffs`.
        ns_coeffs: Your own coefficients, as an (a, b, c) for each iteration.
        ns_steps: The number of iterations. By default, the preset's own. Past the end of a table, its last row repeats.
        ns_method: How to compute them. "standard", "gram" and "spectral" give the same result, and "auto" takes the
            cheapest for each shape. "mud" is a different, cheaper orthogonalisation.
        ns_matmul_dtype: The dtype of the matrix products: "float32", "float16" or "bfloat16". By default, fp16 on a
            card that has it, and otherwise fp32.
        backend: What does the arithmetic: "paddle" (Paddle's operators), "blas" (NumPy, on CPU) or "triton" (fused
            kernels for NVIDIA cards). "auto" takes "blas" on CPU, "triton" on a card where the kernels pass their
            trial, and otherwise "paddle".
        muon_version: How a block's shape scales its update: 1 is `sqrt(max(1, out / in))`, 2 is `sqrt(out / in)`, and
            3 is `sqrt(max(in, out))`.
        muon_extra_scale_factor: A further multiplier. With version 3, 0.2 matches the size of AdamW's updates.
        muon_exclude_patterns: Regular expressions. A parameter whose name matches one takes AdamW.
        muon_param_info_map: From a `param.name` or a regular expression, to a `MuonParamInfo` or to a layout such as
            `QKVInfo`.
        muon_qkv_update_mode: How attention weights are cut: "qkv_sep" (Q, K and V), "per_head" or "full" (not at all).
        muon_ffn_split: Whether a fused gate and up projection is cut in two.
        muon_max_group_bytes: The most fp32 bytes that are updated at once, unless one block is larger. It bounds the
            temporary memory. By default 256 MiB; with offload, 32 MiB on a card and 4 MiB on CPU.
        weight_decay_mode: "decoupled", or "cautious" to decay only where the update and the weight have the same sign.
        normuon_beta: A number, such as 0.95, turns on NorMuon, which evens out the updates of the output neurons.
        on_nonfinite: What an infinite or NaN gradient does: "skip" the step on every rank and warn, "raise" a
            `FloatingPointError`, or "ignore" it. That saves the step's one wait for the device, but every step must
            then compare all half-precision weights with their masters, to find edits.
        offload: Keeps the state in "host" memory or on "disk", and brings it in a batch at a time.
        offload_dir: The directory for `offload="disk"`.
        max_skipped_steps: After so many non-finite steps in a row, every rank raises a `FloatingPointError`. A
            scaler's overflows do not count. By default there is no limit.
        metrics_every: After every so many updates, `metrics()` also describes each parameter. By default, never.
        momentum_dtype: How Muon's momentum rests between steps: "float32", "bfloat16", or "int8" with a scale for
            every 256 elements. The arithmetic stays fp32, and so do AdamW's moments.
        compact_master: Keeps a bf16 weight's master as the 16 bits that the weight lacks, which halves it.
        amsgrad: Whether AdamW's parameters take the AMSGrad variant.

    Examples:
        >>> import paddle
        >>> from paddle_muon import Muon
        >>> model = paddle.nn.TransformerEncoderLayer(64, 4, 256)
        >>> optimizer = Muon(3e-4, model=model, weight_decay=0.1)
        >>> table = optimizer.summary()  # Print it, to see which parameter takes what.
        >>> model(paddle.randn([8, 16, 64])).square().mean().backward()
        >>> optimizer.step()
        >>> optimizer.clear_grad()
    """

    _stepped_params: list[Tensor]

    def __init__(
        self,
        learning_rate: float | LRScheduler = 1e-3,
        parameters: Iterable[Any] | None = None,
        *,
        model: OneOrMoreModels | None = None,
        momentum: float | Callable[[int], float] = 0.95,
        nesterov: bool = True,
        weight_decay: float | L2Decay | Callable[[int], float] = 0.01,
        apply_decay_param_fun: Callable[[str], bool] | None = None,
        lr_ratio: Callable[[Tensor], float] | None = None,
        grad_clip: Any = None,
        name: str | None = None,
        adam_beta1: float = 0.9,
        adam_beta2: float = 0.95,
        adam_epsilon: float = 1e-8,
        adam_lr_ratio: float = 1.0,
        adam_weight_decay: float | Callable[[int], float] | None = None,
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
        max_skipped_steps: int | None = None,
        metrics_every: int | None = None,
        momentum_dtype: Literal["float32", "bfloat16", "int8"] = "float32",
        compact_master: bool = False,
        amsgrad: bool = False,
    ) -> None:
        if not paddle.in_dynamic_mode():
            raise RuntimeError("Muon runs in dynamic mode only. Call paddle.disable_static() first.")
        if isinstance(learning_rate, (Iterable, nn.Layer)):
            raise TypeError("Muon's first argument is learning_rate, as in Paddle. Write Muon(3e-4, model=model).")
        if not isinstance(learning_rate, LRScheduler):
            learning_rate = require_number("learning_rate", learning_rate)
        require_choice("multi_precision", multi_precision, (True, False))
        if compact_master and not multi_precision:
            raise ValueError("compact_master needs master weights. Pass multi_precision=True.")
        model = None if model is None else as_model(model)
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
            max_group_bytes=1 if muon_max_group_bytes is None else muon_max_group_bytes,  # The engine has the default.
            weight_decay_mode=weight_decay_mode,
            normuon_beta=normuon_beta,
            on_nonfinite=on_nonfinite,
            max_skipped_steps=max_skipped_steps,
            metrics_every=metrics_every,
            momentum_dtype=internals.dtype_name(momentum_dtype),
            compact_master=compact_master,
            amsgrad=amsgrad,
        )
        schedule = make_schedule(ns_coeff_type, ns_coeffs, ns_steps)
        dtype = None if ns_matmul_dtype is None else internals.dtype_name(ns_matmul_dtype)
        device_options = DeviceOptions(backend, schedule, ns_method, dtype, offload, offload_dir, muon_max_group_bytes)
        patterns = muon_exclude_patterns
        if isinstance(patterns, Iterable) and not isinstance(patterns, str):
            patterns = list(patterns)  # A group that is added later needs them again.
        self._model = unwrap(model)
        self._make_specs = functools.partial(
            make_specs, model=self._model, exclude_patterns=patterns, info_map=muon_param_info_map, options=options
        )
        specs = self._make_specs(groups)
        tensor_parallel = any(spec.split for spec in specs)
        topology = Topology.of(fleet.get_hybrid_communicate_group()) if tensor_parallel else Topology.alone()
        self.muon_engine = Engine(specs, options, device_options, topology)
        """For the rest of this package. It is no part of the public API."""
        self.muon_engine.multi_precision = multi_precision

        # The base class gets no decay and no groups: it would attach regularizers, which decay a second time.
        super().__init__(learning_rate, params, None, grad_clip, name)
        self._groups = groups
        self._group_watch: GroupWatch | None = None
        if grouped:
            self._show_groups(groups)
        self._scaler_overflow: Any = None
        scaler_guard.install()
        if paddle.distributed.get_world_size() > 1:
            fleet_hook.install()
            group_sharded.install()

        told = model is not None or muon_exclude_patterns is not None or muon_param_info_map is not None
        if not any(spec.is_muon for spec in specs):
            warn("No parameter takes Muon, so this optimizer is plain AdamW. See optimizer.summary() for why.")
        elif not told and not any("use_muon" in group for group in groups):
            warn(
                "Muon cannot find the output head without model=, and will treat it as a hidden layer. "
                "Pass model=, or say which parameters take AdamW with muon_exclude_patterns ([] for none)."
            )
        _warn_of_fused_weights(specs)

    def summary(self) -> str:
        """A table of each parameter's rule, blocks and scale, with the reason; the backend; and each rank's load."""
        engine = self.muon_engine
        loads = [(load.state_bytes, load.cost) for load in engine.placement.loads()]
        return summarize(engine.specs, engine.options, loads, engine.ortho.backend)

    def step(self) -> None:
        """Reduces the gradients, checks and clips them, and updates every parameter that has one."""
        params = self._parameter_list
        # A generator lets go of the list when it ends, so that a sharder can free each gradient as it moves it.
        self._step(pair for pair in zip(params, internals.gradients(params)))

    def metrics(self) -> dict[str, float]:
        """Python numbers about the last step, for VisualDL, TensorBoard or wandb.

        It needs no other rank. It may wait for the device to finish that step, which the step itself does not.

        Returns:
            `step` (the updates made) and `skipped_steps`. After a step, also `grad_norm` (before clipping) and
            `step_ms`. After an update that `metrics_every` picks, also `update_rms/<name>` (before the rate and the
            decay), `weight_rms/<name>` and `grad_norm/<name>`, for each whole parameter that had a gradient.
        """
        engine = self.muon_engine
        with engine.working():
            return {**engine.state.counts.record(), **engine.last_step.read()}

    def minimize(
        self, loss: Tensor, startup_program: Any = None, parameters: Any = None, no_grad_set: Any = None
    ) -> tuple[list[Any], list[tuple[Tensor, Tensor]]]:
        """Steps with the gradients of an earlier `loss.backward()`, as in Paddle's dynamic mode.

        Args:
            loss: Not used.
            startup_program: Not used.
            parameters: The parameters to update. By default, all.
            no_grad_set: Parameters, or their names, to leave alone.
        """
        left_out = {getattr(param, "name", param) for param in no_grad_set or ()}
        params = [param for param in parameters or self._parameter_list if param.name not in left_out]
        pairs = [(param, internals.gradient(param)) for param in params]
        self._step(pairs)
        return [], [(param, grad) for param, grad in pairs if grad is not None]

    def apply_gradients(self, params_grads: Iterable[tuple[Tensor, Tensor]]) -> None:
        """Steps with the given gradients.

        Args:
            params_grads: (parameter, gradient) pairs. A gradient has its parameter's shape, or is flat.
        """
        pairs, seen = list(params_grads), set()
        for param, grad in pairs:
            name = self.muon_engine.spec_of(param).name
            if grad is not None and not isinstance(grad, Tensor):
                raise TypeError(f"The gradient of {name} must be a Paddle tensor, not {type(grad).__name__}.")
            if id(param) in seen:
                raise ValueError(f"{name} is listed twice in params_grads. Add its gradients up first.")
            seen.add(id(param))
        self._step(pairs)

    def clear_grad(self, set_to_zero: bool = True) -> None:
        """Clears every `grad` and `main_grad`.

        Args:
            set_to_zero: Fills them with zeros, which count as gradients at the next step. If false, frees them.
        """
        engine = self.muon_engine
        with engine.device.plain_arithmetic():
            params = [spec.param for spec in engine.specs] if self._under_paddles_sharder else self._parameter_list
            engine.placement.clear_grad(params, set_to_zero)

    def state_dict(self) -> dict[str, Any]:
        """This rank's state, and the scheduler's. As in Paddle, the tensors may be views of the live state."""
        state = state_dicts.export(self.muon_engine)
        if isinstance(self._learning_rate, LRScheduler):
            state["LR_Scheduler"] = schedulers.state_of(self._learning_rate)
        return state

    def set_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Loads state. If anything does not fit, it raises, and nothing has changed.

        Args:
            state_dict: What `state_dict()` gave on this rank, or whole tensors under the keys of Paddle's own Muon.
        """
        scheduler = self._scheduler
        self.muon_engine.follow_meshes(expected=state_dicts.is_from_these_meshes(state_dict))
        with self.muon_engine.working():
            if state_dicts.HEADER in state_dict:
                state_dicts.load(self.muon_engine, state_dict, self._frozen_parameters(), scheduler)
            else:
                other_optimizers.load_upstream_muon(self.muon_engine, state_dict, scheduler)
            if scheduler is not None:
                schedulers.restore(scheduler, state_dict[schedulers.KEY])

    load_state_dict = set_state_dict

    def load_adamw_state(self, state: Mapping[str, Any]) -> None:
        """Goes on from a run of `paddle.optimizer.AdamW`. Every rank calls it, after loading the model's weights.

        AdamW's parameters keep both moments and their powers, and matrices take the first moment as their momentum.
        Master weights and the scheduler's state carry over, and the step is worked out from the powers. If anything
        does not fit, it raises, and nothing has changed.

        Args:
            state: What that optimizer's `state_dict()` gave. Its keys hold each `param.name`, so build the model as
                that run did.
        """
        self.muon_engine.follow_meshes()
        with self.muon_engine.working():
            other_optimizers.load_adamw(self.muon_engine, state, self._frozen_parameters().values(), self._scheduler)

    @property
    def _scheduler(self) -> LRScheduler | None:
        return self._learning_rate if isinstance(self._learning_rate, LRScheduler) else None

    def _frozen_parameters(self) -> dict[str, Tensor]:
        named = self._model.named_parameters() if self._model is not None else ()
        return {name: param for name, param in named if param.stop_gradient}

    def sharded_state_dict(self, model_sharded_state_dict: Mapping[str, Any]) -> dict[str, Any]:
        """Live views of the state, for `paddle.distributed.save_state_dict` and `load_state_dict`.

        Args:
            model_sharded_state_dict: What `model.sharded_state_dict()` gave.
        """
        require_plain_arrays(self.muon_engine.options)
        if any(spec.param.is_dist() for spec in self.muon_engine.specs):
            raise NotImplementedError("Under auto-parallel, use save_checkpoint, which loads on any other ranks too.")
        with self.muon_engine.saving() as state:
            return sharded_state_dict(state, self.muon_engine.topology.tensor.rank, model_sharded_state_dict)

    def _step(self, pairs: Iterable[tuple[Tensor, Tensor | None]]) -> None:
        overflow, self._scaler_overflow = self._scaler_overflow, None
        if not self.muon_engine.has_stepped:
            pairs = list(pairs)
            limits.require_not_replaced(self.muon_engine.specs, self._model, pairs, self.muon_engine.is_joined)
            pairs = iter(pairs)  # It lets go of the list at its end, as the generator in `step` does.
        if self._group_watch:
            # Paddle's sharding V1 puts its own list of parameters in _param_groups.
            self._group_watch.require_honoured(self._groups if self._under_paddles_sharder else self._param_groups)
        verdict, culprits = self.muon_engine.step(pairs, float(self.get_lr()), self._grad_clip, overflow)
        if overflow is not None:  # The scaler reads this back, so that every rank lowers its scale together.
            self._auxiliary_vars["found_inf"] = verdict != "step"
        if verdict == "nonfinite":
            where = f"The gradient of {', '.join(culprits[:3])}" if culprits else "A gradient on another rank"
            options, counts = self.muon_engine.options, self.muon_engine.state.counts
            if options.on_nonfinite == "raise":
                raise FloatingPointError(f'{where} is not finite. Nothing was updated; on_nonfinite="skip" goes on.')
            if options.max_skipped_steps and counts.nonfinite_in_a_row >= options.max_skipped_steps:
                raise FloatingPointError(
                    f"{where} is not finite, and {counts.nonfinite_in_a_row} steps in a row have been skipped "
                    f"(max_skipped_steps={options.max_skipped_steps}). The weights are those of update "
                    f"{counts.updates}. Go back to an earlier checkpoint, with a lower learning rate or other data."
                )
            skipped = counts.record()["skipped_steps"]
            warn(f"{where} is not finite, so every rank skipped this step ({skipped} skipped so far).")

    # What Paddle's wrappers, and scripts written for AdamW, call.

    @property
    def _under_paddles_sharder(self) -> bool:
        return self.muon_engine.topology.sharding.size > 1 and not self.muon_engine.placement.shards

    @property
    def _parameter_list(self) -> list[Tensor]:
        return self._stepped_params

    @_parameter_list.setter
    def _parameter_list(self, params: list[Tensor]) -> None:
        """Paddle's sharding V1 narrows it to one rank's parameters, and may be used without fleet's wrapper."""
        engine, hcg = self.muon_engine, getattr(fleet.fleet, "_hcg", None)
        built = hasattr(self, "_stepped_params")
        if params is None:
            raise RuntimeError("Muon runs in dynamic mode only, so not under dist.to_static. Call the model itself.")
        if built and (engine.placement.shards or engine.placement.wrapped):
            if params is self._stepped_params:
                return
            raise NotImplementedError("A sharded Muon keeps its parameters. To leave one alone, set stop_gradient.")
        engine.step_only(params)
        if built and hcg and hcg.get_sharding_parallel_world_size() > 1:
            engine.join(Placement(Topology.of(hcg)))
        self._stepped_params = params

    def _add_param_group(self, param_group: dict[str, Any]) -> None:
        """Takes on more parameters, with the keys of a group in `parameters`. Every rank must call it."""
        engine, group = self.muon_engine, read_group("The new group", param_group)
        if len(self._parameter_list) != len(engine.specs) or engine.placement.wrapped:
            raise NotImplementedError(
                "_parameter_list has been changed, or belongs to Paddle's sharder. Build a new Muon."
            )
        specs = self._make_specs([*self._groups, group])
        added = specs[len(engine.specs) :]
        engine.add(added)
        _warn_of_fused_weights(added)
        for spec, anew in zip(engine.specs, specs):  # A new parameter's name may have displaced a key.
            spec.key = anew.key
        self._groups = [*self._groups, group]
        self._stepped_params = [spec.param for spec in engine.specs]
        self._show_groups(self._groups)

    def _show_groups(self, groups: list[dict[str, Any]]) -> None:
        self._param_groups, self._group_watch = list(groups), GroupWatch(groups, self.muon_engine.options)

    def _apply_optimize(self, loss: Any, startup_program: Any, params_grads: Any, param_group_idx: int = 0) -> None:
        """`MixPrecisionOptimizer` and Paddle's sharders call this in place of `step`."""
        if isinstance(params_grads, dict):
            raise NotImplementedError("Muon checks and clips all its groups at once. Call step() on it directly.")
        self._step(params_grads)

    def _set_auxiliary_var(self, key: str, val: Any) -> None:
        if key == "found_inf":
            self._scaler_overflow = val
        super()._set_auxiliary_var(key, val)

    def on_fleet_wrap(self, hcg: Any, strategy: Any) -> Any:
        """Not for users: `fleet.distributed_optimizer` calls it when it gets this optimizer without our sharder."""
        configs, sharded = strategy.hybrid_configs["sharding_configs"], hcg.get_sharding_parallel_world_size() > 1
        for option in ("split_param", "tensor_fusion", "comm_overlap"):
            if sharded and getattr(configs, option):
                raise NotImplementedError(
                    f"With sharding_configs.{option}, Paddle's sharder slices or fuses matrices, which Muon must "
                    f"see whole. {fleet_hook.USE_OUR_SHARDER}"
                )
        if sharded and self.muon_engine.has_values():
            raise ValueError("This Muon has state already. Load state after fleet.distributed_optimizer, not before.")
        self.muon_engine.join(Placement(Topology.of(hcg)))
        return None


def _warn_of_fused_weights(specs: Sequence[ParamSpec]) -> None:
    if names := [spec.name for spec in specs if spec.choice.looks_fused and not spec.param.stop_gradient]:
        warn(
            f"{state_dicts.some(names)}: by its name, each fuses several matrices, but Muon takes it whole. Give "
            "muon_param_info_map what infer_param_infos(model, forward) finds, or MuonParamInfo() to keep it whole."
        )
