"""Tensor parallelism equals one process."""

from unittest import mock

import numpy as np
import paddle
import paddle.distributed as dist
import paddle.nn.functional as F
import pytest
from helpers import parameter, randn, set_grad, step, unit_muon, values
from paddle import nn
from paddle.distributed import fleet
from paddle.distributed.fleet import meta_parallel
from ranks import BACKENDS, alone_state, configure
from reference import AdamWReference, MuonReference, newton_schulz, relative_error
from registry import case
from simulated_device.counters import counted
from tensor_cases import TENSOR_CASES, layer_for, local, shard_of

from paddle_muon import FFNInfo, Muon, MuonParamInfo, QKVInfo

BOTH = ("tensor2", "tensor2-sharding2")
REFINEMENTS = {
    "plain": ({}, {}),
    "normuon": ({"normuon_beta": 0.9}, {"normuon_beta": 0.9}),
    "cautious": ({"weight_decay_mode": "cautious"}, {"cautious": True}),
    "hyperball": ({}, {"hyperball": True}),
    "like_adamw": ({"update_size": "like_adamw", "normuon_beta": 0.9}, {"sized": True, "normuon_beta": 0.9}),
}


@case(*BOTH, backend=BACKENDS, refinement=list(REFINEMENTS))
def every_layout_matches_the_reference_on_the_whole_tensor(context, backend, refinement):
    rank, (ours, theirs) = context.hcg.get_model_parallel_rank(), REFINEMENTS[refinement]
    names = list(TENSOR_CASES)
    for name in names if refinement == "plain" or context.shards == 1 else names[-11:]:
        layout = TENSOR_CASES[name][0]
        weight, bias = randn(*layout.shape), randn(layout.shape[-1])
        layer, options = layer_for(name, weight, bias, rank)
        if refinement == "hyperball":
            declared = {"weight": MuonParamInfo(layout=layout.info, use_hyperball=True)}
            options["muon_param_info_map"] = declared | {"bias": MuonParamInfo(False, use_hyperball=True)}
        optimizer = context.shard(
            Muon(0.05, backend=backend, weight_decay=0.5, ns_matmul_dtype="float32", **options, **ours)
        )
        adamw = {key: value for key, value in theirs.items() if key not in ("normuon_beta", "sized")}
        references = [
            MuonReference(weight, layout.blocks, decay=0.5, **theirs),
            AdamWReference(bias, decay=0.5, **adamw),
        ]
        params = [layer.weight, layer.bias]
        for number in range(2):
            grads = [
                [randn(*r.weight.shape, seed=1 + 2 * number + replica) for replica in range(context.replicas)]
                for r in references
            ]
            changes = step(optimizer, params, [local(name, g[context.replica], p, rank) for g, p in zip(grads, params)])
            for change, reference, grad, param in zip(changes, references, grads, params):
                want = local(name, reference.step(np.mean(grad, 0), 0.05), param, rank)
                assert relative_error(change, want) < 1e-4, (name, param.shape)


@case("tensor2", axis=[0, 1], wrapped=[False, True])
def a_shard_is_not_taken_for_the_matrix(context, axis, wrapped):
    weight = shard_of(np.zeros((4, 4)), axis, [0, 1])
    optimizer = fleet.distributed_optimizer(unit_muon([weight])) if wrapped else unit_muon([weight])
    (change,) = step(optimizer, [weight], [np.ones(weight.shape)])
    np.testing.assert_allclose(-change, 0.17411, atol=1e-4)


@case("tensor2", on="simulated")
def heads_need_no_traffic_and_ranks_take_different_matrices(context):
    weights = [shard_of(np.zeros((8, 24)), 1, range(12)) for _ in range(2)]
    by_head = {weight.name: QKVInfo(4, order="grouped", mode="per_head") for weight in weights}
    for declared, collectives in ((by_head, {"all_reduce": 1}), (None, {"all_to_all": 2, "all_reduce": 3})):
        optimizer = unit_muon(weights, muon_param_info_map=declared, on_nonfinite="ignore", ns_method="standard")
        step(optimizer, weights, [randn(8, 12)] * 2)
        with counted() as counts:
            step(optimizer, weights, [randn(8, 12)] * 2)
        assert counts.under("collectives") == collectives  # One all-reduce is for the gradient norm.
    assert counts["bytes.collectives.all_to_all"] == 2 * 4 * 2 * 8 * 12
    assert counts["flops"] == (20 * 3 + 10) * 8**3  # Of one whole matrix.


