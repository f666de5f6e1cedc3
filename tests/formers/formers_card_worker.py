"""One of two ranks with a card each. Runs the Trainer in the ways that need one, for test_formers_cards.py."""

import sys
from pathlib import Path

import paddle
from formers_worker import report, run_cases
from simulated_device.counters import ACTIVE, totals
from tiny import HALFWAY, SAVING, make_model, scrambled, train

from paddle_muon import internals


def cases(root):
    def run(name, model, stage, **changes):
        settings = {"sharding": stage, "device": paddle.get_device().partition(":")[0], "split_param": False}
        trainer = train(model, root / name, **settings | changes)
        if stage == "stage3":
            trainer.model_wrapped.get_all_parameters()
        watched = type(internals.own_parameters(trainer.model)).__name__ != "OrderedDict"
        return report(trainer) | {"overlapped": watched, "races": totals()["races"] if ACTIVE else 0}

    def ways(stage):
        return {
            stage: lambda: run(stage, make_model(), stage, **SAVING),
            f"{stage} resumed": lambda: run("on", scrambled(make_model()), stage, resume=root / stage / HALFWAY),
            f"{stage} bf16": lambda: run("bf16", make_model(), stage, **BF16),
        }

    def overlapped(name, **changes):
        result = run(name, make_model(), "stage1", **BF16 | SAVING | changes)
        return result | {"saved": run("on", scrambled(make_model()), "stage1", resume=root / name / HALFWAY, **BF16)}

    overlaps = {
        "stage1": lambda: overlapped("stage1"),
        "broadcast": lambda: overlapped("broadcast", stage1_broadcast_overlap=True, sharding_comm_group_call_opt=True),
        "allgather": lambda: overlapped("allgather", stage1_allgather_overlap=True, split_param=True),
    }
    return ways("stage2") | ways("stage3") | overlaps


BF16 = {"bf16": True, "fp16_opt_level": "O2", "amp_master_grad": True, "gradient_accumulation_steps": 2}

if __name__ == "__main__":
    run_cases(cases, Path(sys.argv[1]))
