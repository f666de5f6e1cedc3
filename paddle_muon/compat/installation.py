"""Everything that `install()` changes in Paddle and PaddleFormers."""

from __future__ import annotations

import functools
import sys
from types import ModuleType
from typing import Any

from paddle.distributed import fleet

from ..optimizer import Muon
from ..sharded_optimizer import MuonShardingOptimizer
from . import trainer
from .patching import Patches
from .upstream import SHARDER_MODULE, add_import_paths

# Each binds the sharder's name as it is imported, to None if Paddle has none.
_SHARDER_IMPORTERS = (
    "paddleformers.trainer.trainer_utils",
    "paddleformers.trainer.utils.reshard.common",
    "paddleformers.utils.moe_hybrid_parallel_optimizer",
)

_installed: list[Patches] = []


def install() -> None:
    """Puts this package's Muon under upstream's import paths, and behind PaddleFormers' `optim="muon"`.

    Call it before making the `TrainingArguments`; PaddleFormers may be imported before or after. It replaces
    Paddle's own Muon where there is one. Calling it again does nothing.

    Examples:
        >>> from paddle_muon import compat
        >>> compat.install()
        >>> from paddle.optimizer.muon import Muon
        >>> compat.uninstall()
    """
    if _installed:
        return
    patches = Patches()
    _installed.append(patches)
    try:
        stock_sharder = getattr(sys.modules.get(SHARDER_MODULE), "MuonShardingOptimizer", None)
        add_import_paths(patches)
        _patch_strategy(patches)
        for name in _SHARDER_IMPORTERS:
            patches.when_imported(
                name, lambda m: patches.set(m, "MuonShardingOptimizer", MuonShardingOptimizer, original=stock_sharder)
            )
        patches.when_imported("paddleformers.trainer.training_args", functools.partial(_patch_arguments, patches))
        patches.when_imported("paddleformers.trainer.trainer", functools.partial(_patch_trainer, patches))
    except BaseException:
        uninstall()
        raise


def uninstall() -> None:
    """Undoes `install()`. Without one, it does nothing.

    Examples:
        >>> from paddle_muon import compat
        >>> compat.uninstall()
    """
    if _installed:
        _installed.pop().undo()


def _patch_strategy(patches: Patches) -> None:
    if not hasattr(fleet.DistributedStrategy, "use_muon_sharding"):  # A strategy refuses names that it lacks.
        patches.set(fleet.DistributedStrategy, "use_muon_sharding", False)
    unsharded = Muon.on_fleet_wrap

    def on_fleet_wrap(self: Muon, hcg: Any, strategy: Any) -> Any:
        if strategy.use_muon_sharding and hcg.get_sharding_parallel_world_size() > 1:
            return MuonShardingOptimizer(self, hcg)
        return unsharded(self, hcg, strategy)

    patches.set(Muon, "on_fleet_wrap", on_fleet_wrap)


def _patch_arguments(patches: Patches, module: ModuleType) -> None:
    stock, names = module.TrainingArguments.__post_init__, module.OptimizerNames

    @functools.wraps(stock)
    def post_init(self: Any) -> None:
        if names(self.optim) != names.MUON:
            stock(self)
            return
        # For Muon it would demand hybrid parallelism and split_param, which only upstream's needs. Calls are always
        # grouped, and no released Paddle has the setting for that.
        self.optim, self.sharding_comm_group_call_opt = names.ADAMW, False
        try:
            stock(self)
        finally:
            self.optim = names.MUON
        if self.use_hybrid_parallel:
            fleet.fleet._user_defined_strategy.use_muon_sharding = True

    patches.set(module.TrainingArguments, "__post_init__", post_init)


def _patch_trainer(patches: Patches, module: ModuleType) -> None:
    owner = module.Trainer
    create, wrap, load = owner.create_optimizer, owner._wrap_distributed_optimizer, owner._load_flex_checkpoint

    @functools.wraps(create)
    def create_optimizer(self: Any, lr_scheduler: Any = None) -> Any:
        ours = self.args.optim == module.OptimizerNames.MUON
        return (trainer.create_optimizer if ours else create)(self, lr_scheduler)

    @functools.wraps(wrap)
    def wrap_optimizer(self: Any, optimizer: Any) -> Any:
        return trainer.wrap_optimizer(self, functools.partial(wrap, self), optimizer)

    @functools.wraps(load)
    def load_checkpoint(self: Any, resume_from_checkpoint: str) -> None:
        trainer.load_checkpoint(self, functools.partial(load, self), resume_from_checkpoint)

    for method in (create_optimizer, wrap_optimizer, load_checkpoint):
        patches.set(owner, method.__name__, method)