@case("tensor2", "tensor3", backend=BACKENDS, axis=[0, 1])
def any_number_of_blocks_is_shared_out(context, backend, axis):
    rank = context.hcg.get_model_parallel_rank()
    mine = np.arange(12).reshape(context.size, -1)[rank]
    for count in (1, 2, 4, 7):
        grads = randn(count, *((12, 20), (20, 12))[axis])
        weights = [shard_of(0 * grad, axis, mine) for grad in grads]
        optimizer = unit_muon(weights, backend=backend, muon_version=3, muon_extra_scale_factor=20**-0.5)
        for change, grad in zip(step(optimizer, weights, [grad.take(mine, axis) for grad in grads]), grads):
            assert relative_error(-change, newton_schulz(grad, "simple").take(mine, axis)) < 1e-4


@case("tensor2", on="cpu")
def peers_with_different_thread_counts_make_the_same_collectives(context):
    rank, grads = context.hcg.get_model_parallel_rank(), randn(6, 256, 256)
    mine = np.arange(128 * rank, 128 * rank + 128)
    weights = [shard_of(np.zeros((256, 256)), 1, mine) for _ in grads]
    with mock.patch("paddle_muon.backends.blas.thread_count", lambda: 1 + 2 * rank):
        changes = step(unit_muon(weights, on_nonfinite="ignore"), weights, list(grads[..., mine]))
    for change, grad in zip(changes, grads):
        assert relative_error(-change, newton_schulz(grad, "simple")[:, mine]) < 1e-2


@case("tensor2")
def hyperball_sees_a_block_whole_when_it_looks_for_zeros(context):
    half_zeros = np.repeat([[0.0, 1.0]], 4, 0)
    weight, zeros = shard_of(half_zeros, 1, [context.rank]), shard_of(0 * half_zeros, 1, [context.rank])
    unit_muon([weight], muon_param_info_map={weight.name: MuonParamInfo(use_hyperball=True)})
    with pytest.raises(ValueError, match="block of zeros"):
        unit_muon([zeros], muon_param_info_map={zeros.name: MuonParamInfo(use_hyperball=True)})


@case("tensor2")
def what_cannot_be_shared_is_refused(context):
    weight = shard_of(np.ones((40, 16)), 1, range(8))
    for info, options, message in [
        (QKVInfo(2, 1, order="grouped"), {}, "16 columns.* among 2 tensor-parallel ranks: kv_head_num is 1"),
        (MuonParamInfo(split_concat_func=lambda m, f: f(m)), {}, "split by tensor parallelism"),
        (FFNInfo(), {"ns_method": "mud", "muon_ffn_split": False}, "depends on the order"),
    ]:
        with pytest.raises(ValueError, match=message):
            unit_muon([weight], muon_param_info_map={weight.name: info}, **options)
    with pytest.raises(ValueError, match="across its groups or experts"):
        flattened = shard_of(np.ones((8, 4)), 0, range(4))
        unit_muon([flattened], muon_param_info_map={flattened.name: MuonParamInfo(num_experts=2)})
    del weight.split_axis
    with pytest.raises(ValueError, match="no split_axis"):
        unit_muon([weight])


class Layer(nn.Layer):
    """Attention with four heads and a SwiGLU, from fleet's own layers or from plain ones."""

    def __init__(self, parallel, seed=0):
        super().__init__()
        degree, rank = (2, fleet.get_hybrid_communicate_group().get_model_parallel_rank()) if parallel else (1, 0)
        self.shares = {}
        for name, shape, parts in (
            ("qkv", (8, 24), 3),
            ("out", (8, 8), 0),
            ("gate_up", (8, 20), 2),
            ("down", (10, 8), 0),
        ):
            if not parallel:
                layer = nn.Linear(*shape)
            elif parts:
                layer = meta_parallel.ColumnParallelLinear(*shape, has_bias=True, gather_output=False)
            else:
                layer = meta_parallel.RowParallelLinear(*shape, has_bias=True, input_is_parallel=True)
            indices = np.arange(shape[1 if parts else 0]).reshape(parts or 1, degree, -1)[:, rank].ravel()
            self.shares[f"{name}.weight"] = (slice(None), indices) if parts else indices
            self.shares[f"{name}.bias"] = indices if parts else slice(None)
            layer.weight.set_value(np.ascontiguousarray(randn(*shape, seed=seed)[self.shares[f"{name}.weight"]]) * 0.3)
            setattr(self, name, layer)

    def forward(self, x):
        q, k, v = self.qkv(x).reshape([x.shape[0], 3, -1, 2]).transpose([1, 2, 0, 3]).unbind()
        heads = F.softmax(paddle.matmul(q, k, transpose_y=True)) @ v
        x = x + self.out(heads.transpose([1, 0, 2]).reshape([x.shape[0], -1]))
        gate, up = paddle.chunk(self.gate_up(x), 2, -1)
        return x + self.down(F.silu(gate) * up)


