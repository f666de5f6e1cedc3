"""What `install()` changes in PaddleFormers, and in PaddleFleet, which is a second home of its `Trainer`."""

from __future__ import annotations

import dataclasses
import functools
import os
import sys
import weakref
from collections.abc import Iterator
from types import ModuleType
from typing import Any

import paddle

from .._paddle import parallel
from ..sharded_optimizer import MuonShardingOptimizer
from ..state.manager import state_in
from . import trainer, trainer_gradients
from .patching import Patches

# Each binds the sharder's name as it is imported, to None if Paddle has none.
_SHARDER_IMPORTERS = ("trainer.trainer_utils", "trainer.utils.reshard.common", "utils.moe_hybrid_parallel_optimizer")
_ERNIE_TRAINER = "cli.train.ernie_pretrain.src.trainers.pretraining_trainer"


@dataclasses.dataclass
class _AddedArguments:
    muon_options: dict | None = dataclasses.field(
        default=None, kw_only=True, metadata={"help": "Keywords of paddle_muon's Muon, and of its sharder."}
    )


def install(patches: Patches, stock_sharder: Any) -> None:
    def bind_sharder(module: ModuleType) -> None:
        patches.set(module, "MuonShardingOptimizer", MuonShardingOptimizer, original=stock_sharder)

    patches.when_imported("paddleformers.cli.cli", functools.partial(_prepare_launch, patches))
    for home in ("paddleformers", "paddlefleet"):
        for name in _SHARDER_IMPORTERS:
            patches.when_imported(f"{home}.{name}", bind_sharder)
        patches.when_imported(f"{home}.trainer.training_args", functools.partial(_patch_arguments, patches))
        patches.when_imported(f"{home}.trainer.trainer", functools.partial(_patch_trainer, patches))
        patches.when_imported(f"{home}.{_ERNIE_TRAINER}", functools.partial(_patch_ernie_trainer, patches))


def _prepare_launch(patches: Patches, _: ModuleType) -> None:
    """Its command starts whichever `python` is first on the path, and takes every machine for one with GPUs."""
    variables = {"PATH": os.pathsep.join([os.path.dirname(sys.executable), os.environ.get("PATH", os.defpath)])}
    if paddle.get_device() == "cpu":
        for_cpu = {"CUDA_VISIBLE_DEVICES": "0", "PADDLE_DISTRI_BACKEND": "gloo", "FLAGS_selected_cpus": "0"}
        variables |= {name: value for name, value in for_cpu.items() if not os.environ.get(name)}
    for name, value in variables.items():
        patches.set_item(os.environ, name, value)


def _let_the_cpu_synchronize(patches: Patches) -> None:
    """The Trainer waits for the device between micro-batches, which Paddle refuses on a CPU."""
    stock = paddle.device.synchronize

    def synchronize(*arguments: Any, **options: Any) -> None:
        if paddle.get_device() != "cpu":
            stock(*arguments, **options)

    patches.set(paddle.device, "synchronize", synchronize)


def _family(kind: Any) -> Iterator[Any]:
    yield kind
    for child in kind.__subclasses__():
        yield from _family(child)


def _add_argument(patches: Patches, root: type) -> None:
    """A real field, since parsers list those, and some stages copy them. Later subclasses inherit it."""

    def taking_it(stock: Any) -> Any:
        @functools.wraps(stock)
        def init(self: Any, *arguments: Any, muon_options: Any = None, **others: Any) -> None:
            self.muon_options = muon_options
            stock(self, *arguments, **others)

        return init

    patches.set(root, "muon_options", None)
    patches.set_item(root.__annotations__, "muon_options", dict)
    for kind in set(_family(root)):
        fields = vars(kind).get("__dataclass_fields__")
        if fields is not None and "muon_options" not in fields:
            patches.set_item(fields, "muon_options", dataclasses.fields(_AddedArguments)[0])
            patches.set(kind, "__init__", taking_it(kind.__init__))


