"""Small tools that the tests share."""

from unittest import mock

import numpy as np
import paddle
from paddle.base.framework import EagerParamBase

from paddle_muon import Muon

IDENTITY_GAIN = 0.76544  # What five "simple" steps make of the 4 x 4 identity.
I4 = np.eye(4, dtype=np.float32)


def randn(*shape, seed=0):
    return np.array(np.random.default_rng([seed, *shape]).standard_normal(shape), np.float32)


def parameter(values, dtype="float32"):
    return EagerParamBase.from_tensor(paddle.to_tensor(np.asarray(values, np.float32)).astype(dtype))


def values(tensor):
    return tensor.detach().astype("float32").numpy().astype(np.float64)


def set_grad(param, grad):
    """As a backward pass would leave it: in `main_grad` if the parameter has that attribute."""
    tensor = paddle.to_tensor(np.asarray(grad, np.float32))
    if hasattr(param, "main_grad"):
        param.main_grad = tensor
    else:
        param.grad = tensor.astype(param.dtype)


def step(optimizer, params, grads):
    """Returns each parameter's change."""
    before = [values(param) for param in params]
    for param, grad in zip(params, grads):
        if grad is not None:
            set_grad(param, grad)
    optimizer.step()
    optimizer.clear_grad(set_to_zero=False)
    return [values(param) - old for param, old in zip(params, before)]


def unit_muon(params, learning_rate=1.0, **options):
    """Scale 1 on square blocks, no decay, and the "simple" schedule."""
    unit = {"ns_coeff_type": "simple", "muon_version": 1, "muon_extra_scale_factor": 1, "weight_decay": 0}
    return Muon(learning_rate, params, **{"muon_exclude_patterns": [], **unit, **options})


def tensors_of(optimizer):
    """A copy of the state's tensors."""
    return {key: values(value) for key, value in optimizer.state_dict().items() if isinstance(value, paddle.Tensor)}


def assert_same(got, want):
    assert got.keys() == want.keys()
    for key in want:
        np.testing.assert_array_equal(got[key], want[key], err_msg=key)


def working_scaler(scale=1024.0):
    """Paddle turns GradScaler off on CPU, where a test with it would prove nothing."""
    with mock.patch("paddle.amp.grad_scaler._dygraph_tracer"):
        scaler = paddle.amp.GradScaler(init_loss_scaling=scale, decr_every_n_nan_or_inf=1)
    paddle.amp.grad_scaler.amp_global_state().amp_dtype = "float16"
    scaler._scale = scaler._scale.reshape([])
    assert scaler.is_enable()
    return scaler
