"""Half-precision products on CPU, as tensor cores do them: fp32 accumulation, and one rounding of the result."""

import contextlib
from unittest import mock

import paddle

HALF = (paddle.float16, paddle.bfloat16)


def _rounded(function):
    def call(*tensors, **options):
        if tensors[0].dtype not in HALF:
            return function(*tensors, **options)
        assert len({tensor.dtype for tensor in tensors}) == 1, "A GPU would refuse mixed dtypes."
        return function(*(tensor.astype("float32") for tensor in tensors), **options).astype(tensors[0].dtype)

    return call


@contextlib.contextmanager
def tensor_cores():
    """The "paddle" backend runs unchanged, and defaults to fp16 as it does on a recent GPU."""
    with (
        mock.patch("paddle_muon.backends.paddle_ops._product_dtypes", lambda: ("float16", "float32", "bfloat16")),
        mock.patch("paddle.matmul", _rounded(paddle.matmul)),
        mock.patch("paddle.baddbmm", _rounded(paddle.baddbmm)),
        mock.patch("paddle.Tensor.__add__", _rounded(paddle.Tensor.__add__)),
    ):
        yield
