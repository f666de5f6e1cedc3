"""`install()`, and what it changes in Paddle itself."""

from __future__ import annotations

import sys
from typing import Any

from paddle.distributed import fleet

from ..optimizer import Muon
from ..sharded_optimizer import MuonShardingOptimizer
from . import formers, suites
from .patching import Patches
from .upstream import SHARDER_MODULE, add_import_paths

_installed: list[Patches] = []


def install() -> None:
    """Makes Muon selectable in the configs of Paddle's trainers, and puts it under upstream's import paths.

    Those are PaddleFormers, PaddleDetection, PaddleSeg, PaddleScience, PaddleOCR and PaddleClas. Each may be imported
    before or after, but call this before a config is read. It replaces Paddle's own Muon where there is one. Calling it
    again does nothing. `python -m paddle_muon run` calls it in every process of a command.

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
        formers.install(patches, stock_sharder)
        suites.install(patches)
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
            return MuonShardingOptimizer(self, hcg, **getattr(self, "sharder_options", {}))
        return unsharded(self, hcg, strategy)

    patches.set(Muon, "on_fleet_wrap", on_fleet_wrap)
