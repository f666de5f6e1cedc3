"""A toy rule in one file: sign descent on a momentum, damped by a running mean of each expert's squared gradient.

It updates any parameter that is marked `takes_sign_rule`.
"""

import contextlib

import numpy as np

from paddle_muon.rules import RULES
from paddle_muon.rules.base import Rule, Slot


class SignRule(Rule):
    def applies_to(self, spec):
        return getattr(spec.param, "takes_sign_rule", False)

    def slots(self, spec):
        return [Slot.like(spec, "velocity"), Slot("energy", 1, (spec.layout.units,), None)]

    def update(self, work):
        backend, settings = self.ortho.backend, work.settings
        for segment in work.segments:
            grad = segment.grad if settings.grad_scale is None else segment.grad * backend.view(settings.grad_scale)
            velocity, energy = segment.state["velocity"], segment.state["energy"].reshape([-1, 1])
            velocity[...] = 0.9 * velocity + grad
            energy[...] = 0.5 * energy + backend.sum((grad * grad).reshape([segment.units, -1]), (1,))
            signs = (velocity / backend.at_least(abs(velocity), 1e-30)).reshape([segment.units, -1])
            segment.weight[...] = segment.weight * settings.keep - (signs / (1 + energy)).reshape([-1]) * settings.rate


@contextlib.contextmanager
def sign_rule_added():
    RULES.insert(0, SignRule)
    try:
        yield
    finally:
        RULES.remove(SignRule)


def reference_weight(weight, grads, units, rate, decay):
    weight, velocity, energy = weight.astype(np.float64).reshape(units, -1), 0, 0
    for grad in grads:
        grad = grad.astype(np.float64).reshape(units, -1)
        velocity, energy = 0.9 * velocity + grad, 0.5 * energy + (grad**2).sum(1, keepdims=True)
        weight = weight * (1 - rate * decay) - rate * np.sign(velocity) / (1 + energy)
    return weight.ravel()
