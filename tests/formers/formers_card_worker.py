"""One of two ranks with a card each. Runs the Trainer in the ways that need one, for test_formers_cards.py."""

import sys
from pathlib import Path

import paddle
from formers_worker import report, run_cases
from tiny import HALFWAY, SAVING, make_model, scrambled, train


def cases(root):
    def run(name, model, stage, **changes):
        settings = {"sharding": stage, "device": paddle.get_device().partition(":")[0], "split_param": False}
        trainer = train(model, root / name, **settings | changes)
        if stage == "stage3":
            trainer.model_wrapped.get_all_parameters()
        return report(trainer)

    def ways(stage):
        return {
            stage: lambda: run(stage, make_model(), stage, **SAVING),
            f"{stage} resumed": lambda: run("on", scrambled(make_model()), stage, resume=root / stage / HALFWAY),
            f"{stage} bf16": lambda: run("bf16", make_model(), stage, **BF16),
        }

    return ways("stage2") | ways("stage3")


BF16 = {"bf16": True, "fp16_opt_level": "O2", "amp_master_grad": True, "gradient_accumulation_steps": 2}

if __name__ == "__main__":
    run_cases(cases, Path(sys.argv[1]))
