"""A plain Muon under Paddle's `group_sharded_parallel`, which runs only on cards."""

import numpy as np
import paddle
import paddle.distributed as dist
import paddle.nn.functional as F
import pytest
from helpers import assert_same, make_scaler, noticed, parameter, randn, step, tensors_of, values
from paddle import nn
from paddle.distributed.fleet.utils.mix_precision_utils import MixPrecisionLayer, MixPrecisionOptimizer
from paddle.distributed.sharding import group_sharded_parallel
from reference import MuonReference, relative_error
from registry import case
from simulated_device.counters import counted
from tensor_cases import TENSOR_CASES, layer_for, local

from paddle_muon import FFNInfo, Muon, MuonParamInfo, QKClip, QKVInfo, load_checkpoint, save_checkpoint
from paddle_muon.checkpoint import manifest
from paddle_muon.checkpoint.parts import PartReader
from paddle_muon.distributed.reshard import OWN_PART

LEVELS = ["os", "os_g", "p_g_os"]


class Experts(nn.Layer):
    def __init__(self):
        super().__init__()
        self.weight = self.create_parameter([3, 13, 11])

    def forward(self, x):
        return (x.unsqueeze(0) @ self.weight).tanh().sum(0)


class Model(nn.Layer):
    """No matrix divides evenly among two, three or four ranks, before or after Paddle pads it."""

    def __init__(self, dtype="float32", seed=0):
        super().__init__()
        self.embed, self.qkv, self.gate_up = nn.Embedding(23, 13), nn.Linear(13, 21), nn.Linear(21, 26)
        self.hidden = nn.LayerList([nn.Linear(13, 13) for _ in range(5)])
        self.experts, self.tiny, self.lm_head = Experts(), nn.Linear(11, 5), nn.Linear(5, 23)
        for number, param in enumerate(self.parameters()):
            param.set_value(randn(*param.shape, seed=seed + number) * 0.3)
        self.to(dtype=dtype)
        if dtype != "float32":
            MixPrecisionLayer(self, dtype)

    def forward(self, seed):
        ids = paddle.to_tensor(np.random.default_rng(seed).integers(23, size=129))
        gate, up = paddle.chunk(self.gate_up(self.qkv(self.embed(ids[:-1])).tanh()), 2, -1)
        x = F.silu(gate) * up
        for layer in self.hidden:
            x = x + layer(x).tanh()
        return F.cross_entropy(self.lm_head(self.tiny(self.experts(x))).astype("float32"), ids[1:])


def make_muon(model, hyperball=False, **options):
    layouts = {
        "qkv.weight": QKVInfo(1, order="concatenated"),
        "gate_up.weight": MuonParamInfo(layout=FFNInfo(), use_hyperball=hyperball),
    }
    layouts |= {"embed.weight": MuonParamInfo(False, use_hyperball=hyperball)}
    defaults = {"grad_clip": nn.ClipGradByGlobalNorm(0.1), "weight_decay": 0.1, "adam_epsilon": 1e-4}
    return Muon(0.02, model=model, muon_param_info_map=layouts, **defaults | options)


def wrap(context, model, muon, level, **options):
    groups = {"group": context.hcg.get_sharding_parallel_group(), "dp_group": context.hcg.get_data_parallel_group()}
    optimizer = MixPrecisionOptimizer(muon) if hasattr(model.parameters()[0], "main_grad") else muon
    # Small enough that every matrix but `tiny` is sliced.
    return group_sharded_parallel(model, optimizer, level, **{"segment_size": 100} | groups | options)


def everything(path, model, optimizer):
    """The whole weights and state, through a checkpoint."""
    save_checkpoint(path, model, optimizer)
    saved = manifest.read(path)
    reader, found = PartReader(path / saved.directory, saved.tensors), {}
    for key, stored in saved.tensors.items():
        array = reader.read(key, 0, int(np.prod(stored.whole_shape)), stored.whole_shape)
        found[key] = values(paddle.to_tensor(array))
    dist.barrier()
    return found


def train(context, run, steps, alone=False):
    model, optimizer = run[:2]
    for number in steps:
        for replica in range(context.replicas) if alone else [context.replica]:
            (model((number, replica)) / (context.replicas if alone else 1)).backward()
        optimizer.step()
        optimizer.clear_grad()
    return everything(context.directory / f"{context.topology}-everything", model, optimizer)


