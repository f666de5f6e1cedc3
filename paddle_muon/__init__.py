"""The Muon optimizer for PaddlePaddle."""

import importlib.util
import os
import sys
import warnings

__version__ = "0.2.0"

if importlib.util.find_spec("paddle") is None:
    raise ImportError(
        "paddle_muon needs PaddlePaddle 3.0 or later. For CPU: pip install paddlepaddle. For GPU: install "
        "paddlepaddle-gpu as https://www.paddlepaddle.org.cn/install/quick says, since PyPI's stops at 2.6. "
        'From a checkout, pip install ".[cpu]" or ".[gpu]" does the same.'
    )

if sys.argv[:1] == ["-m"] and {__name__, f"-m{__name__}"} & set(sys.orig_argv):
    warnings.filterwarnings("ignore", "No ccache found")  # It would bury a command's one-line error.
    environment_before_paddle = dict(os.environ)  # For `run`. Importing Paddle sets OMP_NUM_THREADS=1, among others.

from .checkpoint.load import load_checkpoint
from .checkpoint.save import save_checkpoint
from .functional import orthogonalize
from .optimizer import Muon
from .params.infos import Blocks, FFNInfo, HeadsInfo, MLAInfo, MuonParamInfo, QKVInfo
from .params.model_types import register_model_type
from .qk_clip import QKClip
from .selftest import run_check
from .sharded_optimizer import MuonShardingOptimizer
from .tracing.inference import infer_param_infos

__all__ = [
    "Blocks",
    "FFNInfo",
    "HeadsInfo",
    "MLAInfo",
    "Muon",
    "MuonParamInfo",
    "MuonShardingOptimizer",
    "QKClip",
    "QKVInfo",
    "infer_param_infos",
    "load_checkpoint",
    "orthogonalize",
    "register_model_type",
    "run_check",
    "save_checkpoint",
]


def __getattr__(name: str) -> object:
    if name == "compat":  # On demand, so that nothing else depends on it.
        return importlib.import_module(".compat", __name__)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
