"""Puts Muon's summary and metrics in the log of PaddleFormers' `Trainer`. Importing it needs PaddleFormers."""

from __future__ import annotations

from typing import Any

from paddleformers.trainer import TrainerCallback
from paddleformers.utils.log import logger


class MuonLog(TrainerCallback):
    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._logged: dict[str, float] = {}

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if state.is_local_process_zero:
            logger.info(f"Muon's parameters:\n{self._trainer.optimizer.summary()}")

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        """Reading the metrics may wait for the device, so only a step that is logged does."""
        if not control.should_log:
            return
        logs = self._trainer.global_training_logs
        for key in self._logged:
            logs.pop(key, None)
        self._logged = self._trainer.optimizer.metrics()
        if args.max_grad_norm > 0 and "grad_norm" in self._logged:  # Its name under the Trainer's own optimizers.
            self._logged["global_norm"] = self._logged["grad_norm"]
        logs.update(self._logged)

    on_epoch_end = on_step_end


def add_to(trainer: Any) -> None:
    if not any(isinstance(callback, MuonLog) for callback in trainer.callback_handler.callbacks):
        trainer.add_callback(MuonLog(trainer))
