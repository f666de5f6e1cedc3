"""One of two ranks. Runs the Trainer under one kind of model parallelism, for test_formers_parallel.py."""

import functools
import sys
from pathlib import Path

import numpy as np
import paddle
from formers_worker import run_cases
from paddle.distributed import fleet
from tiny import HALFWAY, SAVING, ExpertModel, make_arguments, make_model, scrambled, train

ARGUMENTS = {
    "tensor": {"tensor_model_parallel_size": 2},
    # A pipeline's last norm has no "norm" in its name, so the Trainer would decay it, under AdamW too.
    "pipeline": {"pipeline_model_parallel_size": 2, "gradient_accumulation_steps": 2, "weight_decay": 0.0},
    "expert": {
        "expert_model_parallel_size": 2,
        "use_expert_parallel": True,
        "sharding": "stage1",
        "split_param": False,
    },
}


def own_share(name, whole, tensor):
    """A fused gate and up is dealt out half by half."""
    if list(whole.shape) == tensor.shape:
        return whole
    halves = np.split(whole, 2 if "up_gate" in name else 1, tensor.split_axis)
    shares = [np.split(half, 2, tensor.split_axis)[paddle.distributed.get_rank()] for half in halves]
    return np.concatenate(shares, tensor.split_axis)


def build(kind):
    rank = paddle.distributed.get_rank()
    if kind == "expert":
        model = ExpertModel([rank])
        for param in model.experts.parameters():
            group = fleet.get_hybrid_communicate_group().get_moe_sharding_parallel_group()
            param.color, param.no_sync, param.expert = {"color": "moe_expert", "group": group}, True, True
        return model
    sizes = {
        "tensor": {"tensor_parallel_rank": rank, "tensor_parallel_output": False},
        "pipeline": {"pp_seg_method": "uniform"},
    }[kind]
    model = make_model(pipeline=kind == "pipeline", **{f"{kind}_model_parallel_size": 2}, **sizes)
    for name, tensor in model.state_dict().items():
        tensor.set_value(own_share(name, np.load(sys.argv[1] + "/start.npz")[name], tensor))
    return model


def cases(kind, root):
    make_arguments(root, **ARGUMENTS[kind])  # They start fleet.

    def run(name, model, shard_gradients=False, **changes):
        options = {"ns_matmul_dtype": "float32", "shard_gradients": shard_gradients}
        trainer = train(model, root / name, muon_options=options, **ARGUMENTS[kind] | changes)
        start, end = np.load(root / "start.npz"), np.load(root / "end.npz")
        return {
            "norms": trainer.logged_norms,
            "weights": {name: tensor.numpy() for name, tensor in model.state_dict().items()},
            **{
                key: {name: own_share(name, whole[name], tensor) for name, tensor in model.state_dict().items()}
                for key, whole in (("start", start), ("alone", end))
            },
        }

    return {
        "whole": lambda: run("whole", build(kind), **SAVING),
        "sharded": lambda: kind == "expert" and run("sharded", build(kind), shard_gradients=True),
        "resumed": lambda: run("resumed", scrambled(build(kind)), resume=root / "whole" / HALFWAY),
    }


if __name__ == "__main__":
    run_cases(functools.partial(cases, sys.argv[2]), Path(sys.argv[1]))
