"""Sharded training equals one process."""

import numpy as np
import paddle
import pytest
from helpers import randn, set_grad, values
from layout_cases import CASES
from paddle import nn
from paddle.distributed import fleet
from paddle.distributed.fleet.utils.mix_precision_utils import MixPrecisionOptimizer
from ranks import BACKENDS, alone_state, copy_into, make_model, make_muon, masters, whole_state
from reference import MuonReference, relative_error
from registry import case
from twins import TWINS, changes

from paddle_muon import Muon, MuonShardingOptimizer
from paddle_muon._paddle.optimizers import wrapped_optimizers

ALL = ("sharding2", "sharding3", "sharding4", "data2-sharding2")


def assert_parity(context, dtype="bfloat16", main_grad=True, micro_batches=1, wrap=None, tolerance=1e-3, **options):
    """Each step starts from identical weights and state, because orthogonalising amplifies bf16 rounding."""
    model, twin = make_model(dtype, main_grad), make_model(dtype, main_grad)
    optimizer, alone = (wrap or context.shard)(make_muon(model, **options)), make_muon(twin, **options)
    for step in range(3):
        state = whole_state(context, optimizer)
        copy_into(twin, alone, model, state)
        before = masters(model, state)
        for micro in range(micro_batches):
            model((step, context.replica, micro)).backward()
            for replica in range(context.replicas):
                twin((step, replica, micro)).backward()
        for param in twin.parameters():
            grad = param.main_grad if main_grad else param.grad
            paddle.assign((grad.astype("float32") / context.replicas).astype(grad.dtype), grad)
        for each in (optimizer, alone):
            each.step()
            each.clear_grad(set_to_zero=step != 1)
        state, wanted = whole_state(context, optimizer), alone_state(alone)
        got, want = masters(model, state), masters(twin, wanted)
        context.assert_identical(model.parameters())
        assert state.keys() == wanted.keys()
        for name in want:
            assert relative_error(got[name] - before[name], want[name] - before[name]) < tolerance, (step, name)
            assert relative_error(state[name, "moment1"], wanted[name, "moment1"]) < tolerance / 10, (step, name)
        for param, master in zip(model.parameters(), got.values()):
            assert param.dtype == getattr(paddle, dtype)
            np.testing.assert_array_equal(
                values(param).ravel(), values(paddle.to_tensor(master, "float32").astype(dtype))
            )
    return optimizer, alone


def state_size(optimizer):
    return sum(int(v.size) for v in optimizer.state_dict().values() if isinstance(v, paddle.Tensor))


# Together they use every value of every option.
COMBINATIONS = {
    "simple": ("per_head", True),
    "quintic": ("per_head", False),
    "polar_express": ("qkv_sep", True),
    "aol": ("full", False),
}


@case("sharding2", "sharding3", "data2-sharding2", preset=list(COMBINATIONS))
def matches_one_process(context, preset):
    mode, ffn = COMBINATIONS[preset]
    for backend in BACKENDS:
        options = {"muon_qkv_update_mode": mode, "muon_ffn_split": ffn, "ns_coeff_type": preset, "backend": backend}
        optimizer, alone = assert_parity(context, **options)
        wrappers = [type(link).__name__ for link in wrapped_optimizers(optimizer)]
        assert wrappers == ["HybridParallelOptimizer", "MuonShardingOptimizer", "Muon"]
        assert state_size(optimizer) == pytest.approx(state_size(alone) / context.shards, rel=0.02)


@case(*ALL, backend=BACKENDS)
def plain_fp32_gradients_accumulate(context, backend):
    assert_parity(context, "float32", main_grad=False, micro_batches=2, backend=backend)


@case("sharding2", dtype=["bfloat16", "float16"])
def plain_half_gradients_are_reduced_in_fp32(context, dtype):
    model = nn.Linear(8, 6).to(dtype=dtype)
    optimizer = context.shard(Muon(model=model))
    for param in model.parameters():
        set_grad(param, np.full(param.shape, [256.0, 1.0][context.rank] * 128))  # No half type holds their sum.
    optimizer.step()
    state = whole_state(context, optimizer)
    np.testing.assert_allclose(state["weight", "moment1"], 0.05 * 128.5 * 128, rtol=1e-6)
    context.assert_identical(model.parameters())


@case("sharding3", "data2-sharding2", clip=["none", "norm", "value"])
def every_clip_sees_whole_tensors(context, clip):
    clips = {"none": None, "norm": nn.ClipGradByNorm(0.05), "value": nn.ClipGradByValue(0.01)}
    assert_parity(context, grad_clip=clips[clip], backend="paddle", muon_max_group_bytes=400)


@case("sharding2", order=["mixed inside", "mixed between", "mixed outside", "unwrapped"])
def every_order_of_wrappers_shards_once(context, order):
    wraps = {
        "mixed inside": lambda muon: context.shard(MixPrecisionOptimizer(muon)),
        "mixed between": lambda muon: fleet.distributed_optimizer(MixPrecisionOptimizer(MuonShardingOptimizer(muon))),
        "mixed outside": lambda muon: MixPrecisionOptimizer(MuonShardingOptimizer(muon)),
        "unwrapped": MuonShardingOptimizer,
    }
    optimizer, _ = assert_parity(context, wrap=wraps[order])
    assert [type(link).__name__ for link in wrapped_optimizers(optimizer) if "Sharding" in type(link).__name__] == [
        "MuonShardingOptimizer"
    ]


@case("sharding2")
def adamw_in_the_same_process_keeps_paddles_sharder(context):
    context.shard(make_muon(make_model()))
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    optimizer = fleet.distributed_optimizer(
        paddle.optimizer.AdamW(0.1, parameters=model.parameters(), weight_decay=0.0)
    )
    assert [type(link).__name__ for link in wrapped_optimizers(optimizer)][1:] == ["DygraphShardingOptimizer", "AdamW"]
    before = values(model[0].weight)
    for param in model.parameters():
        set_grad(param, np.full(param.shape, [3.0, -1.0][context.rank]))
    optimizer.step()
    np.testing.assert_allclose(before - values(model[0].weight), 0.1, rtol=1e-4)


@case("sharding2", "sharding3", backend=BACKENDS)
def every_layout_matches_the_reference(context, backend):
    for name, layout in CASES.items():
        model, options = layout.build()
        optimizer = context.shard(Muon(0.05, backend=backend, ns_matmul_dtype="float32", **options))
        reference = MuonReference(values(model.weight), layout.blocks)
        for step in range(2):
            grads = [randn(*layout.shape, seed=10 * step + rank) for rank in range(context.size)]
            before = values(model.weight)
            set_grad(model.weight, grads[context.rank])
            optimizer.step()
            assert relative_error(values(model.weight) - before, reference.step(np.mean(grads, 0), 0.05)) < 1e-4, name


@case("sharding2", backend=BACKENDS)
def every_fused_model_trains_like_its_unfused_twin(context, backend):
    def make(**options):
        return context.shard(Muon(0.01, backend=backend, ns_matmul_dtype="float32", infer_layouts=False, **options))

    for twin in TWINS:
        for unfused, right, wrong in zip(*(changes(twin, way, make, context.rank) for way in (None, "right", "wrong"))):
            assert relative_error(right, unfused) < 1e-3, twin
            assert relative_error(wrong, unfused) > 0.1, twin
