import paddle
import pytest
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


@pytest.fixture(params=["paddle", "blas"])
def backend(request):
    if request.param == "blas" and paddle.get_device() != "cpu":
        pytest.skip("The blas backend is for CPU tensors.")
    return request.param


@pytest.fixture(autouse=True)
def _seed():
    paddle.seed(0)
