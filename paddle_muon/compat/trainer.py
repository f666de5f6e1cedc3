"""The steps of PaddleFormers' `Trainer` that Muon takes over: building, wrapping, resuming and averaging weights."""

from __future__ import annotations

import contextlib
import functools
import re
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import paddle
from paddle.distributed import fleet

from .._paddle import optimizers, parallel
from ..checkpoint import flex, flex_choices, step_count
from ..checkpoint.flex import require_plain_arrays
from ..checkpoint.flex_choices import COUNTS
from ..checkpoint.state_dict import some
from ..core.validation import require_choice
from ..params.groups import read_groups
from ..sharded_optimizer import MuonShardingOptimizer
from ..state.encodings import MASTER
from ..state.manager import find_state, state_in
from . import trainer_gradients, trainer_log
from .config import muon_keywords, number
from .patching import Patches
from .upstream import KERNEL_CHOICES, Muon, add_import_paths, slices_of_layers

# These read the buffers of Paddle's own sharders, or bypass the optimizer's step.
_UNSUPPORTED = (
    "enable_zero_cost_checkpoint",
    "sharded_model_from_ema",
    "enable_auto_parallel",
)
_ONLY_MUONS = re.compile(r"\.(neurons|norms|warmth)\d+_0$")
_FOR_THE_SHARDER = ("shard_gradients", "state_layout")
_TRAINERS_NS_STEPS = 5  # Its default, whatever the coefficients.


class MuonTrainerMixin:
    """Makes a PaddleFormers `Trainer` use Muon, without `install()`.

    Leave `optim` at its default. The `muon_*` training arguments apply.

    Examples:
        >>> from paddleformers.trainer import Trainer  # doctest: +SKIP
        >>> from paddle_muon.compat import MuonTrainerMixin
        >>> class MuonTrainer(MuonTrainerMixin, Trainer):  # doctest: +SKIP
        ...     def muon_options(self):
        ...         return {"normuon_beta": 0.95}
    """

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        earlier = cls.__mro__[: cls.__mro__.index(MuonTrainerMixin)]
        for base in earlier:
            if "create_optimizer" in vars(base) and not issubclass(base, MuonTrainerMixin):
                raise TypeError(
                    f"{cls.__name__} would take {base.__name__}'s optimizer, not Muon. List the mixin first: "
                    f"class {cls.__name__}(MuonTrainerMixin, {base.__name__})."
                )

    def muon_options(self) -> dict[str, Any]:
        """Override this to give `Muon` keywords that the training arguments lack, or to replace theirs."""
        return {}

    def create_optimizer(self, lr_scheduler: Any = None) -> Any:
        return create_optimizer(self, lr_scheduler)

    def _wrap_distributed_optimizer(self, optimizer: Any) -> Any:
        return wrap_optimizer(self, super()._wrap_distributed_optimizer, optimizer)  # type: ignore[misc]

    def _load_flex_checkpoint(self, resume_from_checkpoint: str) -> None:
        load_checkpoint(self, super()._load_flex_checkpoint, resume_from_checkpoint)  # type: ignore[misc]

    def training_step(self, *arguments: Any, **options: Any) -> Any:
        return trainer_gradients.training_step(self, super().training_step, *arguments, **options)  # type: ignore[misc]

    def optimizer_step(self, *arguments: Any, **options: Any) -> Any:
        stock = super().optimizer_step  # type: ignore[misc]
        return trainer_gradients.optimizer_step(self, stock, *arguments, **options)

    def add_non_zcc_ema_callback(self, *arguments: Any, **options: Any) -> None:
        add_ema(self, super().add_non_zcc_ema_callback, *arguments, **options)  # type: ignore[misc]


def keywords_from(args: Any) -> dict[str, Any]:
    """From the training argument `muon_options`."""
    given = getattr(args, "muon_options", None) or {}
    if not isinstance(given, Mapping):
        raise TypeError(f"muon_options must map Muon's keywords to values, not {given!r}. Indent them under it.")
    return muon_keywords(given, (*KERNEL_CHOICES, "muon_epsilon", *_FOR_THE_SHARDER))


