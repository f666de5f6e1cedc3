"""`update_size="like_adamw"`. tests/test_refinements.py has it on every layout."""

import numpy as np
import paddle
import pytest
from helpers import assert_same, noticed, parameter, randn, step, tensors_of, values
from paddle import nn
from reference import AdamWReference, MuonReference, mud, newton_schulz, relative_error
from simulated_device.counters import counted

from paddle_muon import Muon, load_checkpoint, save_checkpoint

SHAPE = (48, 80)


def sized(params, **options):
    return Muon(1.0, params, **{"update_size": "like_adamw", "muon_exclude_patterns": [], "weight_decay": 0, **options})


def low_rank(seed):
    return randn(SHAPE[0], 3, seed=seed) @ randn(3, SHAPE[1], seed=seed)


GRADIENTS = {
    "agreeing": lambda seed: randn(*SHAPE),
    "of low rank": lambda seed: low_rank(0),
    "noise": lambda seed: randn(*SHAPE, seed=seed),
}


@pytest.mark.parametrize("kind", GRADIENTS)
def test_a_step_is_about_as_large_as_adamws(kind):
    weight = parameter(np.zeros(SHAPE))
    optimizer, adamw = sized([weight]), AdamWReference(values(weight), betas=(0.95, 0.95), decay=0)
    for seed in range(60):
        (change,), want = step(optimizer, [weight], [GRADIENTS[kind](seed)]), adamw.step(GRADIENTS[kind](seed), 1.0)
        assert 0.7 < np.linalg.norm(change) / np.linalg.norm(want) < 1.3


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"ns_method": "mud"}, {"ortho": mud}),
        ({"ns_method": "spectral"}, {}),
        ({"ns_method": "gram"}, {}),
        ({"ns_coeff_type": "aol"}, {"ortho": lambda x: newton_schulz(x, "aol")}),
        ({"momentum": 0.0}, {"momentum": 0.0}),
        ({"muon_extra_scale_factor": 0.4}, {"factor": 0.4}),
        ({"offload": "host", "momentum_dtype": "int8"}, {}),
    ],
)
def test_it_matches_the_reference(options, expected, backend):
    weight = parameter(np.zeros(SHAPE))
    optimizer = sized([weight], backend=backend, **options)
    reference = MuonReference(values(weight), decay=0, sized=True, **expected)
    for seed, size in enumerate([1e-8, 0, 1e-7, 1e-9]):
        grad = (low_rank(0) + 0.3 * randn(*SHAPE, seed=seed)) * np.float32(size)
        error = relative_error(step(optimizer, [weight], [grad])[0], reference.step(grad, 1.0))
        assert error < (0.1 if "momentum_dtype" in options else 1e-3)


def test_one_dominant_direction_makes_it_at_most_twice_adamws(backend):
    weight, grad = parameter(np.zeros(SHAPE)), np.ones(SHAPE) + 0.02 * randn(*SHAPE)
    (change,) = step(sized([weight], backend=backend), [weight], [grad])
    assert np.sqrt(np.mean(change**2)) == pytest.approx(2, rel=1e-3)


def test_it_follows_a_clip_a_schedule_and_groups_of_their_own(backend):
    params = [parameter(np.zeros(SHAPE)) for _ in range(3)]
    groups = [
        {"params": params[0]},
        {"params": params[1], "momentum": 0.5},
        {"params": params[2], "update_size": "fixed"},
    ]
    schedule = lambda number: 0.6 + 0.1 * number  # noqa: E731
    optimizer = sized(groups, backend=backend, momentum=schedule, grad_clip=nn.ClipGradByNorm(1.0), metrics_every=1)
    references = [MuonReference(np.zeros(SHAPE), decay=0, sized=number < 2) for number in range(3)]
    for seed in range(3):
        grads = [randn(*SHAPE, seed=seed + number) * 10.0 ** ((seed + number) % 3) for number in range(3)]
        changes = step(optimizer, params, grads)
        for reference, momentum, grad, change in zip(references, (schedule(seed), 0.5, schedule(seed)), grads, changes):
            reference.momentum = momentum
            assert relative_error(change, reference.step(grad / np.linalg.norm(grad), 1.0)) < 1e-4
    assert optimizer.metrics()[f"update_rms/{params[0].name}"] == pytest.approx(np.sqrt(np.mean(changes[0] ** 2)), 1e-4)


@pytest.mark.parametrize("size", [1e-30, 1e-22, 1e18, 1e30])
@pytest.mark.measured
def test_the_gradients_magnitude_does_not_matter(size, backend):
    weight = parameter(np.zeros(SHAPE))
    optimizer = sized([weight], backend=backend, ns_matmul_dtype="float32")
    reference = MuonReference(values(weight), decay=0, sized=True)
    for seed in range(2):
        (change,) = step(optimizer, [weight], [randn(*SHAPE, seed=seed) * np.float32(size)])
        assert relative_error(change, reference.step(randn(*SHAPE, seed=seed), 1.0)) < 1e-4


def test_after_adamw_the_steps_go_on_at_its_size():
    weight = parameter(np.zeros(SHAPE))
    adamw = paddle.optimizer.AdamW(1.0, parameters=[weight], weight_decay=0.0)
    for seed in range(40):
        (last,) = step(adamw, [weight], [randn(*SHAPE, seed=seed)])
    optimizer = sized([weight])
    optimizer.load_adamw_state(adamw.state_dict())
    (change,) = step(optimizer, [weight], [randn(*SHAPE, seed=40)])
    assert 0.7 < np.linalg.norm(change) / np.linalg.norm(last) < 1.3


@pytest.mark.parametrize(("saved", "built"), [("fixed", "like_adamw"), ("like_adamw", "fixed")])
@pytest.mark.parametrize("checkpoint", [False, True])
def test_a_resumed_run_keeps_the_size_that_it_was_saved_with(saved, built, checkpoint, tmp_path):
    old, new = nn.Linear(*SHAPE, bias_attr=False), nn.Linear(*SHAPE, bias_attr=False)
    first, second = Muon(model=old, update_size=saved), Muon(model=new, update_size=built)
    step(first, [old.weight], [randn(*SHAPE)])
    with noticed(f'update_size="{saved}"'):
        if checkpoint:
            save_checkpoint(tmp_path, old, first)
            load_checkpoint(tmp_path, new, second)
        else:
            new.set_state_dict(old.state_dict())
            second.set_state_dict(first.state_dict())
    np.testing.assert_array_equal(*(step(o, [m.weight], [low_rank(1)]) for m, o in ((old, first), (new, second))))
    assert_same(tensors_of(second), tensors_of(first))


def test_what_it_cannot_mean_is_refused():
    with pytest.raises(ValueError, match="muon_version=1"):
        sized([parameter(np.zeros(SHAPE))], muon_version=1)
    with pytest.raises(ValueError, match="like_adamw"):
        sized([{"params": parameter(np.zeros(SHAPE)), "update_size": "adamw"}])


@pytest.mark.simulated
def test_it_adds_no_wait_for_the_device():
    syncs = []
    for size in ("fixed", "like_adamw"):
        optimizer = sized([weight := parameter(np.zeros(SHAPE))], update_size=size)
        weight.grad = paddle.to_tensor(randn(*SHAPE))
        optimizer.step()
        with counted() as counts:
            optimizer.step()
        syncs.append(counts["syncs"])
    assert syncs == [1, 1]