def layer_muon(model, **options):
    layouts = {"qkv": QKVInfo(4, order="concatenated"), "gate_up": FFNInfo()}
    options = {"grad_clip": nn.ClipGradByGlobalNorm(0.1), "adam_epsilon": 1e-4, "ns_matmul_dtype": "float32"} | options
    return Muon(0.02, model=model, muon_param_info_map=layouts, **options)


@case(*BOTH, way=["sharded", "overlapped", "sharded gradients", "bare", "even"], clip=["global", "tensor"])
def fleets_layers_match_one_process(context, way, clip):
    configure(context, way)
    model, twin = Layer(True), Layer(False)
    options = {} if clip == "global" else {"grad_clip": nn.ClipGradByNorm(0.02)}
    wrap = fleet.distributed_optimizer if way == "bare" else context.shard
    wrapped = fleet.distributed_model(model)
    optimizer, alone = wrap(layer_muon(wrapped, **options)), layer_muon(twin, **options)
    before = {name: values(param) for name, param in twin.named_parameters()}
    for number in range(3):
        for replica in range(context.replicas):
            x = paddle.to_tensor(randn(64, 8, seed=10 * number + replica))
            (twin(x).square().mean() / context.replicas).backward()
            if replica == context.replica:
                wrapped(x).square().mean().backward()
        for each in (optimizer, alone):
            each.step()
            each.clear_grad()
    for (name, param), whole in zip(model.named_parameters(), twin.parameters()):
        share = model.shares[name]
        assert relative_error(values(param) - before[name][share], (values(whole) - before[name])[share]) < 1e-3, name


@case("tensor2-sharding2")
def the_global_norm_counts_each_tensor_once(context):
    own_group = [dist.new_group([rank]) for rank in range(context.size)][context.rank]
    replicated, split, experts = (
        parameter(np.zeros((2, 2))),
        shard_of(np.zeros((2, 2)), 1, [0]),
        parameter(np.zeros((2, 1, 2))),
    )
    experts.color = {"color": "experts", "group": own_group}
    params = [replicated, split, experts]
    optimizer = context.shard(unit_muon(params, grad_clip=nn.ClipGradByGlobalNorm(1.0), adam_beta1=0.95))
    entries = [3 / 2, 4 / 2, 12 / 8**0.5]  # Norms 3, 4 and 12 over all ranks.
    for param, entry in zip(params, entries):
        set_grad(param, np.full(param.shape, entry))
    optimizer.step()
    moments = {key: part for (key, slot), part in alone_state(optimizer).items() if slot == "moment1"}
    assert moments
    for key, moment in moments.items():
        np.testing.assert_allclose(moment, 0.05 * entries[int(key[-1])] / 13, rtol=1e-5)


@case("tensor2", backend=BACKENDS, axis=[0, 1], hyperball=[False, True])
def a_block_is_idle_only_if_it_has_no_gradient_on_any_rank(context, backend, axis, hyperball):
    mine, start = np.arange(6).reshape(2, 3)[context.rank], randn(3, 6, 6) * 0.01
    weights = [shard_of(each, axis, mine) for each in start]
    declared = {weight.name: MuonParamInfo(use_hyperball=hyperball) for weight in weights}
    optimizer = Muon(0.05, weights, momentum=0.5, muon_param_info_map=declared, backend=backend)
    references = [MuonReference(each, momentum=0.5, hyperball=hyperball) for each in start]
    first, second = randn(3, 6, 6, seed=1) * np.float32(1e-9), randn(3, 6, 6, seed=2) * np.float32(1e-9)
    second[0] = 0
    np.moveaxis(second[1], axis, 0)[:3] = 0  # The first rank's shard.
    for grads in (first, second):
        changes = step(optimizer, weights, [grad.take(mine, axis) for grad in grads])
        for change, reference, grad in zip(changes, references, grads):
            want = reference.step(grad, 0.05).take(mine, axis)
            np.testing.assert_allclose(change, want, atol=2e-3 * np.abs(want).max() + 1e-8)


@case("tensor2", on="simulated", default_products=True)
def only_the_direction_travels_and_in_the_dtype_of_the_products(context):
    weights = [shard_of(np.zeros((8, 24)), 1, range(12)) for _ in range(2)]
    optimizer = unit_muon(weights, ns_matmul_dtype="float16")
    step(optimizer, weights, [randn(8, 12)] * 2)
    with counted() as counts:
        step(optimizer, weights, [randn(8, 12)] * 2)
    assert counts["bytes.collectives.all_to_all"] == 2 * 2 * 2 * 8 * 12  # There and back, at two bytes.
