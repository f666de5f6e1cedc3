"""The update rules. To add one, subclass `Rule` in a new file and put it in `RULES`."""

from .adamw import AdamWRule, CautiousAdamWRule, HyperballAdamWRule
from .base import Rule
from .muon import MuonRule
from .normuon import NorMuonRule

RULES: list[type[Rule]] = [NorMuonRule, MuonRule, HyperballAdamWRule, CautiousAdamWRule, AdamWRule]
"""A parameter gets the first rule that applies to it."""
