"""Small tools that the tests share."""

import contextlib
import gc
import itertools
import logging
import os
import re
from pathlib import Path
from unittest import mock

import numpy as np
import paddle
import safetensors
from frozen_runs import AFTER
from gpu_kernels import only_gpu_kernels
from paddle.base.framework import EagerParamBase
from simulated_device import counters

from paddle_muon import Muon
from paddle_muon._paddle import amp
from paddle_muon.core.device import Device
from paddle_muon.state.manager import find_state

ON_CARD = paddle.get_device() != "cpu"
RUNS_HERE = {"cpu": not ON_CARD, "card": ON_CARD, "simulated": counters.ACTIVE}
RUNS_HERE["kernels"] = counters.ACTIVE and os.environ.get("SIMULATED_DEVICE_TRITON") == "interpreted"
RELEASES = [Path(__file__).parent / "samples/5f048f8"]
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


def masters_of(optimizer):
    """Under their keys in a state dict, those that the next step would start from: with any edits of the weights."""
    found = {}
    with find_state(optimizer).saving() as state:
        for part in state.slices_with_edits():
            if part.slot.name == "master":
                found.setdefault(part.spec, []).append(values(part.values))
    return {f"{state.parameters.keys[s]}.w_0": np.concatenate(parts).reshape(s.shape) for s, parts in found.items()}


def assert_same(got, want):
    assert got.keys() == want.keys()
    for key in want:
        np.testing.assert_array_equal(got[key], want[key], err_msg=key)


def assert_frozen_results(run, directory):
    """Takes the steps that followed the save in `directory`, and compares this rank's weights and state."""
    run.train(AFTER)
    got = run.weights() | tensors_of(run.optimizer)
    want = np.load(directory / f"later-rank{paddle.distributed.get_rank()}.npz")
    assert got.keys() == set(want)
    for key, value in got.items():
        rounded = key in run.weights() and f"{key}.w_0" in got  # It may round the other way; its master may not.
        np.testing.assert_allclose(value, want[key], rtol=2**-7 if rounded else 1e-4, atol=1e-6, err_msg=key)


def read_exported(path):
    """A safetensors file's tensors in float64, read by that library alone."""
    kinds, found = {"F32": "<f4", "BF16": "<u2", "I64": "<i8", "BOOL": "?"}, {}
    for name, tensor in safetensors.deserialize(path.read_bytes()):
        array = np.frombuffer(tensor["data"], kinds[tensor["dtype"]])
        array = (array.astype(np.uint32) << 16).view(np.float32) if tensor["dtype"] == "BF16" else array
        found[name] = array.astype(np.float64).reshape(tensor["shape"])
    return found


def cut_short(owner, name, calls_before, action):
    """Patches a function so that `action` comes before one of its calls."""
    real, calls = getattr(owner, name), itertools.count()

    def function(*arguments, **options):
        if next(calls) == calls_before:
            action()
        return real(*arguments, **options)

    return mock.patch.object(owner, name, function)


def allocation_bytes(tensor):
    """What `numpy()` copies, and so `paddle.save`."""
    return tensor._holder_size()


def live_objects():
    gc.collect()
    return len(gc.get_objects())


def make_scaler(scale=1024.0):
    """For a card: Paddle turns GradScaler off on CPU."""
    scaler = paddle.amp.GradScaler(init_loss_scaling=scale, decr_every_n_nan_or_inf=1)
    scaler._scale = scaler._scale.reshape([])  # Otherwise Paddle 3.3 raises under NumPy 2.4 when it lowers the scale.
    paddle.amp.grad_scaler.amp_global_state().amp_dtype = "float16"  # As auto_cast leaves it.
    assert scaler.is_enable()
    return scaler


@contextlib.contextmanager
def isolated():
    """Around each test. It fails one that a card would not pass, and undoes what Paddle's AMP records."""
    with counters.no_races(), only_gpu_kernels(), amp.amp_settings_kept():
        yield


@contextlib.contextmanager
def fp32_products():
    """Makes float32 the default on a card too, so that tests can hold it to the CPU's tolerances."""
    device = Device.default()
    with mock.patch.object(device, "product_dtypes", tuple(sorted(device.product_dtypes, key="float32".__ne__))):
        yield


@contextlib.contextmanager
def notices():
    """Gives a list of what the package logs in the block, at WARNING or above."""
    heard, handler = [], logging.Handler(logging.WARNING)
    handler.emit = lambda record: heard.append(record.getMessage())
    logging.getLogger("paddle_muon").addHandler(handler)
    try:
        yield heard
    finally:
        logging.getLogger("paddle_muon").removeHandler(handler)


@contextlib.contextmanager
def noticed(pattern):
    with notices() as heard:
        yield heard
    assert any(re.search(pattern, message) for message in heard), (pattern, heard)


@contextlib.contextmanager
def no_notices(pattern=""):
    with notices() as heard:
        yield
    assert [message for message in heard if re.search(pattern, message)] == [], heard
