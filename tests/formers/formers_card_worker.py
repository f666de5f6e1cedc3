"""One of two ranks with a card each. Runs the Trainer in the ways that need one, for test_formers_cards.py."""

import os
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import paddle
from formers_worker import report, run_cases
from paddleformers.trainer import TrainerCallback
from simulated_device.counters import ACTIVE, totals
from tiny import HALFWAY, SAVING, make_model, make_trainer, scrambled, train

from paddle_muon._paddle import sublayers


def cases(root):
    def run(name, model, stage, **changes):
        settings = {"sharding": stage, "split_param": False}
        trainer = train(model, root / name, **settings | changes)
        if stage == "stage3":
            trainer.model_wrapped.get_all_parameters()
        watched = type(sublayers.own_parameters(trainer.model)).__name__ != "OrderedDict"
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

    def ema(name, model, resume=None):
        def flat(tensors):
            return np.concatenate([tensor.numpy().ravel() for tensor in tensors])

        def own_masters(*_, **__):
            masters.append(flat(x for key, x in sorted(trainer.optimizer.state_dict().items()) if key.endswith(".w_0")))

        trainer, masters = (
            make_trainer(model, root / name, **BF16 | SAVING, sharding="stage1", zcc_save_ema_coef=0.5),
            [],
        )
        trainer.add_callback(type("Masters", (TrainerCallback,), {"on_step_end": own_masters})())
        # The average lives in pinned memory, which only a CUDA build has.
        with (
            mock.patch.multiple(paddle.Tensor, pin_memory=paddle.clone, cuda=lambda x: x.to(paddle.get_device())),
            mock.patch.dict(os.environ, FLAGS_selected_gpus="0"),
        ):
            trainer.train(resume_from_checkpoint=resume and str(resume))
        (average,) = [
            each.buffer.master_weights for each in trainer.callback_handler.callbacks if hasattr(each, "buffer")
        ]
        owned = (average[param.name] for _, param in sorted(model.named_parameters()) if param.name in average)
        return report(trainer) | {"masters": masters, "average": flat(owned)}

    overlaps = {
        "stage1": lambda: overlapped("stage1"),
        "broadcast": lambda: overlapped("broadcast", stage1_broadcast_overlap=True, sharding_comm_group_call_opt=True),
        "allgather": lambda: overlapped("allgather", stage1_allgather_overlap=True, split_param=True),
    }
    averages = {
        "ema": lambda: ema("ema", make_model()),
        "ema resumed": lambda: ema("ema resumed", scrambled(make_model()), root / "ema" / HALFWAY),
    }
    return ways("stage2") | ways("stage3") | overlaps | averages


BF16 = {"bf16": True, "fp16_opt_level": "O2", "amp_master_grad": True, "gradient_accumulation_steps": 2}

if __name__ == "__main__":
    run_cases(cases, Path(sys.argv[1]))
