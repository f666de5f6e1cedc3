"""`Muon`: its arguments, and Paddle's optimizer protocol. The engine does the work."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal

import paddle
from paddle import Tensor, nn
from paddle.distributed import fleet
from paddle.optimizer.lr import LRScheduler
from paddle.regularizer import L2Decay

from ._paddle import autograd, memory, optimizers
from ._paddle.adapters import patches
from ._paddle.adapters.optimizer import OptimizerProtocol
from ._paddle.sublayers import unwrap
from .checkpoint import other_optimizers, schedulers, settings
from .checkpoint import state_dict as state_dicts
from .checkpoint.flex import require_plain_arrays, sharded_state_dict
from .core import bounds
from .core.notices import warn
from .core.options import Options
from .core.validation import as_choice, require_choice, require_number
from .distributed.distributor import Distributor, require_not_sent
from .distributed.topology import Topology
from .ortho.schedules import make_schedule
from .params.groups import Group, read_groups
from .params.models import OneOrMoreModels, as_model
from .params.specs import ParamSpec, make_specs
from .params.summary import PROVISIONAL, summarize, summarize_briefly
from .state import limits
from .state.manager import DeviceOptions, StateManager
from .step.clipping import FiniteCheck
from .step.engine import Engine, Pairs
from .tracing.watch import LayoutWatch


class Muon(OptimizerProtocol):
    """Muon for weight matrices and AdamW for the rest, in one optimizer.

    For each matrix W with gradient G:

        M = momentum * M + (1 - momentum) * G
        U = momentum * M + (1 - momentum) * G      # or M, without Nesterov
        W = (1 - lr * weight_decay) * W - lr * scale * orthogonalize(U)

    A fused weight is first cut into its blocks, such as Q, K and V, and each is orthogonalised and scaled alone. With
    `update_size="like_adamw"`, AdamW's learning rate and decay carry over. Embeddings, the output head, biases and
    norms take the update of `paddle.optimizer.AdamW`.

    Args:
        learning_rate: A number or an `LRScheduler`, for both Muon and AdamW.
        parameters: Parameters, or groups of them. A group is a dict with `params`, and optionally `learning_rate` (a
            multiplier), `weight_decay`, `momentum`, `use_muon`, `update_size`, `name`, and AdamW's `beta1`, `beta2`
            and `epsilon`. By default, all of the model's. A frozen one trains once it is thawed.
        model: The model, or a list or a dict of several. With it, patterns, saved state and `summary()` go by the
            model's own names for its parameters.
        momentum: The factor of Muon's moving average of gradients. It may be a function that takes the number of
            updates made so far, from 0. So may `weight_decay`, `adam_weight_decay`, and a group's settings of them.
        nesterov: Whether to orthogonalise Nesterov's look-ahead U, or the momentum M itself.
        weight_decay: Decoupled, as in AdamW. An `L2Decay` stands for its coefficient, and None for 0.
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
        muon_extra_scale_factor: A further multiplier. With version 3, 0.2 is the size of AdamW's updates when
            gradients are mostly noise. Under "like_adamw", which needs version 3, 0.2 stands for AdamW's own size.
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
        max_skipped_steps: After so many skipped steps in a row, a scaler's overflows included, every rank raises a
            `FloatingPointError`. None never stops.
        metrics_every: After every so many updates, `metrics()` also describes each parameter. By default, never.
        momentum_dtype: How Muon's momentum rests between steps: "float32", "bfloat16", or "int8" with a scale for
            every 256 elements. The arithmetic stays fp32, and so do AdamW's moments.
        compact_master: Keeps a bf16 weight's master as the 16 bits that the weight lacks, which halves it.
        amsgrad: Whether AdamW's parameters take the AMSGrad variant.
        infer_layouts: Learns output heads, routers and fused weights from the model's first training pass. If false,
            names and declarations alone decide.
        update_size: "fixed" is the published recipe, whose scale depends on a block's shape alone. "like_adamw" sizes
            each block's update at every step to do what AdamW's would, so that AdamW's rate carries over. A resumed
            run keeps the one that it was saved with.
        beta1, beta2, epsilon: AdamW's own spellings of `adam_beta1`, `adam_beta2` and `adam_epsilon`.

    Examples:
        >>> import paddle
        >>> from paddle_muon import Muon
        >>> model = paddle.nn.TransformerEncoderLayer(64, 4, 256)
        >>> optimizer = Muon(3e-4, model=model, weight_decay=0.1)
        >>> model(paddle.randn([8, 16, 64])).square().mean().backward()
        >>> optimizer.step()
        >>> optimizer.clear_grad()
        >>> table = optimizer.summary()  # Print it, to see which parameter takes what.
    """

    def __init__(
        self,
        learning_rate: float | LRScheduler = 1e-3,
        parameters: Iterable[Any] | None = None,
        *,
        model: OneOrMoreModels | None = None,
        momentum: float | Callable[[int], float] = 0.95,
        nesterov: bool = True,
        weight_decay: float | L2Decay | Callable[[int], float] | None = 0.01,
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
        max_skipped_steps: int | None = 100,
        metrics_every: int | None = None,
        momentum_dtype: Literal["float32", "bfloat16", "int8"] = "float32",
        compact_master: bool = False,
        amsgrad: bool = False,
        infer_layouts: bool = True,
        update_size: Literal["fixed", "like_adamw"] = "fixed",
        beta1: float | None = None,
        beta2: float | None = None,
        epsilon: float | None = None,
    ) -> None:
        if not paddle.in_dynamic_mode():
            raise RuntimeError("Muon runs in dynamic mode only. Call paddle.disable_static() first.")
        if isinstance(learning_rate, (Iterable, nn.Layer)):
            raise TypeError("Muon's first argument is learning_rate, as in Paddle. Write Muon(3e-4, model=model).")
        if not isinstance(learning_rate, LRScheduler):
            learning_rate = require_number("learning_rate", learning_rate)
        require_choice("multi_precision", multi_precision, (True, False))
        require_choice("infer_layouts", infer_layouts, (True, False))
        if compact_master and not multi_precision:
            raise ValueError("compact_master needs master weights. Pass multi_precision=True.")
        model = None if model is None else as_model(model)
        groups, grouped = read_groups(parameters, model)
        options = Options(
            momentum=momentum,
            nesterov=nesterov,
            weight_decay=0.0 if weight_decay is None else weight_decay,
            apply_decay_param_fun=apply_decay_param_fun,
            lr_ratio=lr_ratio,
            adam_beta1=_either("beta1", beta1, adam_beta1, 0.9),
            adam_beta2=_either("beta2", beta2, adam_beta2, 0.95),
            adam_epsilon=_either("epsilon", epsilon, adam_epsilon, 1e-8),
            adam_lr_ratio=adam_lr_ratio,
            adam_weight_decay=adam_weight_decay,
            version=muon_version,
            extra_scale=muon_extra_scale_factor,
            qkv_mode=as_choice(muon_qkv_update_mode),
            ffn_split=muon_ffn_split,
            max_group_bytes=1 if muon_max_group_bytes is None else muon_max_group_bytes,  # The device decides.
            weight_decay_mode=as_choice(weight_decay_mode),
            normuon_beta=normuon_beta,
            on_nonfinite=as_choice(on_nonfinite),
            max_skipped_steps=max_skipped_steps,
            metrics_every=metrics_every,
            momentum_dtype=memory.dtype_name(as_choice(momentum_dtype)),
            compact_master=compact_master,
            amsgrad=amsgrad,
            update_size=as_choice(update_size),
        )
        schedule = make_schedule(as_choice(ns_coeff_type), ns_coeffs, ns_steps)
        dtype = None if as_choice(ns_matmul_dtype) is None else memory.dtype_name(as_choice(ns_matmul_dtype))
        backend, ns_method, offload = map(as_choice, (backend, ns_method, offload))
        device_options = DeviceOptions(backend, schedule, ns_method, dtype, offload, offload_dir, muon_max_group_bytes)
        patterns = muon_exclude_patterns
        if isinstance(patterns, Iterable) and not isinstance(patterns, str):
            patterns = list(patterns)  # A group that is added later needs them again.
        self._model = unwrap(model)
        self._make_specs = functools.partial(
            make_specs, model=self._model, exclude_patterns=patterns, info_map=muon_param_info_map, options=options
        )
        specs, other_specs = self._make_specs(groups)
        tensor_parallel = any(spec.split for spec in specs)
        topology = Topology.of(fleet.get_hybrid_communicate_group()) if tensor_parallel else Topology.alone()
        self.muon_state = StateManager(specs, options, device_options, topology)
        """For the rest of this package, like `muon_engine`. Neither is part of the public API."""
        self.muon_state.multi_precision = multi_precision
        self.muon_state.other_specs = other_specs
        self.muon_engine = Engine(self.muon_state)
        super().__init__(learning_rate, groups, grouped, grad_clip, name)
        self._note_settings()

        told = model is not None or muon_exclude_patterns is not None or muon_param_info_map is not None
        self._knows_heads = told or any("use_muon" in group for group in groups)
        self._infer_layouts = infer_layouts
        if not any(spec.is_muon for spec in self.muon_state.parameters.trainable() or specs):
            warn("No parameter takes Muon, so this optimizer is plain AdamW. See optimizer.summary() for why.")
        self._choose_layouts(specs)

    def _choose_layouts(self, specs: Sequence[ParamSpec]) -> None:
        state = self.muon_state
        if not self._infer_layouts:
            _warn_of_guesses(specs, self._knows_heads)
        elif state.watch is None:
            state.watch = LayoutWatch(state, self._model, functools.partial(_warn_of_guesses, specs, self._knows_heads))

    def summary(self, *, brief: bool = False) -> str:
        """A table of each parameter's rule, blocks and scale, with the reason; the backend; and each rank's load.

        Until the first step it is provisional, and says so.

        Args:
            brief: Gives the settings in effect and one line for each kind of weight, as the trainers log it.
        """
        state = self.muon_state
        loads = [(load.state_bytes, load.cost) for load in state.distributor.ownership.loads]
        if brief:
            table = summarize_briefly(state.specs, state.options, self.get_lr(), state.ortho.backend)
        else:
            table = summarize(state.specs, state.options, loads, state.ortho.backend)
        return f"{table}\n{PROVISIONAL}" if state.is_provisional else table

    def step(self) -> None:
        """Reduces the gradients, checks and clips them, and updates every parameter that has one."""
        params = self._stepped_params
        # A generator lets go of the list when it ends, so that a sharder can free each gradient as it moves it.
        self._step_with(pair for pair in zip(params, autograd.gradients(params)))

    def metrics(self) -> dict[str, float]:
        """Python numbers about the last step, for VisualDL, TensorBoard or wandb.

        It needs no other rank. It may wait for the device to finish that step, which the step itself does not.

        Returns:
            `step` (the updates made) and `skipped_steps`. After a step, also `grad_norm` (before clipping) and
            `step_ms`. After an update that `metrics_every` picks, also `update_rms/<name>` (before the rate and the
            decay), `weight_rms/<name>` and `grad_norm/<name>`, for each whole parameter that had a gradient.
        """
        state, last = self.muon_state, self.muon_engine.last_step
        with state.working():
            measured = last.read() if last and last.loads == state.loads else {}
            return {**state.counts.record(), **measured}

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
        params = [param for param in parameters or self._stepped_params if param.name not in left_out]
        pairs = [(param, autograd.gradient(param)) for param in params]
        self._step_with(pairs)
        return [], [(param, grad) for param, grad in pairs if grad is not None]

    def apply_gradients(self, params_grads: Iterable[tuple[Tensor, Tensor]]) -> None:
        """Steps with the given gradients.

        Args:
            params_grads: (parameter, gradient) pairs. A gradient has its parameter's shape, or is flat.
        """
        pairs, seen = list(params_grads), set()
        for param, grad in pairs:
            name = limits.require_known(self.muon_state.parameters, param).name
            if grad is not None and not isinstance(grad, Tensor):
                raise TypeError(f"The gradient of {name} must be a Paddle tensor, not {type(grad).__name__}.")
            if id(param) in seen:
                raise ValueError(f"{name} is listed twice in params_grads. Add its gradients up first.")
            seen.add(id(param))
        self._step_with(pairs)

    def clear_grad(self, set_to_zero: bool = True) -> None:
        """Clears every `grad` and `main_grad`.

        Args:
            set_to_zero: Fills them with zeros, which count as gradients at the next step. If false, frees them.
        """
        state = self.muon_state
        params = state.parameters.params if self._under_paddles_sharder else self._stepped_params
        with state.device.plain_arithmetic():
            state.distributor.clear(params, set_to_zero)

    def state_dict(self) -> dict[str, Any]:
        """This rank's state, the scheduler's, and the settings that were changed since the constructor.

        As in Paddle, the tensors may be views of the live state.
        """
        saved = state_dicts.export(self)
        if scheduler := optimizers.scheduler_of(self):
            saved[schedulers.KEY] = schedulers.state_of(scheduler)
        return saved

    def set_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Loads state. If anything does not fit, it raises, and nothing has changed.

        Args:
            state_dict: What `state_dict()` gave on this rank, or whole tensors under the keys of Paddle's own Muon.
        """
        state, scheduler = self.muon_state, optimizers.scheduler_of(self)
        state.follow_meshes(expected=state_dicts.is_from_these_meshes(state_dict))
        with state.working():
            if state_dicts.HEADER in state_dict:
                state_dicts.load(self, state_dict, self._frozen_parameters())
            else:
                other_optimizers.load_upstream_muon(state, state_dict, scheduler)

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
        self.muon_state.follow_meshes()
        with self.muon_state.working():
            frozen = self._frozen_parameters().values()
            other_optimizers.load_adamw(self.muon_state, state, frozen, optimizers.scheduler_of(self))

    def _frozen_parameters(self) -> dict[str, Tensor]:
        named = self._model.named_parameters() if self._model is not None else ()
        return {name: param for name, param in named if param.stop_gradient}

    def sharded_state_dict(self, model_sharded_state_dict: Mapping[str, Any]) -> dict[str, Any]:
        """Live views of the state, for `paddle.distributed.save_state_dict` and `load_state_dict`.

        A load first gives the optimizer the saved rules and layouts, and puts the views for those in the dict.

        Args:
            model_sharded_state_dict: What `model.sharded_state_dict()` gave.
        """
        require_plain_arrays(self.muon_state.options)
        if any(spec.param.is_dist() for spec in self.muon_state.specs):
            raise NotImplementedError("Under auto-parallel, use save_checkpoint, which loads on any other ranks too.")
        patches.require(patches.DISTRIBUTED_CHECKPOINT)
        return sharded_state_dict(self.muon_state, model_sharded_state_dict)

    def _step_with(self, pairs: Pairs) -> None:
        state, overflow = self.muon_state, self._overflow
        self._overflow = None
        if not state.has_stepped:
            pairs = list(pairs)
            limits.require_not_replaced(state.specs, self._model, pairs, state.is_joined)
            pairs = iter(pairs)  # It lets go of the list at its end, as the generator in `step` does.
        self._require_groups_honoured()
        if not state.distributor.shards:
            require_not_sent(state.parameters.params)
        rate = float(self.get_lr())
        if not abs(rate) < bounds.NUMBER:
            raise ValueError(f"The learning rate is {rate}. Nothing was updated. Check the scheduler's arguments.")
        check = self.muon_engine.step(pairs, rate, optimizers.clip_of(self), overflow)
        if overflow is not None:
            self._tell_scaler(skipped=check.result != "finite")
        if check.result != "finite":
            self._report_skipped(check)

    def _report_skipped(self, check: FiniteCheck) -> None:
        """A scaler's overflows are routine, until there are too many."""
        options, counts = self.muon_state.options, self.muon_state.counts
        is_overflow = check.result == "overflow"
        where = "A scaled gradient" if is_overflow else "A gradient on another rank"
        if check.culprits:
            where = f"The gradient of {', '.join(check.culprits[:3])}"
        if options.on_nonfinite == "raise" and not is_overflow:
            raise FloatingPointError(f'{where} is not finite. Nothing was updated; on_nonfinite="skip" goes on.')
        if options.max_skipped_steps and counts.skipped_in_a_row >= options.max_skipped_steps:
            raise FloatingPointError(
                f"{where} is not finite, and {counts.skipped_in_a_row} steps in a row have been skipped "
                f"(max_skipped_steps={options.max_skipped_steps}). The weights are those of update "
                f"{counts.updates}. Go back to an earlier checkpoint, with a lower learning rate or other data."
            )
        if not is_overflow:
            warn(f"{where} is not finite, so every rank skipped this step ({counts.skipped} skipped so far).")

    def _add_parameters(self, groups: Sequence[Group]) -> None:
        state = self.muon_state
        specs, other_specs = self._make_specs(groups)
        new_indices, added = itertools.count(len(state.specs)), []
        for spec in (spec for spec in specs if spec.group is groups[-1]):
            known = state.parameters.by_id.get(id(spec.param))
            if known in state.params:
                raise ValueError(
                    f"{spec.name} has got state since it was thawed. Add its group before the next step or save."
                )
            added.append(dataclasses.replace(spec, index=known.index if known else next(new_indices)))
        state.add(added)
        state.other_specs = other_specs
        self._choose_layouts(added)

    def _note_settings(self) -> None:
        settings.note_built(self)

    def on_fleet_wrap(self, hcg: Any, strategy: Any) -> Any:
        """Not for users: `fleet.distributed_optimizer` calls it when it gets this optimizer without our sharder."""
        patches.require(patches.FLEET)
        configs, sharded = strategy.hybrid_configs["sharding_configs"], hcg.get_sharding_parallel_world_size() > 1
        for option in ("split_param", "tensor_fusion", "comm_overlap"):
            if sharded and getattr(configs, option):
                raise NotImplementedError(
                    f"With sharding_configs.{option}, Paddle's sharder slices or fuses matrices, which Muon must "
                    f"see whole. {limits.USE_OUR_SHARDER}"
                )
        if sharded and self.muon_state.has_values():
            raise ValueError("This Muon has state already. Load state after fleet.distributed_optimizer, not before.")
        self.muon_state.join(Distributor(Topology.of(hcg)))
        return None


def _either(name: str, value: float | None, adams: float, default: float) -> float:
    if value is not None and adams not in (default, value):
        raise TypeError(f"{name}={value} and adam_{name}={adams} are one setting. Give one of them.")
    return adams if value is None else value


def _warn_of_guesses(specs: Sequence[ParamSpec], knows_heads: bool) -> None:
    """For when no forward pass tells."""
    if not knows_heads and any(spec.is_muon for spec in specs):
        warn(
            "Muon cannot find the output head without model=, and will treat it as a hidden layer. "
            "Pass model=, or say which parameters take AdamW with muon_exclude_patterns ([] for none)."
        )
    fused = [spec.name for spec in specs if spec.choice.looks_fused and (spec.split or not spec.param.stop_gradient)]
    if fused:
        warn(
            f"{state_dicts.some(fused)}: by its name, each fuses several matrices, but Muon takes it whole. Give "
            "muon_param_info_map what infer_param_infos(model, forward) finds, or MuonParamInfo() to keep it whole."
        )
