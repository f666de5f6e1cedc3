"""Whatever a long run does, in any order, the optimizer stays with the float64 reference."""

import copy
import itertools
import signal
import tempfile
from pathlib import Path

import numpy as np
import paddle
import pytest
from helpers import ON_CARD, cut_short, masters_of, noticed, parameter, randn, set_grad, tensors_of, values
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule
from paddle import nn
from reference import AdamWReference, MuonReference, positions

from paddle_muon import Muon, MuonShardingOptimizer, load_checkpoint, save_checkpoint

TENSORS = [((4, 6), "bfloat16"), ((4, 6), "bfloat16"), ((2, 5, 3), "float32"), ((7,), "bfloat16"), ((5,), "float32")]
RATE, INDICES = 0.05, st.integers(0, len(TENSORS) - 1)
SETUPS = st.fixed_dictionaries(
    {
        "offload": st.sampled_from([None, "disk", "host"] if ON_CARD else [None, "disk"]),
        "backend": st.sampled_from(["paddle"] if ON_CARD else ["paddle", "blas"]),
        "muon_max_group_bytes": st.sampled_from([1, 1 << 20]),
        "sharder": st.booleans(),
    }
)
GRADIENTS = st.lists(st.sampled_from([1.0, 1.0, 1e-9, 0.0, None]), min_size=len(TENSORS), max_size=len(TENSORS))


def rounded(array, dtype):
    return values(paddle.to_tensor(np.float32(array)).astype(dtype))


class LongRun(RuleBasedStateMachine):
    @initialize(setup=SETUPS)
    def start(self, setup):
        self.directory, self.seeds, self.saved = tempfile.TemporaryDirectory(), itertools.count(1), None
        self.build(setup)
        options = {"momentum": 0.5, "decay": 0.1}
        self.references = [
            AdamWReference(values(p), decay=0.1)
            if len(p.shape) == 1
            else MuonReference(values(p), list(positions(p.shape).reshape(-1, *p.shape[-2:])), **options)
            for p in self.model
        ]
        self.optimizer.step()  # With no gradients. Every tensor has state from now on.

    def build(self, setup):
        options = {key: value for key, value in setup.items() if key != "sharder"}
        options["offload_dir"] = self.directory.name if setup["offload"] == "disk" else None
        self.model = nn.ParameterList([parameter(randn(*s, seed=next(self.seeds)), dtype) for s, dtype in TENSORS])
        muon = Muon(RATE, model=self.model, momentum=0.5, weight_decay=0.1, **options)
        self.optimizer = MuonShardingOptimizer(muon) if setup["sharder"] else muon

    def teardown(self):
        if hasattr(self, "directory"):
            self.directory.cleanup()

    def give(self, sizes):
        self.optimizer.clear_grad(set_to_zero=False)
        grads = {}
        for number, (param, size) in enumerate(zip(self.model, sizes)):
            if size is not None and not param.stop_gradient:
                param.main_grad, grads[number] = None, randn(*param.shape, seed=next(self.seeds)) * np.float32(size)
                set_grad(param, grads[number])
        return grads

    @rule(sizes=GRADIENTS, ctrl_c=st.booleans())
    def step(self, sizes, ctrl_c):
        for number, grad in self.give(sizes).items():
            self.references[number].step(grad, RATE)
        if not ctrl_c:
            self.optimizer.step()
            return
        before = signal.signal(signal.SIGINT, signal.default_int_handler)
        with self.in_the_update(lambda: signal.raise_signal(signal.SIGINT)), pytest.raises(KeyboardInterrupt):
            self.optimizer.step()
        signal.signal(signal.SIGINT, before)

    def in_the_update(self, action):
        return cut_short(type(self.optimizer.muon_state.distributor), "finish", 0, action)

    @rule(culprit=INDICES, bad=st.sampled_from([np.inf, np.nan]))
    def nonfinite_step(self, culprit, bad):
        if culprit in self.give([bad if number == culprit else 1.0 for number in range(len(TENSORS))]):
            with noticed("skipped"):
                self.optimizer.step()

    @rule(number=INDICES, share=st.sampled_from([0.2, 1.0]))
    def edit(self, number, share):
        param, seed = self.model[number], next(self.seeds)
        old, chosen = values(param), np.random.default_rng(seed).random(param.shape) < share
        new = rounded(np.where(chosen, randn(*param.shape, seed=seed) + 10 * (old < 5), old), param.dtype)
        param.set_value(paddle.to_tensor(np.float32(new)).astype(param.dtype))
        self.references[number].weight = np.where(new != old, new, self.references[number].weight)

    @rule(number=INDICES)
    def freeze_or_thaw(self, number):
        self.model[number].stop_gradient = not self.model[number].stop_gradient

    @rule()
    def save(self):
        save_checkpoint(Path(self.directory.name, "saved"), self.model, self.optimizer)
        self.saved = copy.deepcopy(self.references)

    @precondition(lambda self: self.saved)
    @rule(setup=st.none() | SETUPS, crash=st.booleans())
    def load(self, setup, crash):
        if crash:
            self.give([1.0] * len(TENSORS))
            with self.in_the_update(lambda: 1 / 0), pytest.raises(ZeroDivisionError):
                self.optimizer.step()
            with pytest.raises(RuntimeError, match="has not finished"):
                self.save()
        if setup:
            self.build(setup)
        load_checkpoint(Path(self.directory.name, "saved"), self.model, self.optimizer)
        self.references = copy.deepcopy(self.saved)

    @rule(setup=SETUPS, weights_first=st.booleans())
    def move_through_state_dicts(self, setup, weights_first):
        loads = [("model", self.model.state_dict()), ("optimizer", self.optimizer.state_dict())]
        self.build(setup)
        for owner, state in loads if weights_first else reversed(loads):
            getattr(self, owner).set_state_dict(state)

    @invariant()
    def the_weights_are_the_references_rounded(self):
        for param, reference in zip(self.model, self.references):
            slack = 2**-8 if param.dtype == paddle.bfloat16 else 1e-6
            np.testing.assert_allclose(values(param), reference.weight, rtol=slack, atol=2e-4)

    @rule()
    def the_state_is_the_references(self):
        state = tensors_of(self.optimizer) | masters_of(self.optimizer)
        for number, reference in enumerate(self.references):
            np.testing.assert_allclose(state[f"{number}.moment1_0"], reference.moment, rtol=1e-4, atol=1e-6)
            if f"{number}.w_0" in state:
                np.testing.assert_allclose(state[f"{number}.w_0"], reference.weight, rtol=1e-6, atol=2e-4)


LongRun.TestCase.settings = settings(max_examples=30, stateful_step_count=30)
TestLongRun = LongRun.TestCase