def create_for_subclass(trainers: Iterable[Any], args: Any, **given: Any) -> Any:
    """Takes the arguments of `paddle.optimizer.AdamW`, which replace the stock Trainer's choices."""
    wanted = {id(param) for group in read_groups(given.get("parameters"), None)[0] for param in group["params"]}
    for trainer in trainers:
        if getattr(trainer, "args", None) is args and wanted & set(map(id, trainer.model.parameters())):
            rate, parameters = given.pop("learning_rate", None), given.pop("parameters")
            trainer_log.add_to(trainer)
            return _build(trainer, rate, parameters, muon_keywords(given))
    raise ValueError("Muon found no Trainer whose model holds these parameters. Call install() before making it.")


def create_optimizer(trainer: Any, lr_scheduler: Any) -> Any:
    trainer_log.add_to(trainer)
    if trainer.optimizer is not None:
        if not _holds_muon(trainer.optimizer):
            raise ValueError(
                f"The Trainer is set to use Muon, but optimizers= gave it a {type(trainer.optimizer).__name__}. "
                "Leave one of the two out."
            )
        return trainer.optimizer
    trainer.optimizer = _build(trainer, lr_scheduler, trainer.optimizer_grouped_parameters, {})
    return trainer.optimizer


def _build(trainer: Any, lr_scheduler: Any, parameters: Any, chosen: dict[str, Any]) -> Muon:
    args, model = trainer.args, trainer.model
    _require_supported(args)
    groups, grouped = read_groups(parameters, model)
    # The Trainer's rule for AdamW. Groups say for themselves what decays.
    exempt = {p.name for name, p in model.named_parameters() if "bias" in name or "norm" in name}
    options = {
        "learning_rate": trainer.lr_scheduler if lr_scheduler is None else lr_scheduler,
        "parameters": groups if grouped else groups[0]["params"],
        "model": model,
        "weight_decay": number(args.weight_decay),
        "apply_decay_param_fun": None if grouped else lambda name: name not in exempt,
        "grad_clip": paddle.nn.ClipGradByGlobalNorm(norm) if (norm := number(args.max_grad_norm)) > 0 else None,
        "adam_beta1": number(args.adam_beta1),
        "adam_beta2": number(args.adam_beta2),
        "adam_epsilon": number(args.adam_epsilon),
        "multi_precision": True,
        "momentum": number(args.muon_momentum),
        "ns_steps": args.muon_ns_steps,
        "ns_coeff_type": args.muon_ns_coeff_type,
        "ns_coeffs": number(args.muon_ns_coeffs),
        "muon_version": args.muon_version,
        "muon_extra_scale_factor": number(args.muon_extra_scale_factor),
        "muon_exclude_patterns": args.muon_exclude_patterns,
        "muon_qkv_update_mode": args.muon_qkv_update_mode,
        "muon_ffn_split": args.muon_ffn_split,
        "offload": "host" if args.tensorwise_offload_optimizer else None,
        "momentum_dtype": "bfloat16" if args.use_lowprecision_moment else "float32",
    }
    given = keywords_from(args) | getattr(trainer, "muon_options", dict)()
    for_sharder = {name: given.pop(name) for name in _FOR_THE_SHARDER if name in given}
    require_choice("shard_gradients", for_sharder.get("shard_gradients", False), (True, False))
    for name in (name for name, value in for_sharder.items() if value):
        if [each.value for each in args.sharding] != ["stage1"]:
            raise ValueError(f'{name} needs sharding="stage1", where this package\'s sharder does the work.')
    if given.keys() & {"ns_coeffs", "ns_coeff_type"} and args.muon_ns_steps == _TRAINERS_NS_STEPS:
        options["ns_steps"] = None
    options |= chosen | given
    stepped = {param.name for group in groups for param in group["params"] if not param.stop_gradient}
    optimizer = Muon(**options | {"muon_param_info_map": _info_map(model, options, stepped)})
    require_plain_arrays(optimizer.muon_state.options)  # Now, and not at the first save.
    optimizer.sharder_options = for_sharder
    return optimizer


