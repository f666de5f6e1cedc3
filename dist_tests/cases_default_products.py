"""Every topology with the options that a card gets by default, fp16 products among them, against float64."""

import numpy as np
import paddle
import pytest
from helpers import parameter, randn, values
from paddle import nn
from paddle.distributed import fleet
from paddle.distributed.sharding import group_sharded_parallel
from reference import AdamWReference, MuonReference, relative_error
from registry import TOPOLOGIES, case

from paddle_muon import FFNInfo, Muon
from paddle_muon.state.manager import find_state

TOLERANCE = 1e-2  # fp16 products are within 4e-3 here. A wrong block or scale is off by tenths.
FUSED = 2


class Weights(nn.ParameterList):
    """Tensor-parallel ranks share each weight along its axis. A fused one's halves are shared one by one."""

    def __init__(self, context, more_shapes):
        self.degree, self.position = (
            context.hcg.get_model_parallel_world_size(),
            context.hcg.get_model_parallel_rank(),
        )
        self.shapes = [(20, 48), (48, 20), (20, 72), (3, 24, 8), (42,), *more_shapes]
        self.axes = [1, 0, 1, 1, 0, *[None] * len(more_shapes)]
        self.stage = context.hcg.get_stage_id()
        super().__init__([parameter(self.shard(n, self.start(n))) for n in range(len(self.shapes))])
        for param, axis in zip(self, self.axes):
            if self.degree > 1:
                param.is_distributed, param.split_axis = True, axis

    def start(self, number):
        return 0.1 * randn(*self.shapes[number], seed=100 * self.stage + number)

    def gradient(self, number, step, replica):
        return randn(*self.shapes[number], seed=10_000 * (1 + step) + 1000 * replica + 100 * self.stage + number)

    def shard(self, number, whole):
        if self.degree == 1:
            return whole
        axis = self.axes[number]
        halves = np.split(whole, 2 if number == FUSED else 1, axis)
        return np.concatenate([np.split(half, self.degree, axis)[self.position] for half in halves], axis)

    def forward(self, step, replica):
        grads = (self.shard(number, self.gradient(number, step, replica)) for number in range(len(self)))
        return sum((param * paddle.to_tensor(grad)).sum() for param, grad in zip(self, grads))

    def reference(self, number):
        start = self.start(number)
        indices = np.arange(start.size).reshape(start.shape)
        blocks = np.split(indices, 2, 1) if number == FUSED else list(indices.reshape(-1, *start.shape[-2:]))
        return AdamWReference(start) if start.ndim == 1 else MuonReference(start, blocks)


def assert_matches_the_reference(context, wrap, more_shapes=(), level=None):
    weights = model = Weights(context, more_shapes)
    optimizer = Muon(0.05, model=model, muon_param_info_map={weights[FUSED].name: FFNInfo()})
    if level:
        model, optimizer, _ = group_sharded_parallel(model, optimizer, level, segment_size=1, buffer_max_size=0)
    else:
        optimizer = wrap(optimizer)
    if wrap is fleet.distributed_optimizer and context.topology == "data2":  # There the model reduces the gradients.
        model = fleet.distributed_model(model)
    assert find_state(optimizer).ortho.dtype == "float16"
    references = [weights.reference(number) for number in range(len(weights))]
    sep = context.hcg.get_sep_parallel_world_size()  # Its ranks' gradients are summed.
    for step in range(2):
        (model(step, context.replica) / sep).backward()
        optimizer.step()
        optimizer.clear_grad()
        squares = 0.0
        for number, reference in enumerate(references):
            grad = np.mean([weights.gradient(number, step, replica) for replica in range(context.replicas)], 0)
            reference.step(grad, 0.05)
            squares += np.sum(grad**2)
        if context.replicas == context.size:  # Otherwise the norm has other ranks' weights too.
            assert optimizer.metrics()["grad_norm"] == pytest.approx(np.sqrt(squares), rel=1e-4)
    if level == "p_g_os":
        model.get_all_parameters()
    for number, (param, reference) in enumerate(zip(weights, references)):
        start, want = (weights.shard(number, whole) for whole in (weights.start(number), reference.weight))
        assert relative_error(values(param) - start, want - start) < TOLERANCE, number
    return optimizer


@case(*TOPOLOGIES, on="card", default_products=True, way=["sharded", "overlapped", "sharded gradients", "bare"])
def the_defaults_match_the_reference(context, way):
    context.configure(way == "overlapped", shard_gradients=way == "sharded gradients")
    assert_matches_the_reference(context, fleet.distributed_optimizer if way == "bare" else context.shard)


@case("sharding2", on="card", default_products=True, level=["os", "os_g", "p_g_os"])
def the_defaults_match_the_reference_under_group_sharded_parallel(context, level):
    assert_matches_the_reference(context, None, level=level)
