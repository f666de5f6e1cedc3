"""Holds the package to the kernels that a CUDA build of Paddle has. The simulated device has nearly any."""

import contextlib
from unittest import mock

from simulated_device import counters

from paddle_muon.core.device import Device

# From the registry of paddlepaddle-gpu 2.6.2, which imports without a card: core._get_registered_phi_kernels("all").
# baddbmm is newer, and is from paddle/phi/kernels/gpu/baddbmm_kernel.cu.
_BY_DTYPES = {
    "float32 float64": "eigh triangular_solve",
    "float32 float64 float16": "momentum",
    "float32 float64 float16 bfloat16": (
        "adamw baddbmm check_finite_and_unscale p_norm reciprocal round sgd sqrt squared_l2_norm"
    ),
    "float32 float64 int64 int32 bool": "all any",
    "int64 int32 int16 int8 uint8 bool": "bitwise_and",
    "float32 float64 int64 int32 int8 bool": "assign_value",
    "float32 float64 float16 bfloat16 int64 int32": (
        "abs arange_tensor clip elementwise_pow eye index_add index_select isfinite max maximum minimum pow "
        "remainder square where"
    ),
    "float32 float64 float16 bfloat16 int64 int32 int8": "matmul",
    "float32 float64 float16 bfloat16 int64 int32 bool": "multiply tile tril",
    "float32 float64 float16 bfloat16 int64 int32 int16": "add subtract",
    "float32 float64 float16 bfloat16 int64 int32 int16 int8 bool": "logical_and logical_or",
    "float32 float64 float16 bfloat16 int64 int32 int8 uint8 bool": "split_with_num",
    "float32 float64 float16 bfloat16 int64 int32 int16 int8 uint8": "sign",
    "float32 float64 float16 bfloat16 int64 int32 int16 int8 uint8 bool": (
        "assign cast concat contiguous divide empty fill full gather greater_equal greater_than less_equal "
        "less_than not_equal scale set_value_with_tensor split stack strided_copy sum"
    ),
}
GPU_KERNELS = {kernel: dtypes.split() for dtypes, kernels in _BY_DTYPES.items() for kernel in kernels.split()}


@contextlib.contextmanager
def only_gpu_kernels():
    """Fails if the package launches another in the block. On a card Paddle would raise, or use the CPU silently."""
    if not counters.ACTIVE:
        yield
        return
    plain_arithmetic, before = Device.plain_arithmetic, counters.totals()

    @contextlib.contextmanager
    def watched(device):
        with plain_arithmetic(device), counters.kernels_watched():
            yield

    with mock.patch.object(Device, "plain_arithmetic", watched):
        yield
    launched = (name.split(".") for name in counters.Counts(counters.totals() - before).under("watched"))
    unknown = [(kernel, dtype) for kernel, dtype in launched if dtype not in GPU_KERNELS.get(kernel, ())]
    assert not unknown, f"A CUDA build may lack {unknown}. Look in its registry, and add them to GPU_KERNELS."
