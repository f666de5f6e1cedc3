"""Auto-parallel, beside one process. Fleet's groups are not used, so any topology of 2 or 4 ranks serves."""

import warnings
from unittest import mock

import numpy as np
import paddle
import paddle.distributed as dist
import pytest
from helpers import RUNS_HERE, noticed, randn, values
from paddle import nn
from paddle.distributed import Partial, Replicate, Shard, fleet
from paddle.distributed.auto_parallel.api import dtensor_from_local, dtensor_to_local
from ranks import alone_state, local_state
from reference import MuonReference, relative_error
from registry import case

from paddle_muon import (
    FFNInfo,
    Muon,
    MuonParamInfo,
    MuonShardingOptimizer,
    QKClip,
    QKVInfo,
    load_checkpoint,
    save_checkpoint,
)
from paddle_muon.distributed import reshard
from paddle_muon.ortho.methods import Orthogonalizer

TWO, FOUR = "data2", "data2-sharding2"
LAYOUTS = {"qkv": QKVInfo(4, 2, order="concatenated"), "gate_up": FFNInfo()}
CUTS = {"qkv.weight": 1, "qkv.bias": 0, "out.weight": 0, "gate_up.weight": 1, "gate_up.bias": 0, "down.weight": 0}


class Model(nn.Layer):
    def __init__(self, dtype="float32"):
        super().__init__()
        self.qkv, self.out = nn.Linear(12, 32), nn.Linear(32, 12)
        self.gate_up, self.down = nn.Linear(12, 20), nn.Linear(20, 12)
        self.middle, self.lm_head = nn.Linear(12, 12), nn.Linear(12, 7)
        for seed, param in enumerate(self.parameters()):
            param.set_value(0.3 * randn(*param.shape, seed=seed))
        self.to(dtype=dtype)

    def forward(self, x):
        x = self.down(self.gate_up(self.out(self.qkv(x).tanh())).tanh())
        return self.lm_head(self.middle(x).tanh()).square().sum() / 64


def make_muon(model, **options):
    defaults = {"grad_clip": nn.ClipGradByGlobalNorm(0.5), "weight_decay": 0.1, "muon_param_info_map": LAYOUTS}
    return Muon(0.02, model=model, adam_epsilon=1e-4, **defaults | options)


def mesh_of(context):
    """Data ranks first, then model ranks."""
    return dist.ProcessMesh(np.arange(context.size).reshape(-1, 2), ["dp", "mp"])


def shard_tensor(whole, mesh, placements):
    """On a plug-in's device Paddle cannot slice, so there the shards are made by hand, and only even ones."""
    if not RUNS_HERE["simulated"] or dist.get_rank() not in mesh.process_ids:
        return dist.shard_tensor(whole, mesh, placements)
    own, placements = whole.numpy(), list(placements)
    for number, (at, size, each) in enumerate(zip(position_in(mesh), mesh.shape, placements)):
        if each.is_shard() and own.shape[each.get_dim()] % size:
            placements[number] = Replicate()
        elif each.is_shard():
            own = np.split(own, size, each.get_dim())[at]
    made = dtensor_from_local(paddle.to_tensor(own.copy()), mesh, placements)
    return type(whole).from_tensor(made) if hasattr(whole, "from_tensor") else made


def distribute(model, placements_of, mesh_of_name):
    dtype = model.qkv.weight.dtype
    model.to(dtype="float32")  # On CPU, Paddle cannot shard bf16.
    for name, param in list(model.named_parameters()):
        layer, leaf = name.split(".")
        setattr(getattr(model, layer), leaf, shard_tensor(param, mesh_of_name(name), placements_of(name)))
    return model if dtype == paddle.float32 else model.to(dtype=dtype)


def tensor_parallel(model, mesh):
    return distribute(
        model, lambda name: [Replicate(), Shard(CUTS[name]) if name in CUTS else Replicate()], lambda _: mesh
    )


def position_in(mesh):
    return np.unravel_index(mesh.process_ids.index(dist.get_rank()), mesh.shape)


