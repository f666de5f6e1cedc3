"""The topologies, and the cases that run on every rank of them."""

import importlib
import itertools

from helpers import RUNS_HERE

TOPOLOGIES = {
    "sharding2": {"sharding": 2},
    "sharding3": {"sharding": 3},
    "sharding4": {"sharding": 4},
    "data2-sharding2": {"dp": 2, "sharding": 2},
    "data2": {"dp": 2},
    "tensor2": {"mp": 2},
    "tensor3": {"mp": 3},
    "tensor2-sharding2": {"mp": 2, "sharding": 2},
    "pipeline2-sharding2": {"pp": 2, "sharding": 2},
    "pipeline2-tensor2": {"pp": 2, "mp": 2},
    "sep2": {"sep": 2},
    "sep2-sharding2": {"sep": 2, "sharding": 2},
    "data2-sep2": {"dp": 2, "sep": 2},
    "context2": {"sharding": 2},
}
WITHIN_SHARDING = {"context2": {"cp_degree": 2, "ep_degree": 2, "moe_sharding_degree": 1}}
MODULES = [
    "cases_parity",
    "cases_exchange",
    "cases_overlap",
    "cases_forward_overlap",
    "cases_device",
    "cases_design",
    "cases_long_runs",
    "cases_tensor",
    "cases_topologies",
    "cases_checkpoint",
    "cases_refinements",
    "cases_controls",
    "cases_sharded_gradients",
    "cases_group_sharded",
    "cases_auto_parallel",
    "cases_sequences",
    "cases_default_products",
    "cases_kernels",
    "cases_other_code",
    "cases_random_scripts",
    "cases_learning",
    "cases_even",
]
_cases = {name: {} for name in TOPOLOGIES}
SLOW = set()  # The (topology, name) of each case that make test leaves to make test-slow.


def _is_worth_its_time(topology, function, slow):
    """Four ranks on two cores are slow. Beyond parity, data parallelism beside sharding is left to the card."""
    is_on_both = function.on is None and function.__name__[0] != "_" and not slow
    is_parity = function.__module__ in ("cases_parity", "cases_even", "cases_auto_parallel")
    return topology != "data2-sharding2" or not RUNS_HERE["cpu"] or not is_on_both or is_parity


def case(*topologies, on=None, slow=None, default_products=False, measured=False, **grid):
    """Registers a function of (context, **one point of the grid) for these topologies.

    `on` keeps it to the "cpu", a "card", the "simulated" device or its "kernels", as those markers do for a test.
    A case multiplies in fp32, unless it has `default_products`. `measured` is that marker.
    `slow` is a function of (topology, *point) that says which points to mark as slow.
    One whose name starts with an underscore is not a test by itself: a test in a test_*.py module launches it.
    """

    def register(function):
        function.on, function.default_products, function.measured = on, default_products, measured
        for topology, point in itertools.product(
            topologies if RUNS_HERE.get(on, True) else (), itertools.product(*grid.values())
        ):
            if not _is_worth_its_time(topology, function, slow):
                continue
            name = "-".join([function.__name__, *map(str, point)])
            _cases[topology][name] = (function, dict(zip(grid, point)))
            if slow and slow(topology, *point):
                SLOW.add((topology, name))
        return function

    return register


def all_cases():
    for module in MODULES:
        importlib.import_module(module)
    return _cases