def _patch_arguments(patches: Patches, module: ModuleType) -> None:
    stock, names = module.TrainingArguments.__post_init__, module.OptimizerNames

    @functools.wraps(stock)
    def post_init(self: Any) -> None:
        if names(self.optim) != names.MUON:
            stock(self)
            return
        trainer.keywords_from(self)  # A typo stops the run before it loads a model.
        # For Muon it would demand hybrid parallelism and split_param, which only upstream's needs. Calls are always
        # grouped, and no released Paddle has the setting for that.
        self.optim, self.sharding_comm_group_call_opt = names.ADAMW, False
        try:
            stock(self)
        finally:
            self.optim = names.MUON
        if self.use_hybrid_parallel:
            parallel.strategy().use_muon_sharding = True

    _add_argument(patches, module.TrainingArguments)
    patches.set(module.TrainingArguments, "__post_init__", post_init)


def _patch_trainer(patches: Patches, module: ModuleType) -> None:
    owner, trainers = module.Trainer, weakref.WeakSet[Any]()
    init, create, choose = owner.__init__, owner.create_optimizer, owner.get_optimizer_cls_and_kwargs

    @functools.wraps(init)
    def remember(self: Any, *arguments: Any, **options: Any) -> None:
        trainers.add(self)
        init(self, *arguments, **options)

    @functools.wraps(create)
    def create_optimizer(self: Any, lr_scheduler: Any = None) -> Any:
        ours = self.args.optim == module.OptimizerNames.MUON
        return (trainer.create_optimizer if ours else create)(self, lr_scheduler)

    @functools.wraps(choose)
    def get_optimizer_cls_and_kwargs(args: Any) -> tuple[Any, dict[str, Any]]:
        """For a subclass with a `create_optimizer` of its own, such as the ernie_pretrain stage's."""
        if args.optim != module.OptimizerNames.MUON:
            if getattr(args, "muon_options", None):
                raise ValueError(f'muon_options is set, but optim is "{args.optim.value}". Set optim to "muon".')
            return choose(args)
        adam = {"beta1": args.adam_beta1, "beta2": args.adam_beta2, "epsilon": args.adam_epsilon}
        return functools.partial(trainer.create_for_subclass, trainers, args), adam

    def around(stock: Any, ours: Any) -> Any:
        @functools.wraps(stock)
        def method(self: Any, *arguments: Any, **options: Any) -> Any:
            if isinstance(self, trainer.MuonTrainerMixin):  # It has done that already.
                return stock(self, *arguments, **options)
            return ours(self, functools.partial(stock, self), *arguments, **options)

        return method

    _let_the_cpu_synchronize(patches)
    patches.set(owner, "__init__", remember)
    patches.set(owner, "create_optimizer", create_optimizer)
    patches.set(owner, "get_optimizer_cls_and_kwargs", staticmethod(get_optimizer_cls_and_kwargs))
    for name, ours in (
        ("_wrap_distributed_optimizer", trainer.wrap_optimizer),
        ("_load_flex_checkpoint", trainer.load_checkpoint),
        ("add_non_zcc_ema_callback", trainer.add_ema),
        ("training_step", trainer_gradients.training_step),
        ("optimizer_step", trainer_gradients.optimizer_step),
    ):
        patches.set(owner, name, around(getattr(owner, name), ours))


def _patch_ernie_trainer(patches: Patches, module: ModuleType) -> None:
    """It wraps the optimizer and its clip by itself, for experts and for logging. Our step serves for both."""
    wrap, log_norm = module.distributed_optimizer_maybe_overwrite, vars(module.PretrainingTrainer)["_new_gradclip"]

    def wrap_optimizer(optimizer: Any, use_moe: bool) -> Any:
        return trainer.wrap_muon(optimizer) if state_in(optimizer) else wrap(optimizer, use_moe)

    patches.set(module, "distributed_optimizer_maybe_overwrite", wrap_optimizer)
    patches.set(module.PretrainingTrainer, "_new_gradclip", lambda self: state_in(self.optimizer) or log_norm(self))
