"""One of two ranks. Runs the Trainer in several ways, and leaves the results for test_formers_ranks.py."""

import pickle
import sys
import traceback
from pathlib import Path

import gloo_support
import paddle
from paddle.distributed import fleet

from paddle_muon import compat
from paddle_muon._paddle.optimizers import wrapped_optimizers

compat.install()  # Before PaddleFormers is imported; the tests on one process install after.

from paddleformers.trainer import Trainer  # noqa: E402
from paddleformers.trainer.trainer_callback import FP8QuantWeightCallback  # noqa: E402
from tiny import (  # noqa: E402
    HALFWAY,
    SAVING,
    HalfModel,
    ernie_stage,
    make_model,
    make_trainer,
    scrambled,
    train,
    weights_of,
    with_lora,
)

SHARDED = {"sharding": "stage1", "bf16": True, "amp_master_grad": True}


class MuonTrainer(compat.MuonTrainerMixin, Trainer):
    pass


def links(optimizer):
    return [type(link).__name__ for link in wrapped_optimizers(optimizer)]


def report(trainer):
    state = trainer.optimizer.state_dict()
    return {
        "weights": weights_of(trainer.model),
        "chain": links(trainer.optimizer),
        "state": sum(value.size for value in state.values() if isinstance(value, paddle.Tensor)),
        "norms": trainer.logged_norms,
    }


def cases(root):
    def run(name, model, *arguments, **changes):
        return report(train(model, root / name, *arguments, **SHARDED | changes))

    def mixin():
        compat.uninstall()
        return run("mixin", scrambled(make_model()), MuonTrainer, resume=root / "whole" / HALFWAY, optim="adamw")

    def overlap():
        # Only the first TrainingArguments of a process make a strategy.
        configs = fleet.fleet._user_defined_strategy.hybrid_configs["sharding_configs"]
        configs.comm_overlap, configs.accumulate_steps = True, 2
        try:
            return run("overlap", make_model(), stage1_overlap=True, gradient_accumulation_steps=2)
        finally:
            configs.comm_overlap, configs.accumulate_steps = False, 1

    def fp8():
        model = HalfModel()
        model.fp8_quant_weight = lambda *_, **__: None
        model.spare = model.create_parameter([4, 4], dtype="bfloat16")  # In FP8, a pass reads only its quantised copy.
        model.spare.color = {"color": "moe_expert"}
        trainer = make_trainer(model, root / "fp8", **SHARDED)
        trainer.add_callback(FP8QuantWeightCallback())
        trainer.train()
        del model.spare
        return report(trainer)

    def ernie():
        trainer = make_trainer(make_model(), root / "ernie", **SHARDED)
        trainer.create_optimizer_and_scheduler(1)
        return {"chain": links(ernie_stage().distributed_optimizer_maybe_overwrite(trainer.optimizer, True))}

    def upstream():
        return links(fleet.distributed_optimizer(paddle.optimizer.Muon(model=make_model())))

    def adamw():
        fleet.fleet._user_defined_strategy.hybrid_configs["sharding_configs"].split_param = False
        return run("adamw", make_model(), optim="adamw", split_param=False)

    return {
        "whole": lambda: run("whole", make_model(), **SAVING),
        "resumed": lambda: run("resumed", scrambled(make_model()), resume=root / "whole" / HALFWAY),
        "half": lambda: run("half", HalfModel(), **SAVING),
        "half resumed": lambda: run("half resumed", scrambled(HalfModel()), resume=root / "half" / HALFWAY),
        "overlap": overlap,
        "fp32": lambda: run("fp32", make_model(), bf16=False, amp_master_grad=False, split_param=False),
        "data parallel": lambda: report(train(make_model(), root / "data parallel")),
        "lora": lambda: run("lora", with_lora(make_model())),
        "sharded gradients": lambda: run(
            "sharded", make_model(), gradient_accumulation_steps=2, muon_options={"shard_gradients": True}
        ),
        "fp8": fp8,
        "ernie": ernie,
        "upstream": upstream,
        "adamw installed": adamw,
        "mixin": mixin,
        "adamw uninstalled": adamw,
    }


def run_cases(cases, root):
    results = {}
    for name, case in cases(root).items():
        try:
            results[name] = case()
        except Exception:
            results[name] = traceback.format_exc()
        (root / f"rank-{paddle.distributed.get_rank()}.pickle").write_bytes(pickle.dumps(results))


if __name__ == "__main__":
    gloo_support.allow_model_parallel_layers()
    paddle.device.synchronize = lambda *_: None  # The Trainer calls it when accumulating, and the CPU build raises.
    run_cases(cases, Path(sys.argv[1]))
