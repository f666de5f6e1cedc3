"""The refinements and the self-check, sharded."""

from unittest import mock

import numpy as np
import paddle
from helpers import assert_same, randn, set_grad, values
from paddle import nn
from ranks import BACKENDS, alone_state, whole_state
from reference import relative_error
from registry import case
from tensor_cases import TENSOR_CASES, layer_for, local

from paddle_muon import Muon, MuonParamInfo, QKClip, QKVInfo, load_checkpoint, save_checkpoint


@case("sharding2", refinement=["normuon", "cautious", "hyperball", "qk_clip", "like_adamw"], backend=BACKENDS)
def a_refinement_matches_one_process_through_a_resume(context, refinement, backend):
    def build(wrap, **options):
        model = nn.Sequential(nn.Embedding(30, 8), nn.Linear(8, 24), nn.Linear(24, 8))
        model.experts = model.create_parameter([3, 4, 6])
        for number, param in enumerate(model.parameters()):
            param.set_value(randn(*param.shape, seed=number))
            param.main_grad = None
        model.to(dtype="bfloat16")
        ball = refinement == "hyperball"
        declared = {
            "1.weight": MuonParamInfo(layout=QKVInfo(4, order="grouped"), use_hyperball=ball),
            "experts|2.weight": MuonParamInfo(use_hyperball=ball),
            "0.weight|bias": MuonParamInfo(False, use_hyperball=ball),
        }
        options |= {"normuon": {"normuon_beta": 0.9}, "cautious": {"weight_decay_mode": "cautious"}}.get(refinement, {})
        options["update_size"] = "like_adamw" if refinement == "like_adamw" else "fixed"
        optimizer = wrap(
            Muon(
                0.05,
                model=model,
                muon_param_info_map=declared,
                weight_decay=1.0,
                backend=backend,
                ns_matmul_dtype="float32",
                **options,
            )
        )
        return model, optimizer, QKClip(optimizer).watch(model[1].weight) if refinement == "qk_clip" else lambda _: None

    def train(run, steps, ranks):
        model, optimizer, report = run
        for number in steps:
            for rank in ranks:
                report(paddle.to_tensor(np.abs(randn(4, seed=2 * number + rank)) * 200))
            for param in model.parameters():
                set_grad(param, np.mean([randn(*param.shape, seed=10 + 2 * number + rank) for rank in ranks], 0))
            optimizer.step()

    alone, first, resumed = (
        build(lambda muon: muon),
        build(context.shard),
        build(context.shard, offload="disk", offload_dir=context.directory),
    )
    before = alone_state(alone[1])
    with mock.patch("paddle.distributed.get_world_size", lambda: 1):  # The twin is not a data-parallel replica.
        train(alone, range(4), [0, 1])
    train(first, range(2), [context.rank])
    save_checkpoint(context.directory / f"{refinement}-{backend}", *first[:2])
    load_checkpoint(context.directory / f"{refinement}-{backend}", *resumed[:2])
    for run in (first, resumed):
        train(run, range(2, 4), [context.rank])
    state = whole_state(context, resumed[1])
    assert_same(state, whole_state(context, first[1]))
    context.assert_identical(resumed[0].parameters())
    for key, want in alone_state(alone[1]).items():
        assert relative_error(state[key] - before[key], want - before[key]) < 1e-4, key


@case("tensor2-sharding2")
def qk_clip_scales_each_tensor_ranks_own_heads(context):
    name, rank = "qkv-concatenated-None-v3-qkv_sep", context.hcg.get_model_parallel_rank()
    shape = TENSOR_CASES[name][0].shape
    layer, options = layer_for(name, np.ones(shape), np.ones(shape[1]), rank)
    optimizer = context.shard(Muon(0.0, **options))
    logits = np.array([[400, 50, 100, 1000], [10, 200, 100, 500]], np.float32)
    QKClip(optimizer).watch(layer.weight)(paddle.to_tensor(logits[context.replica, 2 * rank : 2 * rank + 2]))
    optimizer.step()
    want = local(name, np.repeat([0.25, 0.5, 1, 0.1, 1, 1, 1, 1], 3), layer.bias, rank)
    np.testing.assert_allclose([values(layer.bias), values(layer.weight)[0]], [want, want], rtol=1e-5)