def _require_supported(args: Any) -> None:
    for name in _UNSUPPORTED:
        if getattr(args, name, False):
            raise NotImplementedError(f"paddle_muon does not support the training argument {name}. Turn it off.")
    for name in ("save_checkpoint_format", "load_checkpoint_format"):
        if getattr(args, name) != "flex_checkpoint":
            raise ValueError(f'Muon needs {name}="flex_checkpoint", not {getattr(args, name)!r}.')


def _info_map(model: Any, options: Mapping[str, Any], stepped: set[str]) -> Any:
    """The user's entries, and for the other trained parameters the model's own, or its layers'."""
    configs = {name: options[name] for name in ("muon_qkv_update_mode", "muon_ffn_split", "muon_exclude_patterns")}
    given = options.get("muon_param_info_map") or {}
    if not isinstance(given, Mapping):
        return given  # For Muon to refuse.
    with Patches() as patches:
        add_import_paths(patches)  # The model imports them as it builds the map, and the mixin has not installed them.
        if hasattr(model, "build_muon_param_info_map"):
            model.config.muon_configs = configs
            declared = model.build_muon_param_info_map(model, model.config)
        else:
            declared = slices_of_layers(model, configs)
    left = {param.name for param in model.parameters()} - stepped
    for key in given if declared else ():
        with contextlib.suppress(re.error, TypeError):  # Muon names a bad pattern.
            left |= {p.name for name, p in model.named_parameters() if re.search(key, name) or re.search(key, p.name)}
    return {key: info for key, info in declared.items() if key not in left} | dict(given) or None


def _holds_muon(optimizer: Any) -> bool:
    return state_in(optimizer) is not None


def wrap_optimizer(trainer: Any, stock: Callable[[Any], Any], optimizer: Any) -> Any:
    """The stock method adds a clip for experts and one for logging. Our step has one clip that serves for both."""
    return wrap_muon(optimizer) if _holds_muon(optimizer) else stock(optimizer)


def wrap_muon(optimizer: Any) -> Any:
    links, hcg = list(optimizers.wrapped_optimizers(optimizer)), fleet.get_hybrid_communicate_group()
    experts = (spec.name for spec in find_state(optimizer).specs if getattr(spec.param, "no_sync", False))
    if hcg.get_data_parallel_world_size() > 1 and (name := next(experts, None)):
        raise NotImplementedError(
            f"{name} differs between data-parallel ranks (no_sync), whose gradients Muon averages. Divide the experts "
            "over the sharding ranks: set expert_model_parallel_size, and leave data_parallel_size at 1."
        )
    if hcg.get_sharding_parallel_world_size() > 1 and not any(
        isinstance(each, MuonShardingOptimizer) for each in links
    ):
        optimizer = MuonShardingOptimizer(optimizer, **getattr(links[-1], "sharder_options", {}))
    return fleet.distributed_optimizer(optimizer)


class _WithMasterWeights:
    """The optimizer, with copies of this rank's master weights where AdamW's state dict has them."""

    def __init__(self, optimizer: Any) -> None:
        self._optimizer = optimizer

    def state_dict(self) -> dict[str, Any]:
        with find_state(self._optimizer).saving() as state:
            masters = {s.spec.param.name: s.values.clone() for s in state.resting_slices() if s.slot.name == MASTER}
        return {"master_weights": masters}

    def __getattr__(self, name: str) -> Any:
        return getattr(self._optimizer, name)


def add_ema(trainer: Any, stock: Callable[..., None], *arguments: Any, **options: Any) -> None:
    """For `zcc_save_ema_coef`."""
    with Patches() as patches:
        if _holds_muon(trainer.optimizer):
            patches.set(trainer, "optimizer", _WithMasterWeights(trainer.optimizer))
        stock(*arguments, **options)


