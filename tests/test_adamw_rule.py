import numpy as np
import paddle
import pytest
from helpers import parameter, randn, step, values
from paddle import nn
from reference import AdamWReference, relative_error

from paddle_muon import Muon

CLIPS = [None, nn.ClipGradByGlobalNorm(0.5), nn.ClipGradByNorm(0.5), nn.ClipGradByValue(0.3, -0.1)]


@pytest.mark.parametrize("clip", CLIPS, ids=lambda clip: type(clip).__name__)
def test_updates_equal_paddles_adamw(clip, backend):
    shapes = [(7,), (5, 9), (300, 500), (1,), ()]
    changes = []
    for ours in (True, False):
        params = [parameter(randn(*shape) * 0.1) for shape in shapes]
        params[0].optimize_attr["learning_rate"] = 0.5
        params[1].need_clip = False
        schedule = paddle.optimizer.lr.ExponentialDecay(0.01, 0.8)
        shared = {
            "parameters": params,
            "weight_decay": 0.2,
            "grad_clip": clip,
            "apply_decay_param_fun": lambda name, skipped=params[1].name: name != skipped,
        }
        if ours:
            adam = {"adam_beta1": 0.8, "adam_beta2": 0.99, "adam_epsilon": 1e-4}
            optimizer = Muon(schedule, muon_exclude_patterns=[""], backend=backend, **adam, **shared)
        else:
            optimizer = paddle.optimizer.AdamW(schedule, 0.8, 0.99, 1e-4, **shared)
        changes.append([])
        for seed in range(1, 6):
            grads = [randn(*shape, seed=seed) * seed for shape in shapes]
            if seed == 2:
                grads[0] = None  # Its step count must stand still too.
            changes[-1] += step(optimizer, params, grads)
            schedule.step()
    for got, want in zip(*changes):
        assert relative_error(got, want) < 1e-4


def test_its_own_rate_and_decay_and_a_chunked_tensor_match_the_reference(backend):
    vector = parameter(randn(1000))
    options = {"adam_lr_ratio": 0.5, "adam_weight_decay": 0.4, "lr_ratio": lambda param: 3.0}
    optimizer = Muon(0.02, [vector], backend=backend, muon_max_group_bytes=1200, **options)
    reference = AdamWReference(values(vector), decay=0.4)
    for seed in range(1, 4):
        (change,) = step(optimizer, [vector], [randn(1000, seed=seed)])
        assert relative_error(change, reference.step(randn(1000, seed=seed), 0.03)) < 1e-4


@pytest.mark.cpu
def test_sparse_embedding_gradients_train_like_dense_ones(backend):
    weights = []
    for sparse in (True, False):
        table = nn.Embedding(6, 4, sparse=sparse)
        table.weight.set_value(randn(6, 4))
        optimizer = Muon(0.1, model=table, backend=backend, grad_clip=nn.ClipGradByGlobalNorm(0.1))
        for ids in ([1, 1, 3], [0, 3], [], [5]):
            if ids:
                (table(paddle.to_tensor(ids)) ** 2).sum().backward()
                assert table.weight.grad.is_selected_rows() == sparse
            optimizer.step()
            optimizer.clear_grad()
        weights.append(values(table.weight))
    np.testing.assert_allclose(*weights, atol=1e-6)
    assert np.abs(weights[0] - randn(6, 4))[1].min() > 0.1


def test_a_tensor_longer_than_one_job_matches_the_reference(backend):
    vector, grad = parameter(randn(1_100_000)), randn(1_100_000, seed=1)
    reference = AdamWReference(values(vector))
    (change,) = step(Muon(0.02, [vector], backend=backend), [vector], [grad])
    np.testing.assert_allclose(change, reference.step(grad, 0.02), atol=1e-6)
