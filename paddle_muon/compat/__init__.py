"""Upstream's names for Muon, and what PaddleFormers' `Trainer` expects. Importing this changes nothing."""

from .installation import install, uninstall
from .trainer import MuonTrainerMixin

__all__ = ["MuonTrainerMixin", "install", "uninstall"]
