"""The topologies, and the cases that run on every rank of them."""

import importlib
import itertools

# In the order in which they run: a later job may load what an earlier one saved.
TOPOLOGIES = {
    "sharding2": {"sharding": 2},
    "sharding3": {"sharding": 3},
    "sharding4": {"sharding": 4},
    "data2-sharding2": {"dp": 2, "sharding": 2},
}
MODULES = ["cases_parity", "cases_exchange"]
_cases = {name: {} for name in TOPOLOGIES}


def case(*topologies, **grid):
    """Registers a function of (context, **one point of the grid) for these topologies."""

    def register(function):
        for topology, point in itertools.product(topologies, itertools.product(*grid.values())):
            name = "-".join([function.__name__, *map(str, point)])
            _cases[topology][name] = (function, dict(zip(grid, point)))
        return function

    return register


def all_cases():
    for module in MODULES:
        importlib.import_module(module)
    return _cases
