"""Layouts that are learned from the first pass, on several ranks. The run is that of a declared one."""

import contextlib
from unittest import mock

import numpy as np
import paddle
import paddle.distributed as dist
import paddle.nn.functional as F
from helpers import assert_same, no_notices, randn, values
from inference_models import TOKENS, WIDTH, attend, data
from learning import Net, choices, muon, wanted
from paddle import nn
from paddle.distributed import fleet
from paddle.distributed.fleet import meta_parallel
from paddle.distributed.fleet.meta_parallel import LayerDesc, PipelineLayer
from paddle.distributed.sharding import group_sharded_parallel
from ranks import local_state, small_buckets
from registry import case
from simulated_device.counters import counted

from paddle_muon import FFNInfo, Muon, MuonParamInfo, QKVInfo
from paddle_muon.state.manager import find_state
from paddle_muon.tracing.trace import Trace

WAYS = ["sharded", "overlapped", "sharded gradients", "bare"]


def wrapper(context, way, passes=1):
    context.configure(way == "overlapped", passes, shard_gradients=way == "sharded gradients")
    return fleet.distributed_optimizer if way == "bare" else context.shard


def train(context, model, optimizer, steps=range(3), passes=1):
    for step in steps:
        paddle.seed(step)
        for number in range(passes):
            model(data(100 * context.replica + 10 * step + number)).square().mean().backward()
        optimizer.step()
        optimizer.clear_grad()


def weights(model):
    return {name: values(param) for name, param in model.named_parameters()}


def assert_as_declared(context, script):
    """`script` returns the model and its optimizer. Over more than two ranks, other owners sum in another order."""
    results = []
    for declared in (True, False):
        with no_notices(), small_buckets():
            model, optimizer = script(declared)
        results.append((weights(model), {key: part for key, (_, part) in local_state(optimizer).items()}))
        fleet.fleet.user_defined_optimizer = None
        learned, optimizer = choices(getattr(optimizer, "_optim", optimizer)), None
    for got, want in zip(results[1], results[0]):
        assert got.keys() == want.keys()
        for key in want:
            np.testing.assert_allclose(got[key], want[key], atol=0 if context.replicas < 3 else 1e-4, err_msg=str(key))
    return learned


@case("sharding2", "data2-sharding2", way=WAYS, passes=[1, 2], slow=lambda topology, _, passes: "data" in topology)
def every_way_of_sharding_learns(context, way, passes):
    def script(declared):
        model = Net()
        optimizer = wrapper(context, way, passes)(muon(model, declared, grad_clip=nn.ClipGradByGlobalNorm(0.1)))
        train(context, model, optimizer, passes=passes)
        return model, optimizer

    assert assert_as_declared(context, script) == wanted()


@case("sharding2")
def sharded_gradients_leave_in_the_first_pass_too(context):
    model = Net()
    optimizer = wrapper(context, "sharded gradients")(muon(model, False))
    model(data(context.rank)).mean().backward()
    assert all(param.grad is None for param in model.parameters())
    norm = nn.utils.clip_grad_norm_(model.parameters(), 1e9)
    optimizer.step()
    assert choices(optimizer) == wanted()
    np.testing.assert_allclose(optimizer.metrics()["grad_norm"], norm.item(), rtol=1e-5)


@case("sharding2", on="card", level=["os", "os_g", "p_g_os"])
def group_sharded_parallel_learns(context, level):
    def script(declared):
        model = Net()
        wrapped, optimizer, _ = group_sharded_parallel(model, muon(model, declared), level, segment_size=50)
        train(context, wrapped, optimizer)
        getattr(wrapped, "get_all_parameters", bool)()
        return model, optimizer

    assert assert_as_declared(context, script) == wanted()


class Experts(nn.Layer):
    """Each rank's batch reaches an expert of its own kind."""

    def __init__(self):
        super().__init__()
        self.a = nn.Sequential(nn.Linear(WIDTH, 8), nn.GLU(), nn.Linear(4, WIDTH))
        self.b = nn.Sequential(nn.Linear(WIDTH, 6), nn.GLU(), nn.Linear(3, WIDTH))

    def forward(self, x):
        return x + (self.a, self.b)[dist.get_rank() % 2](x)


@case("sharding2", way=["sharded", "overlapped", "sharded gradients", "DataParallel"], named=[False, True])
def ranks_agree_when_their_batches_reach_different_experts(context, way, named):
    model = Experts()
    optimizer = Muon(0.02, **{"model": model} if named else {"parameters": model.parameters()})
    if way == "DataParallel":
        model = paddle.DataParallel(model, find_unused_parameters=True)
    else:
        optimizer = wrapper(context, way)(optimizer)
    with no_notices():
        train(context, model, optimizer)
    assert choices(optimizer) == [2, 1, 2, 1]
    context.assert_identical(model.parameters())


@case("sharding2")
def a_rank_whose_watching_fails_takes_what_the_others_saw(context):
    model = Net()
    optimizer, wrapped = muon(model, False), paddle.DataParallel(model)
    with mock.patch.object(Trace, "_end", side_effect=KeyError) if context.rank else contextlib.nullcontext():
        train(context, wrapped, optimizer, range(1))
    assert choices(optimizer) == wanted()


