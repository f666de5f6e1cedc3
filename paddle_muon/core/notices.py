"""What the user must hear of. It goes through `logging`, since several trainers turn Python's warnings off."""

from __future__ import annotations

import logging


def logger() -> logging.Logger:
    """Made late, since `logging.config` silences the loggers that exist when it is called."""
    return logging.getLogger("paddle_muon")


def warn(message: str) -> None:
    logger().warning("paddle_muon: %s", message)