def shard_of(whole, tensor):
    """What this rank should hold, or None."""
    if not tensor.is_dist():
        return whole
    mesh = tensor.process_mesh
    if dist.get_rank() not in mesh.process_ids:
        return None
    for at, size, placement in zip(position_in(mesh), mesh.shape, tensor.placements):
        if placement.is_shard():
            each = -(-whole.shape[placement.get_dim()] // size)
            whole = np.split(whole, each * np.arange(1, size), placement.get_dim())[at]
    return whole


def held(tensor):
    return values(tensor._local_value() if tensor.is_dist() else tensor)


def assert_matches(model, twin, tolerance=1e-3):
    start = dict(Model(str(twin.qkv.weight.dtype).split(".")[-1].lower()).named_parameters())
    for (name, param), want in zip(model.named_parameters(), twin.parameters()):
        if (old := shard_of(values(start[name]), param)) is not None:
            change = shard_of(values(want), param) - old
            error, size = np.linalg.norm(held(param) - old - change), np.linalg.norm(change)
            assert error <= tolerance * size, (name, error, size)


def train(model, optimizer, steps, mesh=None):
    for number in steps:
        x = paddle.to_tensor(randn(64, 12, seed=number))
        model(dist.shard_tensor(x, mesh, [Shard(0)] + [Replicate()] * (mesh.ndim - 1)) if mesh else x).backward()
        optimizer.step()
        optimizer.clear_grad()


def assign_and_step(model, optimizer, steps, partial=None, poison=False):
    """Gradients that no backward pass made. Where a weight is replicated, they come in two unequal parts."""
    for number in steps:
        pairs = []
        for seed, param in enumerate(model.parameters()):
            grad = randn(*param.shape, seed=100 * number + seed)
            if not param.is_dist():
                pairs.append((param, paddle.to_tensor(grad)))
                continue
            mesh, placements = param.process_mesh, list(param.placements)
            if (own := shard_of(grad, param)) is None:
                continue
            if partial is not None and placements[0].is_replicated() and mesh.shape[0] == 2:
                placements[0], first = Partial(partial), position_in(mesh)[0] == 0
                own = own * (0.25 if first else 0.75) * (2 if partial == dist.ReduceType.kRedAvg else 1)
            given = shard_tensor(paddle.to_tensor(grad), mesh, param.placements)
            if placements != list(param.placements):
                given = dtensor_from_local(given._local_value(), mesh, placements)
            paddle.assign(paddle.to_tensor(own * (np.nan if poison and not seed else 1)), given._local_value())
            pairs.append((param, given))
        optimizer.apply_gradients([pair for pair in pairs if not pair[0].stop_gradient])


@case(TWO, FOUR, on="cpu", way=["shard_tensor", "parallelize", "plain parameters"])
def auto_parallel_trains_as_one_process(context, way):
    mesh, model, twin = mesh_of(context), Model(), Model()
    if way == "shard_tensor":
        tensor_parallel(model, mesh)
    elif way == "parallelize":
        plan = {name: dist.ColWiseParallel() for name in ("qkv", "gate_up")}
        plan |= {name: dist.RowWiseParallel() for name in ("out", "down")}
        model, _ = dist.parallelize(model, mesh=mesh, config={"mp_config": {"parallelize_plan": plan}})
        assert model.qkv.weight._local_value().shape == [12, 16]
    else:
        mesh = dist.ProcessMesh(list(range(context.size)), ["dp"])
    optimizer, alone = make_muon(model, metrics_every=1), make_muon(twin, metrics_every=1)
    train(model, optimizer, range(3), mesh)
    train(twin, alone, range(3))
    assert_matches(model, twin)
    got, want = (
        {key: value for key, value in each.metrics().items() if key != "step_ms"} for each in (optimizer, alone)
    )
    assert got == pytest.approx(want, rel=1e-3)


OPTIONS = {
    "plain": {},
    "by head": {"muon_qkv_update_mode": "per_head", "grad_clip": nn.ClipGradByNorm(1.0)},
    "refined": {"normuon_beta": 0.9, "update_size": "like_adamw", "weight_decay_mode": "cautious", "offload": "host"},
    "hyperball": {
        "muon_param_info_map": {"qkv": MuonParamInfo(layout=LAYOUTS["qkv"], use_hyperball=True), "gate_up": FFNInfo()}
    },
}


@case(TWO, FOUR, kind=["both axes", "uneven", "summed", "averaged", "stages"], options=list(OPTIONS))
def any_placements_match_one_process(context, kind, options):
    mesh, model, twin = mesh_of(context), Model(), Model()
    partial = {"summed": dist.ReduceType.kRedSum, "averaged": dist.ReduceType.kRedAvg}.get(kind)
    if kind == "both axes":
        distribute(
            model,
            lambda name: [Shard(0), Shard(1)] if name in ("qkv.weight", "out.weight") else [Replicate(), Shard(0)],
            lambda _: mesh,
        )
    elif kind == "uneven":
        line = dist.ProcessMesh(list(range(context.size))[::-1], ["mp"])
        distribute(model, lambda name: [Shard(int(name.endswith("weight")))], lambda _: line)
    elif kind == "stages":
        stages = [dist.ProcessMesh(each, ["mp"]) for each in np.arange(context.size).reshape(2, -1).tolist()]
        distribute(
            model,
            lambda name: [Shard(CUTS[name]) if name in CUTS else Replicate()],
            lambda name: stages[name[0] in "qo"],
        )
    else:
        tensor_parallel(model, mesh if context.size > 2 else dist.ProcessMesh([[0], [1]], ["dp", "mp"]))
    with mock.patch.object(reshard, "ROUND_ELEMENTS", 500):
        optimizer, alone = (make_muon(each, **OPTIONS[options]) for each in (model, twin))
        assign_and_step(model, optimizer, range(2), partial)
    assign_and_step(twin, alone, range(2))
    assert_matches(model, twin)
    assert optimizer.metrics()["grad_norm"] == pytest.approx(alone.metrics()["grad_norm"], rel=1e-5)
    save_checkpoint(path := context.directory / f"{context.topology}-{kind}-{options}", model, optimizer)
    load_checkpoint(path, twin, alone)
    assert_matches(model, twin, 0)


@case(TWO, FOUR)
def a_fused_shard_is_a_stretch_of_the_global_columns(context):
    model = tensor_parallel(Model(), mesh_of(context))
    assign_and_step(model, make_muon(model, grad_clip=None), [0])
    start, cuts = 0.3 * randn(12, 32, seed=0), [16, 24]
    blocks = zip(np.split(start, cuts, 1), np.split(randn(12, 32, seed=0), cuts, 1))
    want = np.hstack([MuonReference(np.ascontiguousarray(w), decay=0.1).step(grad, 0.02) for w, grad in blocks])
    assert (
        relative_error(held(model.qkv.weight) - shard_of(start, model.qkv.weight), shard_of(want, model.qkv.weight))
        < 1e-3
    )


@case(TWO, FOUR)
def replicas_divide_the_state_and_the_work(context):
    mesh, model, twin = (
        mesh_of(context),
        distribute(Model(), lambda _: [Replicate()] * 2, lambda _: mesh_of(context)),
        Model(),
    )
    counts = []
    for each in (model, twin):
        optimizer = make_muon(each, backend="paddle")
        with mock.patch.object(Orthogonalizer, "__call__", autospec=True, side_effect=Orthogonalizer.__call__) as spy:
            assign_and_step(each, optimizer, [0])
        counts.append([sum(call.args[1].shape[0] for call in spy.call_args_list)])
        counts[-1].append(sum(len(part) for _, part in local_state(optimizer).values()))
    everyone = np.array(context.share(counts[0]))
    assert everyone.sum(0).tolist() == counts[1]
    assert everyone[:, 1].max() < 1.2 * counts[1][1] / mesh.size


@case(TWO, FOUR)
def a_nan_on_one_rank_skips_the_step_on_all(context):
    model = tensor_parallel(Model(), mesh_of(context))
    optimizer, before = make_muon(model), [held(param) for param in model.parameters()]
    with noticed("skipped this step"):
        assign_and_step(model, optimizer, [0], dist.ReduceType.kRedSum, poison=context.rank == context.size - 1)
    np.testing.assert_equal([held(param) for param in model.parameters()], before)
    assert optimizer.metrics()["skipped_steps"] == 1


@case(TWO, FOUR, dtype=["float32", "bfloat16", "compact"])
def checkpoints_move_between_meshes_fleet_and_one_process(context, dtype):
    options, dtype = {"compact_master": dtype == "compact"}, dtype.replace("compact", "bfloat16")
    twin, path = Model(dtype), context.directory / f"{context.topology}-moving"
    twin.middle.bias.stop_gradient = twin.down.weight.stop_gradient = True
    alone = make_muon(twin, **options)
    for number, home in enumerate(["mesh", "fleet", "mesh", "alone", "mesh"]):
        model = Model(dtype)
        for param in model.parameters() if number else ():
            param.set_value(paddle.zeros_like(param))
        if home == "mesh":
            tensor_parallel(model, mesh_of(context))
        model.middle.bias.stop_gradient = model.down.weight.stop_gradient = True
        optimizer = make_muon(model, **options)
        optimizer = MuonShardingOptimizer(optimizer) if home == "fleet" else optimizer
        if number:
            load_checkpoint(path, model, optimizer)
        assign_and_step(model, optimizer, [number])
        assign_and_step(twin, alone, [number])
        assert_matches(model, twin, 1e-3 if dtype == "float32" else 5e-2)
        save_checkpoint(path, model, optimizer, blocking=True)
    wanted = alone_state(alone)
    for key, (start, part) in local_state(optimizer).items():
        if not options["compact_master"]:
            np.testing.assert_allclose(part, wanted[key][start : start + len(part)], atol=1e-4, err_msg=key)
    load_checkpoint(path, evaluated := tensor_parallel(Model(dtype), mesh_of(context)))
    np.testing.assert_equal(list(map(held, evaluated.parameters())), list(map(held, model.parameters())))


@case(TWO, on="cpu")
def plain_parameters_keep_the_state_that_was_loaded_before_they_met_a_mesh(context):
    model, twin, path = Model(), Model(), context.directory / "before-the-mesh"
    optimizer, alone = make_muon(model), make_muon(twin)
    train(twin, alone, range(2))
    save_checkpoint(path, twin, alone)
    load_checkpoint(path, model, optimizer)
    train(model, optimizer, [2], dist.ProcessMesh([0, 1], ["dp"]))
    train(twin, alone, [2])
    assert_matches(model, twin)
    assert optimizer.metrics()["step"] == 3


@case(TWO)
def a_state_dict_resumes_and_edits_reach_the_masters(context):
    model, other = (tensor_parallel(Model("bfloat16"), mesh_of(context)) for _ in range(2))
    optimizer, resumed = make_muon(model), make_muon(other)
    assign_and_step(model, optimizer, [0])
    model.out.weight._local_value().fill_(2.0)
    resumed.set_state_dict(optimizer.state_dict())
    for param, source in zip(other.parameters(), model.parameters()):
        paddle.assign(source._local_value(), param._local_value())
    for each in ((model, optimizer), (other, resumed)):
        assign_and_step(*each, [1])
    np.testing.assert_equal(list(map(held, other.parameters())), list(map(held, model.parameters())))
    assert held(model.out.weight).min() > 1.9


@case(TWO, on="cpu")
def what_auto_parallel_cannot_take_names_the_way_out(context):
    mesh, model = mesh_of(context), Model()
    early = make_muon(model)
    optimizer = make_muon(tensor_parallel(model, mesh))
    for call in (early.step, lambda: MuonShardingOptimizer(optimizer), lambda: dist.shard_optimizer(optimizer)):
        with pytest.raises((ValueError, TypeError), match="build Muon after the model is distributed"):
            call()
    with pytest.raises(ValueError, match="build Muon after"), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        plan = {"qkv": dist.ColWiseParallel()}
        dist.parallelize(plain := Model(), make_muon(plain), mesh, {"mp_config": {"parallelize_plan": plan}})
    with pytest.raises(ValueError, match="do not wrap it"):
        fleet.distributed_optimizer(optimizer)
    with pytest.raises(RuntimeError, match="dynamic mode only"):
        dist.to_static(model, None, None, optimizer)
    with pytest.raises(NotImplementedError, match="save_checkpoint"):
        optimizer.sharded_state_dict({})
    QKClip(optimizer).watch(model.qkv.weight)
    with pytest.raises(NotImplementedError, match="QKClip"):
        assign_and_step(model, optimizer, [0])


def experts(count=4):
    model = nn.LayerList([nn.Linear(6, 6, bias_attr=False) for _ in range(count)])
    for seed, param in enumerate(model.parameters()):
        param.set_value(randn(6, 6, seed=seed))
    return model


@case(TWO, on="cpu")
def an_expert_may_get_tokens_on_only_some_ranks(context):
    mesh, model, twin = dist.ProcessMesh([0, 1], ["dp"]), experts(), experts()
    for layer in model:
        layer.weight = dist.shard_tensor(layer.weight, mesh, [Replicate()])
    optimizer, alone = (make_muon(each, muon_param_info_map=None) for each in (model, twin))
    tokens, summed = [paddle.to_tensor(randn(5, 6, seed=rank)) for rank in (0, 1)], [Partial(dist.ReduceType.kRedSum)]
    for reached in (["0123", "0123"], ["0123", "012"], ["01", "23"], ["01", "23"], ["1", "12"]):
        weights = (dtensor_to_local(model[int(n)].weight, mesh, summed) for n in reached[context.rank])
        sum((tokens[context.rank] @ weight).square().sum() for weight in weights).backward()
        sum(twin[int(n)](x).square().sum() for x, each in zip(tokens, reached) for n in each).backward()
        for each in (optimizer, alone):
            each.step()
            each.clear_grad(set_to_zero=False)
        assert optimizer.metrics()["grad_norm"] == pytest.approx(alone.metrics()["grad_norm"], rel=1e-5)
    np.testing.assert_allclose(list(map(held, model.parameters())), list(map(held, twin.parameters())), atol=1e-4)


@case(TWO, fault=["lack it", "differs by rank"])
def a_plain_parameter_must_be_the_same_on_all_ranks(context, fault):
    model = experts(2)
    model[0].weight = shard_tensor(model[0].weight, dist.ProcessMesh([0, 1], ["dp"]), [Replicate()])
    optimizer, before = make_muon(model, muon_param_info_map=None), held(model[1].weight)
    grad = None if context.rank and fault == "lack it" else paddle.full([6, 6], 1.0 + context.rank)
    with pytest.raises(ValueError, match=f"1.weight.*{fault}"):
        optimizer.apply_gradients([(model[1].weight, grad)])
    np.testing.assert_array_equal(held(model[1].weight), before)


@case(TWO, on="cpu")
def a_muon_that_came_too_early_is_found_out(context):
    mesh, model = mesh_of(context), Model()
    loaded, nameless = make_muon(model), Muon(parameters=model.parameters(), muon_exclude_patterns=[])
    loaded.set_state_dict(loaded.state_dict())
    tensor_parallel(model, mesh)
    with pytest.raises(ValueError, match="build Muon after"):
        train(model, loaded, [0], mesh)
    with noticed("build Muon after"):
        train(model, nameless, [0], mesh)


@case(TWO)
def state_that_is_matched_by_position_is_not_mixed_up(context):
    model, mesh = experts(2), dist.ProcessMesh([0, 1], ["mp"])
    for layer in model:
        layer.weight = shard_tensor(layer.weight, mesh, [Shard(1)])
    state = Muon(parameters=model.parameters(), muon_exclude_patterns=[]).state_dict()
    Muon(parameters=model.parameters(), muon_exclude_patterns=[]).set_state_dict(state)
    with pytest.raises(ValueError, match="another parameter"):
        Muon(parameters=model.parameters()[::-1], muon_exclude_patterns=[]).set_state_dict(state)


@case(TWO, on="cpu")
def plain_parameters_resume_from_their_own_state_dict(context):
    mesh, model, resumed, twin = dist.ProcessMesh([0, 1], ["dp"]), Model(), Model(), Model()
    optimizer, other, alone = map(make_muon, (model, resumed, twin))
    train(model, optimizer, [0], mesh)
    for param, source in zip(resumed.parameters(), model.parameters()):
        param.set_value(source._local_value())
    other.set_state_dict(optimizer.state_dict())
    train(resumed, other, [1], mesh)
    train(twin, alone, range(2))
    assert_matches(resumed, twin)
