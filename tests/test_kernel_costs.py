"""What a GPU would feel in a step on the Triton kernels: their launches, and Paddle's operators around them."""

import math
from unittest import mock

import pytest
from helpers import parameter, randn, set_grad
from paddle import nn
from simulated_device.counters import counted

from paddle_muon import Muon

pytestmark = [pytest.mark.kernels, pytest.mark.default_products]

# The arguments that a kernel reads or writes whole, once for each time. The others have a number for a tile or a block.
PASSES = {
    "measure_many": ["x"],
    "measure": ["x"],
    "overlap": ["x", "update"],
    "inverse_norms": [],
    "product": [],
    "checksum": ["x"],
    "copy_many": ["targets", "source"],
    "advance": ["grad", "moment", "moment", "direction"],
    "rescale": ["x", "out"],
    "descend": ["weight", "weight", "rounded", "update"],
    "add_identity": ["z", "out"],
    "decode_int8": ["values", "integers"],
    "encode_int8": ["values", "integers", "integers"],
    "decode_remainders": ["master", "weight", "remainder"],
    "encode_remainders": ["master", "weight", "remainder"],
}


def count_step(shapes, **options):
    """The launches, and the bytes for each element outside the products. No kernel runs."""
    params, launches = [parameter(randn(*shape), "bfloat16") for shape in shapes], []
    for param in params:
        param.main_grad = None
        set_grad(param, randn(*param.shape))

    def launch(_, kernel, programs, *arguments, **options):
        name, given = kernel.fn.__name__, dict(zip(kernel.arg_names, arguments))
        pointers = [given[key] for key in PASSES[name] if given[key] is not None]
        launches.append(programs * 2048 * sum(pointer.dtype.itemsize for pointer in pointers))
        if name in ("measure_many", "checksum"):  # The step reads these.
            results.append(arguments[1].array.zero_())

    results = []
    with (
        mock.patch("paddle_muon.backends.triton.trial.problem", return_value=None),
        mock.patch("paddle_muon.backends.triton.backend.TritonBackend.problem_with", return_value=None),
        mock.patch("paddle_muon.backends.triton.launch.Launcher.__call__", launch),
    ):
        clip = nn.ClipGradByGlobalNorm(1.0)
        optimizer = Muon(0.01, params, backend="triton", grad_clip=clip, muon_exclude_patterns=[], **options)
        optimizer.step()
        launches.clear()
        with counted() as counts:
            optimizer.step()
    assert (counts["syncs"], counts["copies.to_device"]) == (1, 0)
    return counts.launches + len(launches), (counts["bytes"] + sum(launches)) / sum(map(math.prod, shapes))


@pytest.mark.parametrize(
    ("options", "most"),
    [
        ({}, 45),
        ({"update_size": "like_adamw"}, 48),
        ({"momentum_dtype": "bfloat16"}, 41),
        ({"momentum_dtype": "int8", "compact_master": True}, 80),
    ],
)
def test_the_bytes_moved_for_each_element_outside_products(options, most):
    assert 38 <= count_step([(16, 4096)] * 3, **options)[1] <= most


@pytest.mark.parametrize(
    "options", [{}, {"update_size": "like_adamw", "normuon_beta": 0.9}], ids=["default", "refined"]
)
@pytest.mark.parametrize("layer", [[(16, 4096)], [(16, 32), (32,)]], ids=["large", "small"])
def test_launches_do_not_grow_with_the_tensors_in_a_batch(layer, options):
    assert count_step(layer * 2, **options)[0] == count_step(layer * 9, **options)[0]
