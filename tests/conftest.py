import contextlib

import paddle
import pytest
from helpers import RUNS_HERE, fp32_products, isolated
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    max_examples=60,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_collection_modifyitems(config, items):
    """Leaves out the tests that are marked for another kind of device."""
    elsewhere = {item for item in items if not all(RUNS_HERE.get(mark.name, True) for mark in item.iter_markers())}
    config.hook.pytest_deselected(items=list(elsewhere))
    items[:] = [item for item in items if item not in elsewhere]


@pytest.fixture(params=["paddle", pytest.param("blas", marks=pytest.mark.cpu)])
def backend(request):
    return request.param


@pytest.fixture(autouse=True)
def _fresh_start(request):
    paddle.seed(0)
    with (
        isolated(),
        contextlib.nullcontext() if request.node.get_closest_marker("default_products") else fp32_products(),
    ):
        yield