@case("sharding2")
def an_optimizer_that_only_one_rank_has_waits_for_no_other(context):
    if context.rank == 0:
        train(context, model := Net(), optimizer := muon(model, False))
        assert choices(optimizer) == wanted()


class Parallel(nn.Layer):
    """Four heads, of which each rank has Q, then K, then V; and a gate."""

    def __init__(self, degree, seed=0):
        super().__init__()
        self.heads = 4 // degree
        column = lambda n: meta_parallel.ColumnParallelLinear(WIDTH, n, has_bias=True, gather_output=False)  # noqa: E731
        row = lambda n: meta_parallel.RowParallelLinear(n, WIDTH, has_bias=False, input_is_parallel=True)  # noqa: E731
        self.a, self.b, self.c, self.d = column(36), row(12), column(16), row(8)
        for param in self.parameters():
            param.set_value(0.3 * randn(*param.shape, seed=seed + dist.get_rank() % degree))

    def forward(self, x):
        x = x + self.b(attend(*self.a(x).chunk(3, -1), self.heads))
        return x + self.d(F.glu(self.c(x)))


class Head(nn.Linear):
    def __init__(self):
        super().__init__(WIDTH, 5)
        self.weight.set_value(0.3 * randn(WIDTH, 5))


PARALLEL = {r"a\.weight": QKVInfo(4, order="concatenated"), r"c\.weight": FFNInfo(), r"2\.weight": MuonParamInfo(False)}


def parallel_muon(model, declared, infos=PARALLEL):
    names = [name for name, _ in model.named_parameters()]
    infos = {key: info for key, info in infos.items() if any(name.endswith(key.replace("\\", "")) for name in names)}
    return Muon(0.02, model=model, muon_param_info_map=infos if declared else None, infer_layouts=not declared)


def splits(optimizer):
    return [(spec.split, spec.layout) for spec in find_state(optimizer).specs]


@case("tensor2", "tensor2-sharding2", slow=lambda topology: "sharding" in topology)
def each_tensor_parallel_rank_reads_its_own_part(context):
    seen = []

    def script(declared):
        with paddle.utils.unique_name.guard():  # Fleet syncs weights in the order of these names.
            model = nn.Sequential(Parallel(2), Parallel(2, 2), Head())
        optimizer = context.shard(parallel_muon(model, declared))
        train(context, model, optimizer)
        seen.append(splits(optimizer))
        return model, optimizer

    assert assert_as_declared(context, script) == [3, 1, 2, 1] * 2 + ["adamw"]
    assert seen[0] == seen[1]


@case("pipeline2-sharding2", way=["sharded", "sharded gradients"])
def only_the_last_stage_has_a_head(context, way):
    def script(declared):
        # The first stage ends in a matrix that is no head.
        layers = [LayerDesc(Parallel, 1), LayerDesc(nn.Linear, WIDTH, WIDTH), LayerDesc(Head), LayerDesc(nn.Identity)]
        paddle.seed(0)
        stages = PipelineLayer(layers, topology=context.hcg.topology(), loss_fn=lambda y, _: y.square().mean())
        model = fleet.distributed_model(stages)
        with mock.patch("paddle_muon.optimizer.warn"):  # That the last stage has no matrix for Muon.
            optimizer = wrapper(context, way)(parallel_muon(stages, declared))
        model.micro_batch_size = 2
        for step in range(2):
            batch = paddle.to_tensor(randn(4, TOKENS, WIDTH, seed=10 * step + context.replica))
            model.train_batch([batch, batch.clone()], optimizer)
        return stages, optimizer

    assert assert_as_declared(context, script) == [[3, 1, 2, 1, 1], ["adamw"]][context.hcg.get_stage_id()]


@case("sharding2", way=["sharded", "sharded gradients"])
def paddles_checkpoint_carries_what_was_learned(context, way):
    def views(model, optimizer):
        state = model.sharded_state_dict()
        return state | optimizer.sharded_state_dict(state)

    if not hasattr(dist, "ShardedWeight"):
        return
    path, wrap = str(context.directory / f"learned-{way}"), wrapper(context, way)
    model, resumed = Net(dropout=0), Net(dropout=0)
    model.eval(), resumed.eval()  # So that the ranks' statistics are the same.
    optimizer = wrap(muon(model, False))
    train(context, model, optimizer, range(2))
    dist.save_state_dict(views(model, optimizer), path)
    train(context, model, optimizer, range(2, 4))
    again = wrap(muon(resumed, False))
    with no_notices():
        dist.load_state_dict(views(resumed, again), path)
        train(context, resumed, again, range(2, 4))
    assert_same(weights(resumed), weights(model))


@case("sharding2", on="simulated")
def later_steps_cost_what_a_declared_run_does(context):
    costs = []
    for declared in (True, False):
        optimizer = context.shard(muon(model := Net(), declared))
        train(context, model, optimizer, range(2))
        with counted() as counts:
            train(context, model, optimizer, range(1))
        costs.append((counts.under("collectives"), counts.under("kernels")))
    assert costs[0] == costs[1]
    assert all(costs[0])
