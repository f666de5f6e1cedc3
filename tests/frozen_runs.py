"""Small training runs whose saved state, and later weights, a release wrote into samples/.

It uses the public API alone, and each release has its own copy. To freeze the installed one:

    python tests/frozen_runs.py tests/samples/<release>
    python -m paddle.distributed.launch --nproc_per_node 2 tests/frozen_runs.py tests/samples/<release> sharding
    python -m paddle.distributed.launch --nproc_per_node 2 tests/frozen_runs.py tests/samples/<release> mp
"""

import sys
from pathlib import Path

import numpy as np
import paddle
from paddle import nn
from paddle.base.framework import EagerParamBase
from paddle.distributed import fleet

from paddle_muon import (
    Blocks,
    FFNInfo,
    MLAInfo,
    Muon,
    MuonParamInfo,
    MuonShardingOptimizer,
    QKVInfo,
    load_checkpoint,
    save_checkpoint,
)

BEFORE, AFTER = (0, 1), (2, 3)
"""The steps before the save, and after it."""
EXTRA = {"epoch": 3, "order": np.arange(5, dtype=np.int16)}

# A name's shape, its layout, and under tensor parallelism its axis and the number of parts that the ranks each share.
TENSORS = {
    "qkv": ((6, 16), QKVInfo(4, 2, order="grouped", mode="per_head"), (1, 1)),
    "gate_up": ((6, 12), FFNInfo(), (1, 2)),
    "down": ((6, 5), None, (0, 1)),
    "experts": ((3, 4, 8), FFNInfo(order="interleaved"), (2, 1)),
    "latent": ((5, 12), MLAInfo("kv_b_proj", 2, (4, 2)), (1, 1)),
    "blocks": ((7, 4), Blocks([3, 4], axis=0), None),
    "sphere": ((4, 6), MuonParamInfo(use_hyperball=True), None),
    "bias": ((16,), None, (0, 1)),
    "gain": ((9,), None, None),
}
RUNS = {
    "bf16": {"dtype": "bfloat16"},
    "normuon": {"normuon_beta": 0.9, "weight_decay_mode": "cautious"},
    "encoded": {"dtype": "bfloat16", "normuon_beta": 0.9, "momentum_dtype": "int8", "compact_master": True},
    "sharded": {"dtype": "bfloat16", "normuon_beta": 0.9},
    "tensor-parallel": {"dtype": "bfloat16", "normuon_beta": 0.9},
}


class Run:
    """`tensor_rank` makes it one of two tensor-parallel ranks."""

    def __init__(self, name, wrap=lambda muon: muon, tensor_rank=None, **options):
        options, self.tensor_rank = RUNS[name] | options, tensor_rank
        dtype, self.model = options.pop("dtype", "float32"), nn.Layer()
        for key, (_, _, split) in TENSORS.items():
            param = EagerParamBase.from_tensor(paddle.to_tensor(self.made_up(key, 99)).astype(dtype))
            if split and tensor_rank is not None:
                param.is_distributed, param.split_axis = True, split[0]
            self.model.add_parameter(key, param)
        layouts = {f"^{key}$": layout for key, (_, layout, _) in TENSORS.items() if layout}
        self.schedule = paddle.optimizer.lr.ExponentialDecay(0.05, 0.8)
        options |= {"grad_clip": nn.ClipGradByGlobalNorm(1.0), "ns_matmul_dtype": "float32", "weight_decay": 0.1}
        self.optimizer = wrap(Muon(self.schedule, model=self.model, muon_param_info_map=layouts, **options))

    @staticmethod
    def local_part(key, whole, tensor_rank):
        if tensor_rank is None or TENSORS[key][2] is None:
            return whole
        axis, parts = TENSORS[key][2]
        return whole.take(np.arange(whole.shape[axis]).reshape(parts, 2, -1)[:, tensor_rank].ravel(), axis)

    def made_up(self, key, seed):
        """By a formula, since NumPy does not promise the same random numbers in every version."""
        shape = TENSORS[key][0]
        numbers = np.sin(np.arange(1.0, np.prod(shape) + 1) ** 2 * (seed + len(key)))
        return self.local_part(key, numbers.reshape(shape).astype(np.float32), self.tensor_rank)

    def train(self, steps):
        for step in steps:
            for key, param in self.model.named_parameters():
                param.main_grad = paddle.to_tensor(self.made_up(key, step))
            self.optimizer.step()
            self.schedule.step()

    def load(self, directory, saved_as):
        if saved_as == "checkpoint":
            load_checkpoint(directory / "checkpoint", self.model, self.optimizer)
            return
        rank = paddle.distributed.get_rank()
        weights = np.load(directory / f"saved-weights-rank{rank}.npz")
        for key, param in self.model.named_parameters():
            param.set_value(paddle.to_tensor(weights[key]).astype(param.dtype))
        self.optimizer.set_state_dict(paddle.load(str(directory / f"rank{rank}.pdopt")))

    def weights(self):
        return {key: param.astype("float32").numpy() for key, param in self.model.named_parameters()}


def freeze(directory, name, run):
    rank = paddle.distributed.get_rank()
    run.train(BEFORE)
    save_checkpoint(directory / name / "checkpoint", run.model, run.optimizer, extra=EXTRA)
    paddle.save(run.optimizer.state_dict(), str(directory / name / f"rank{rank}.pdopt"))
    np.savez_compressed(directory / name / f"saved-weights-rank{rank}.npz", **run.weights())
    run.train(AFTER)
    state = {key: value.numpy() for key, value in run.optimizer.state_dict().items() if paddle.is_tensor(value)}
    np.savez_compressed(directory / name / f"later-rank{rank}.npz", **run.weights(), **state)


def main(directory, parallelism=None):
    if parallelism is None:
        for name in ("bf16", "normuon", "encoded"):
            freeze(Path(directory), name, Run(name))
        return
    strategy = fleet.DistributedStrategy()
    strategy.hybrid_configs = {"dp_degree": 1, f"{parallelism}_degree": 2}
    fleet.init(is_collective=True, strategy=strategy)
    if parallelism == "sharding":
        name, options = "sharded", {"wrap": lambda muon: fleet.distributed_optimizer(MuonShardingOptimizer(muon))}
    else:
        name, options = "tensor-parallel", {"tensor_rank": paddle.distributed.get_rank()}
    freeze(Path(directory), name, Run(name, **options))


if __name__ == "__main__":
    main(*sys.argv[1:])
