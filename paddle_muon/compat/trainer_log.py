"""Puts Muon's summary and metrics in the log of PaddleFormers' `Trainer`."""

from __future__ import annotations

import sys
from typing import Any

from ..tracing.watch import when_settled
from .suite_optimizer import show_summary


class MuonLog:
    """A callback, once it is mixed with the `TrainerCallback` of whichever package the Trainer is from."""

    def __init__(self, trainer: Any, logger: Any) -> None:
        self._logger = logger
        self._trainer = trainer
        self._logged: dict[str, float] = {}

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        optimizer = self._trainer.optimizer
        if state.is_local_process_zero:
            when_settled(optimizer, lambda: show_summary(optimizer, self._logger.info))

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
        home = sys.modules[
            next(kind for kind in reversed(type(trainer).__mro__) if kind.__name__ == "Trainer").__module__
        ]
        trainer.add_callback(type("MuonLog", (MuonLog, home.TrainerCallback), {})(trainer, home.logger))
