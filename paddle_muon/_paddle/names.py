"""Finds what Paddle keeps in its inner modules. One that a version has moved must not break the import."""

from __future__ import annotations

import pkgutil
from typing import Any

_OPTIMIZERS = "paddle.distributed.fleet.meta_optimizers.dygraph_optimizer"
_WRAPPERS = "paddle.distributed.fleet.meta_parallel"
_MIXED = "paddle.distributed.fleet.utils.mix_precision_utils"

MODULES = {
    "AmpScaler": "paddle.amp",
    "GradScaler": "paddle.amp",
    "Layer": "paddle.nn",
    "utils": "paddle.nn",
    "distributed": "paddle",
    "dcp": "paddle.distributed.flex_checkpoint",
    "Optimizer": "paddle.optimizer",
    "AdamW": "paddle.optimizer",
    "EagerParamBase": "paddle.base.framework",
    "eager": "paddle.base.core",
    "StaticFunction": "paddle.jit.dy2static.program_translator",
    "_ShardOptimizer": "paddle.distributed.auto_parallel.api",
    "HybridParallelOptimizer": f"{_OPTIMIZERS}.hybrid_parallel_optimizer",
    "HybridParallelClipGrad": f"{_OPTIMIZERS}.hybrid_parallel_optimizer",
    "DygraphShardingOptimizer": f"{_OPTIMIZERS}.dygraph_sharding_optimizer",
    "MixPrecisionLayer": _MIXED,
    "MixPrecisionOptimizer": _MIXED,
    "MetaParallelBase": f"{_WRAPPERS}.meta_parallel_base",
    "GroupShardedOptimizerStage2": f"{_WRAPPERS}.sharding.group_sharded_optimizer_stage2",
    "GroupShardedStage2": f"{_WRAPPERS}.sharding.group_sharded_stage2",
    "GroupShardedStage3": f"{_WRAPPERS}.sharding.group_sharded_stage3",
    "GroupShardedClipGrad": f"{_WRAPPERS}.sharding.group_sharded_utils",
}


class Missing:
    """Stands in for a class that this Paddle lacks. Nothing of Paddle's is an instance of it."""


def find(name: str) -> Any:
    try:
        return getattr(pkgutil.resolve_name(MODULES[name]), name)
    except (ImportError, AttributeError):
        return Missing
