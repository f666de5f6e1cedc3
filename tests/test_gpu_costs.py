"""What a GPU would feel in a step on the "paddle" backend, as the simulated device counts it."""

import math

import pytest
from helpers import parameter, randn, set_grad
from paddle import nn
from simulated_device.counters import counted

from paddle_muon import Muon, QKVInfo

pytestmark = [pytest.mark.simulated, pytest.mark.default_products]


def count_step(shapes, heads=None, dtype="float32", **options):
    params = [parameter(randn(*shape), dtype) for shape in shapes]
    for param in params:
        if dtype != "float32":
            param.main_grad = None
        set_grad(param, randn(*param.shape))
    layouts = {p.name: QKVInfo(heads, order="grouped", mode="per_head") for p in params if heads and p.shape[-1] == 96}
    optimizer = Muon(0.01, params, backend="paddle", muon_param_info_map=layouts, **options)
    optimizer.step()
    with counted() as counts:
        optimizer.step()
    return counts


LAYER = [(32, 96), (32, 32), (32, 128), (128, 32), (32,)]


@pytest.mark.parametrize("clip", [None, nn.ClipGradByGlobalNorm(1.0), nn.ClipGradByNorm(1.0), nn.ClipGradByValue(1.0)])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(("policy", "syncs"), [("skip", 1), ("raise", 1), ("ignore", 0)])
def test_a_step_waits_for_the_device_once_at_most(policy, syncs, dtype, clip):
    assert count_step(LAYER * 2, dtype=dtype, grad_clip=clip, on_nonfinite=policy)["syncs"] == syncs


def test_kernel_calls_follow_batches_and_not_layers_or_heads():
    few, many = count_step(LAYER * 2, heads=4), count_step(LAYER * 12, heads=16)
    assert 0 < few.products == many.products
    # What is left for each parameter: its gradient's norm, and the copy of its new weight.
    assert many.launches - few.launches <= 2 * 10 * len(LAYER)
    capped = count_step([(32, 32)] * 12, muon_max_group_bytes=4 * 4 * 32 * 32)
    assert capped.products == 3 * count_step([(32, 32)] * 12).products


@pytest.mark.parametrize("shape", [(64, 256), (256, 64)])
def test_a_four_to_one_block_takes_two_thirds_of_the_standard_flops(shape):
    standard = count_step([shape], ns_method="standard")["flops"]
    assert standard == (20 * 4 + 10) * 64**3
    assert count_step([shape])["flops"] <= 0.67 * standard


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    "shapes", [[(64, 64)] * 100, [(100, 64, 64)], [(500_000,)]], ids=["matrices", "experts", "adamw"]
)
def test_temporary_memory_is_bounded_by_the_group_size(shapes, dtype):
    limit = 8 * 4 * 64 * 64
    options = {"dtype": dtype, "grad_clip": nn.ClipGradByGlobalNorm(1.0), "muon_max_group_bytes": limit}
    assert count_step(shapes, **options)["temporary_bytes"] <= 10 * limit


@pytest.mark.parametrize(("shapes", "most"), [([(16, 65536)], 111), ([(65536, 16)], 111), ([(16, 16384)] * 4, 127)])
def test_the_bytes_moved_for_each_element_outside_products(shapes, most):
    """docs/performance.md has where they go."""
    counts = count_step(shapes, dtype="bfloat16", grad_clip=nn.ClipGradByGlobalNorm(1.0))
    assert counts["bytes"] / sum(map(math.prod, shapes)) <= most