def assert_matches_one_process(context, level, dtype="float32", tolerance=1e-3, **options):
    model, twin = Model(dtype), Model(dtype)
    run, alone = wrap(context, model, make_muon(model, **options), level), (twin, make_muon(twin, **options))
    before = train(context, alone, [], alone=True)
    steps = range(3 if dtype == "float32" else 1)  # A weight that rounds the other way changes the next gradients.
    got, want = train(context, run, steps), train(context, alone, steps, alone=True)
    assert got.keys() == want.keys()
    for key in (key for key in want if dtype == "float32" or not key.startswith("model/")):
        assert relative_error(got[key] - before[key], want[key] - before[key]) < tolerance, key
    got_metrics, want_metrics = (each[1].metrics() | {"step_ms": 0} for each in (run, alone))
    assert got_metrics == pytest.approx(want_metrics, rel=tolerance)
    return run, alone


@case("sharding2", "sharding3", "data2-sharding2", on="card", level=LEVELS)
def each_level_matches_one_process_and_holds_only_its_own_state(context, level):
    (model, optimizer, _), (_, alone) = assert_matches_one_process(context, level, metrics_every=1)
    held, whole = ({key: x.size for key, x in tensors_of(each).items()} for each in (optimizer, alone))
    for name, param in model._layer.named_parameters():
        size = held.get(f"{name}.moment1_0", 0)
        if level != "p_g_os":
            assert size == whole[f"{name}.moment1_0"] * (optimizer.param2rank[param.name] == optimizer._rank)
        elif hasattr(param, "fw_storage"):
            start, stop = np.minimum(model._param2buffer[param.name][model._rank], np.prod(param.shape))
            assert size == stop - start
            assert not param._is_initialized()
    assert level != "p_g_os" or hasattr(model._layer.qkv.weight, "fw_storage")


VARIANTS = {
    "normuon": {"normuon_beta": 0.9, "update_size": "like_adamw", "grad_clip": nn.ClipGradByNorm(0.01)},
    "hyperball": {"hyperball": True, "grad_clip": nn.ClipGradByValue(0.003)},
    "cautious": {"weight_decay_mode": "cautious", "muon_max_group_bytes": 128, "offload": "host"},
    "bf16": {"dtype": "bfloat16", "tolerance": 2e-2},
    "compact": {"dtype": "bfloat16", "tolerance": 2e-2, "compact_master": True, "momentum_dtype": "bfloat16"},
}


@case("sharding2", on="card", level=LEVELS[1:], variant=list(VARIANTS))
def each_variant_matches_one_process_under_group_sharding(context, level, variant):
    assert_matches_one_process(context, level, **VARIANTS[variant])


@case("sharding2", on="card", level=LEVELS, scaled=[False, True])
def a_nan_on_one_rank_skips_the_group_sharded_step_on_every_rank(context, level, scaled):
    model, twin = Model(), Model()
    wrapped, optimizer, scaler = wrap(
        context, model, make_muon(model), level, scaler=make_scaler(64.0) if scaled else None
    )
    # One element of one gradient, so that only its owner sees it.
    spoil = [context.rank == 1]
    model.qkv.weight.register_hook(
        lambda grad: grad + paddle.to_tensor(np.pad([[np.nan if spoil[0] else 0]], ((0, 12), (0, 20))), "float32")
    )
    for number in range(2):
        loss = wrapped((0, context.replica))
        (scaler.scale(loss) if scaled else loss).backward()
        if scaled:
            scaler.step(optimizer)
            scaler.update()
        else:
            with noticed("skipped") if number == 0 else np.errstate():
                optimizer.step()
        optimizer.clear_grad()
        spoil[0] = False
    got, want = train(context, (wrapped, optimizer), []), train(context, (twin, make_muon(twin)), [0], alone=True)
    assert max(relative_error(got[key], want[key]) for key in want) < 1e-3
    assert optimizer.metrics()["skipped_steps"] == 1
    assert not scaled or scaler._scale.item() == 32


@case("sharding3", on="card", level=LEVELS[1:], dtype=["float32", "bfloat16"])
def a_group_sharded_checkpoint_resumes_on_one_process_and_the_reverse(context, level, dtype):
    def build(seed, sharded):
        model = Model(dtype, seed)
        model.hidden[0].weight.stop_gradient = True
        muon = make_muon(model, normuon_beta=0.9, update_size="like_adamw")
        return wrap(context, model, muon, level)[:2] if sharded else (model, muon)

    first, alone, second, third = build(0, True), build(50, False), build(70, True), build(90, True)
    saved, path = train(context, first, range(2)), context.directory / "group-sharded"
    for source, target in ((first, alone), (alone, second)):
        save_checkpoint(path, *source, blocking=False).wait()
        load_checkpoint(path, *target)
        assert_same(train(context, target, []), saved)
    load_checkpoint(path, third[0])
    third[1].set_state_dict(first[1].state_dict())
    want = train(context, first, [2])
    for run in (second, third):
        assert_same(train(context, run, [2]), want)