def load_checkpoint(trainer: Any, stock: Callable[[str], None], resume_from_checkpoint: str) -> None:
    """Runs the stock loader on a stand-in for the optimizer.

    Shown a sharder, the loader would make state for it from upstream's buffers, and rebuild half-precision weights
    from them. The stand-in has only live views of our state, so the loader fills those and reads every weight.
    """
    optimizer, args, path = trainer.optimizer, trainer.args, resume_from_checkpoint
    if not _holds_muon(optimizer):
        stock(path)
        return
    state, states, masters = find_state(optimizer), Path(path, "optimizer_state"), Path(path, "master_weight")
    saved = set() if args.ignore_load_lr_and_optim else set(flex_choices.saved_shapes(states))

    def sharded_state_dict(model_state: Any) -> dict[str, Any]:
        """The loader loads masters and moments apart, so the saved choices must be in force before either."""
        flex_choices.adopt(state, flex.names_in(state, model_state), saved)
        views = optimizer.sharded_state_dict(model_state)
        views = {k: view for k, view in views.items() if flex_choices.PREFIX not in k and (k != COUNTS or k in saved)}
        if not flex_choices.is_muons(saved):  # The state that Adam lacks starts at zero.
            views = {k: view for k, view in views.items() if not _ONLY_MUONS.search(k)}
        if not args.ignore_load_lr_and_optim and not args.aoa_config:
            _require_saved(path, saved, [key for key in views if not key.endswith(".w_0")])
        return views

    trainer.optimizer = optimizers.with_only_views(sharded_state_dict)
    try:
        with Patches() as patches:
            # It would copy every tensor to pinned memory, or to the card. Our state is offloaded already.
            patches.set(args, "tensorwise_offload_optimizer", False)
            if parallel.hybrid_group() is None:  # The loader asks for it even where it has no use for it.
                patches.set(fleet, "get_hybrid_communicate_group", lambda: None)
            stock(path)
    finally:
        trainer.optimizer = optimizer
    if saved and COUNTS not in saved:
        with state.working():
            schedule = trainer.lr_scheduler and trainer.lr_scheduler.state_dict()
            step = step_count.infer(state, state.powers.tolist(), schedule, state.topology.world)
            state.counts.restore(step)
    state.reload = None
    if state.watch and not (flex_choices.is_muons(saved) or args.load_from_hf or args.aoa_config):
        folders = {masters: set(flex_choices.saved_shapes(masters)), states: saved}
        state.reload = functools.partial(_load_again, trainer, folders)


def _load_again(trainer: Any, folders: Mapping[Path, set[str]]) -> None:
    """Adam's state, or the master weights alone, once the first pass has changed the rules."""
    views = trainer.optimizer.sharded_state_dict(trainer.model.sharded_state_dict())
    for folder, saved in folders.items():
        if saved:
            wanted = {key: view for key, view in views.items() if key in saved}
            paddle.distributed.load_state_dict(wanted, str(folder), offload=trainer.args.load_via_cpu)


def _require_saved(path: str, saved: set[str], keys: list[str]) -> None:
    """Paddle's loader only logs a missing key, and the run would go on with zeros for that state."""
    missing, wanted = sorted(set(keys) - saved), set(keys)
    stepped = {key.rpartition(".")[0] for key in keys if key.endswith(".moment1_0")}
    unused = sorted(
        k for k in saved - wanted if k.rpartition(".")[0] in stepped and re.search(r"\.(moment2_max|neurons)", k)
    )
    if unused:
        raise ValueError(
            f"{path} holds {some(unused)}, so it was trained with NorMuon or amsgrad, and this run is not. "
            "Use the settings that it was saved with, or ignore_load_lr_and_optim=True to start fresh."
        )
    if missing:
        raise ValueError(
            f"{path} lacks the optimizer state {some(missing)}. Use the muon_exclude_patterns, normuon_beta, amsgrad "
            "and frozen parameters that it was saved with, or ignore_load_lr_and_optim=True to start with fresh state."
        )