@case("sharding2", on="card")
def flat_slices_follow_gathering_qk_clip_and_paddles_distributed_checkpoint(context):
    def build(sharded):
        model = Model()
        muon = make_muon(
            model,
            parameters=[{"params": model.parameters()[:4]}, {"params": model.parameters()[4:], "weight_decay": 0.5}],
        )
        run = wrap(context, model, muon, "p_g_os")[:2] if sharded else (model, muon)
        QKClip(muon, 1.0).watch(model.qkv.weight)(paddle.full([1], 4.0))
        return run

    run, alone, fresh = build(True), build(False), build(True)
    before = train(context, run, [0])
    run[0].get_all_parameters()
    assert_same(train(context, run, []), before)
    got, want = train(context, run, [1]), train(context, alone, [0, 1], alone=True)
    assert max(relative_error(got[key], want[key]) for key in want) < 1e-3
    if hasattr(dist, "ShardedWeight"):
        path = str(context.directory / "flat-slices")
        for (model, optimizer), move in ((run, dist.save_state_dict), (fresh, dist.load_state_dict)):
            move(optimizer.sharded_state_dict(model._layer.sharded_state_dict()), path)
        assert_same(tensors_of(fresh[1]), tensors_of(run[1]))


@case("sharding2", on="simulated")
def flat_slices_are_gathered_a_bounded_batch_at_a_time_by_different_ranks(context):
    def cost(layers):
        model = nn.Sequential(*(nn.Linear(64, 64, bias_attr=False) for _ in range(layers)))
        muon = Muon(model=model, muon_max_group_bytes=4 * 64 * 64, ns_method="standard", infer_layouts=False)
        wrapped, optimizer, _ = wrap(context, model, muon, "p_g_os")
        for _ in range(2):
            wrapped(paddle.ones([1, 64])).sum().backward()
            with counted() as counts:
                optimizer.step()
            optimizer.clear_grad()
        return counts

    few, many = cost(8), cost(24)
    assert many["temporary_bytes"] <= 1.1 * few["temporary_bytes"], (many["temporary_bytes"], few["temporary_bytes"])
    assert (many["flops"], many["syncs"]) == (24 // 2 * 30 * 64**3, 1)


@case("sharding2", on="card", level=LEVELS[1:])
def what_group_sharding_cannot_do_is_refused_before_any_weight_moves(context, level):
    class Custom(nn.ClipGradByGlobalNorm):
        def _dygraph_clip(self, pairs):
            return pairs

    model = Model()
    addresses, stepped = [param.data_ptr() for param in model.parameters()], make_muon(model)
    stepped.set_state_dict(stepped.state_dict())
    alone = [dist.new_group([rank]) for rank in range(2)][context.rank]
    refused = [
        (make_muon(model), {"offload": True}, 'Muon.offload="host"'),
        (stepped, {}, "load state after wrapping"),
        (make_muon(model, grad_clip=Custom(1.0)), {}, "grad_clip is a Custom"),
        (make_muon(model), {"group": alone}, "do not make up all 2"),
    ]
    if level == "p_g_os":
        refused.append((make_muon(model, momentum_dtype="int8"), {}, 'momentum_dtype="int8"'))
        refused.append((make_muon(model, parameters=[*model.parameters(), parameter(randn(3))]), {}, "model lacks"))
    for muon, options, message in refused:
        with pytest.raises((NotImplementedError, ValueError), match=message):
            wrap(context, model, muon, level, **options)
    assert [param.data_ptr() for param in model.parameters()] == addresses
    wrap(context, model, muon := make_muon(model), level)
    with pytest.raises(NotImplementedError, match="Build a new Muon"):
        muon._add_param_group({"params": [parameter(randn(3))]})


@case("sharding2", on="card", level=LEVELS[1:])
def adamw_is_left_alone_under_group_sharding(context, level):
    model = Model()
    make_muon(Model())
    model, optimizer, _ = wrap(context, model, paddle.optimizer.AdamW(0.01, parameters=model.parameters()), level)
    losses = []
    for _ in range(2):
        losses.append(model(0))
        losses[-1].backward()
        optimizer.step()
        optimizer.clear_grad()
    assert losses[1].item() < losses[0].item()


@case("sharding2", on="card", measured=True)
def a_save_waits_for_the_weights_that_stage_2_sends_during_the_next_forward_pass(context):
    def run(overlap):
        model = Model()
        model, optimizer, _ = wrap(context, model, make_muon(model), "os_g")
        model._set_reduce_overlap(overlap)
        if overlap:
            optimizer._set_broadcast_overlap(True, model)
        return train(context, (model, optimizer), range(2))

    assert_same(run(True), run(False))


@case("sharding2", on="card")
def fp16_gradients_beside_fp32_ones_are_averaged_once_at_stage_2(context):
    model = nn.ParameterList([parameter(randn(4, 4)), parameter(randn(4, 4), "float16")])
    wide, half = model
    model.forward = lambda: (wide + half.astype("float32")).sum()
    model, optimizer, _ = wrap(context, model, Muon(model=model), "os_g")
    for _ in range(2):
        model().backward()
    optimizer.step()
    assert optimizer.metrics()["grad_norm"] == pytest.approx(2 * 32**0.5)


@case("sharding2", on="card", level=LEVELS[1:])
def what_the_group_sharded_wrappers_would_get_wrong_stops_the_step(context, level):
    model = Model()
    model.spare = nn.Linear(13, 13)
    model, optimizer, scaler = wrap(context, model, make_muon(model), level, scaler=make_scaler())
    model(0).backward()
    if level == "p_g_os":
        with pytest.raises(NotImplementedError, match=r"Use scaler\.unscale_"):
            scaler._unscale(optimizer)
    with pytest.raises(RuntimeError, match=r"spare\.\w+ got no gradient"):
        optimizer.step()
    model = Model()
    model, muon = paddle.amp.decorate(model, make_muon(model), "O2", "bfloat16", master_grad=True)
    with pytest.raises(NotImplementedError, match="use MixPrecisionLayer"):
        wrap(context, model, muon, level)


@case("sharding2", on="simulated", default_products=True)
def only_the_direction_of_flat_slices_travels_and_in_the_dtype_of_the_products(context):
    model = nn.Sequential(*(nn.Linear(64, 64, bias_attr=False) for _ in range(4)))
    wrapped, optimizer, _ = wrap(
        context, model, Muon(model=model, ns_matmul_dtype="float16", infer_layouts=False), "p_g_os"
    )
    for _ in range(2):
        wrapped(paddle.ones([1, 64])).sum().backward()
        with counted() as counts:
            optimizer.step()
        optimizer.clear_grad()
    assert counts["bytes.collectives.all_to_all"] == 2 * 2 * (
        4 * 64 * 64 // 4 + OWN_PART
    )  # There and back, at two bytes.


def changes_of_flat_slices(context, layer, muon, grads):
    """Of `layer.weight`, after a step with each of these gradients."""
    layer.forward = lambda grad: (layer.weight * grad).sum()
    before = values(layer.weight)
    wrapped, optimizer, _ = wrap(context, layer, muon, "p_g_os", segment_size=0)
    assert hasattr(layer.weight, "fw_storage")
    for grad in grads:
        wrapped(paddle.to_tensor(grad)).backward()
        optimizer.step()
        optimizer.clear_grad()
    wrapped.get_all_parameters()
    return values(layer.weight) - before


@case("tensor2-sharding2", on="card", refinement=["plain", "normuon", "hyperball"])
def flat_slices_of_tensor_parallel_shards_match_the_reference(context, refinement):
    rank, hyperball = context.hcg.get_model_parallel_rank(), refinement == "hyperball"
    normuon = {"normuon_beta": 0.9} if refinement == "normuon" else {}
    for name in list(TENSOR_CASES)[-11:]:
        layout = TENSOR_CASES[name][0]
        weight = randn(*layout.shape)
        layer, options = layer_for(name, weight, randn(layout.shape[-1]), rank)
        del layer.bias
        options["muon_param_info_map"] = {"weight": MuonParamInfo(layout=layout.info, use_hyperball=hyperball)}
        muon = Muon(0.05, weight_decay=0.5, update_size="like_adamw" if normuon else "fixed", **options, **normuon)
        reference = MuonReference(weight, layout.blocks, decay=0.5, hyperball=hyperball, sized=bool(normuon), **normuon)
        grads = [randn(context.replicas, *layout.shape, seed=1 + number) for number in range(2)]
        own = [local(name, grad[context.replica], layer.weight, rank) for grad in grads]
        want = local(name, sum(reference.step(grad.mean(0), 0.05) for grad in grads), layer.weight, rank)
        assert relative_error(changes_of_flat_slices(context, layer, muon, own), want) < 1e-3, name


@case("sharding2", on="card", hyperball=[False, True])
def a_callback_cuts_flat_slices_as_it_cuts_a_whole_weight(context, hyperball):
    def halves(matrix, orthogonalize):
        return paddle.concat([orthogonalize(half) for half in paddle.chunk(matrix, 2, -1)], -1)

    def build():
        layer = nn.Layer()
        layer.weight = parameter(randn(7, 10))
        info = MuonParamInfo(split_concat_func=halves, use_hyperball=hyperball)
        return layer, Muon(0.05, model=layer, muon_param_info_map={"weight": info})

    grads = [randn(context.replicas, 7, 10, seed=1 + number) for number in range(2)]
    twin, alone = build()
    want = sum(step(alone, [twin.weight], [grad.mean(0)])[0] for grad in grads)
    got = changes_of_flat_slices(context, *build(), [grad[context.replica] for grad in grads])
    assert relative_error(got, want) < 1e-3
