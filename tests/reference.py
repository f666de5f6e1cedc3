"""Muon and AdamW in NumPy float64, written from the maths alone. It imports nothing from the package."""

import numpy as np

SIMPLE = (3.4445, -4.7750, 2.0315)
TABLES = {
    "simple": [SIMPLE] * 5,
    "quintic": [
        (4.0848, -6.8946, 2.9270),
        (3.9505, -6.3029, 2.6377),
        (3.7418, -5.5913, 2.3037),
        (2.8769, -3.1427, 1.2046),
        (2.8366, -3.0525, 1.2012),
    ],
    "polar_express": [
        (8.2051, -22.9019, 16.4607),
        (4.0664, -2.8612, 0.5184),
        (3.9096, -2.8234, 0.5250),
        (3.2856, -2.4153, 0.4853),
        (2.2779, -1.6198, 0.3985),
        (1.8726, -1.2307, 0.3585),
        (1.8564, -1.2132, 0.3568),
        (1.875, -1.25, 0.375),
    ],
    "aol": [
        (4.6051, -9.6552, 5.6769),
        (4.7505, -6.0861, 2.1790),
        (2.7763, -2.3190, 0.5523),
        (2.4231, -2.2861, 0.8193),
    ],
    "deepseekv4": [SIMPLE] * 8 + [(2, -1.5, 0.5)] * 2,
}
STEPS = {"simple": 5, "quintic": 5, "polar_express": 5, "aol": 4, "deepseekv4": 10}


def relative_error(got, want):
    got, want = np.asarray(got, np.float64), np.asarray(want, np.float64)
    assert got.shape == want.shape
    return np.linalg.norm(got - want) / max(np.linalg.norm(want), 1e-300)


def newton_schulz(x, preset="quintic", steps=None):
    """`preset` is a name or a list of coefficients."""
    x = np.asarray(x, np.float64)
    if x.shape[0] > x.shape[1]:
        return newton_schulz(x.T, preset, steps).T
    if not x.any():
        return x
    table = TABLES[preset] if isinstance(preset, str) else preset
    steps = steps or (STEPS[preset] if isinstance(preset, str) else len(table))
    if preset == "aol":
        sums = np.abs(x @ x.T).sum(1, keepdims=True)
        x = x / np.sqrt(np.where(sums > 0, sums, 1))
    else:
        x = x / np.linalg.norm(x)
    for step in range(steps):
        a, b, c = table[min(step, len(table) - 1)]
        gram = x @ x.T
        x = a * x + (b * gram + c * gram @ gram) @ x
    return x


def mud(x):
    x = np.asarray(x, np.float64)
    if x.shape[0] > x.shape[1]:
        return mud(x.T).T
    x = x / np.linalg.norm(x, axis=1, keepdims=True)
    y = np.linalg.solve(np.tril(x @ x.T), x)
    return y / np.linalg.norm(y, axis=1, keepdims=True)


def positions(shape):
    """Each element's flat position. Slices of this, as [in, out] matrices, say where a block lies."""
    return np.arange(int(np.prod(shape))).reshape(shape)


def _finish(weight, update, lr, decay, cautious, hyperball):
    if hyperball:
        radius = np.linalg.norm(weight)
        moved = weight - lr * radius * update / max(np.linalg.norm(update), 1e-300)
        return radius * moved / np.linalg.norm(moved)
    decayed = update * weight >= 0 if cautious else 1
    return weight - lr * (update + decay * weight * decayed)


class MuonReference:
    """One parameter. `blocks` lists each block's `positions`; by default the parameter is one matrix."""

    def __init__(
        self, weight, blocks=None, *, momentum=0.95, nesterov=True, decay=0.01, version=3, factor=0.2,
        ortho=newton_schulz, normuon_beta=None, cautious=False, hyperball=False, sized=False,
    ):  # fmt: skip
        self.weight = np.array(weight, np.float64)
        self.blocks = blocks or [positions(self.weight.shape)]
        assert sorted(np.concatenate([block.ravel() for block in self.blocks])) == list(range(self.weight.size))
        self.moment, self.update = np.zeros_like(self.weight), np.zeros_like(self.weight)
        self.neurons, self.squares = [0.0] * len(self.blocks), [0.0] * len(self.blocks)
        self.sized, self.unfilled = sized, 1.0  # The weight that the averages' first zeros still have.
        self.momentum, self.nesterov, self.decay, self.version, self.factor = (
            momentum,
            nesterov,
            decay,
            version,
            factor,
        )
        self.ortho, self.normuon_beta, self.cautious, self.hyperball = (
            ortho,
            normuon_beta,
            cautious,
            hyperball,
        )

    def step(self, grad, lr):
        """Returns the change in the weight."""
        grad, before = np.asarray(grad, np.float64), self.weight.copy()
        self.moment = self.momentum * self.moment + (1 - self.momentum) * grad
        u = (1 - self.momentum) * grad + self.momentum * self.moment if self.nesterov else self.moment
        flat = self.weight.reshape(-1)
        self.unfilled *= self.momentum
        for number, block in enumerate(self.blocks):
            fan_in, fan_out = block.shape
            direction, idle = u.reshape(-1)[block], not grad.reshape(-1)[block].any()
            update = 0 * direction if idle else self.ortho(direction)
            like_adamw = self.sized and self._like_adamw(number, grad.reshape(-1)[block], direction, update)
            if self.normuon_beta is not None:
                beta = self.normuon_beta
                self.neurons[number] = beta * self.neurons[number] + (1 - beta) * (update**2).mean(0)
                even = update / (np.sqrt(self.neurons[number]) + 1e-8)
                update = even * np.linalg.norm(update) / max(np.linalg.norm(even), 1e-300)
            squared = {1: max(1, fan_out / fan_in), 2: fan_out / fan_in, 3: max(fan_in, fan_out)}[self.version]
            scale = like_adamw * self.factor / 0.2 if self.sized else self.factor * np.sqrt(squared)
            update = self.update.reshape(-1)[block] = update * scale
            flat[block] = _finish(flat[block], update, lr, self.decay, self.cautious, self.hyperball)
        return self.weight - before

    def _like_adamw(self, number, grad, direction, update):
        """The factor at which `update` descends along `direction` as AdamW's would, or is twice as large as that."""
        beta = self.momentum
        self.squares[number] = beta * self.squares[number] + (1 - beta) * np.sum(grad**2)
        if not update.any():
            return 0.0
        unbiased = np.linalg.norm(direction) / (1 - self.unfilled * (beta if self.nesterov else 1))
        size = min(1.0, unbiased / np.sqrt(self.squares[number] / (1 - self.unfilled))) * np.sqrt(grad.size)
        return size * min(0.8 * np.linalg.norm(direction) / np.sum(direction * update), 2 / np.linalg.norm(update))


class AdamWReference:
    def __init__(
        self, weight, *, betas=(0.9, 0.95), epsilon=1e-8, decay=0.01, cautious=False, hyperball=False, amsgrad=False
    ):
        self.amsgrad, self.largest = amsgrad, 0.0
        self.weight = np.array(weight, np.float64)
        self.moment, self.square, self.steps = np.zeros_like(self.weight), np.zeros_like(self.weight), 0
        self.betas, self.epsilon, self.decay, self.cautious, self.hyperball = (
            betas,
            epsilon,
            decay,
            cautious,
            hyperball,
        )

    def step(self, grad, lr):
        """Returns the change in the weight."""
        grad, before, (beta1, beta2) = np.asarray(grad, np.float64), self.weight, self.betas
        self.steps += 1
        self.moment = beta1 * self.moment + (1 - beta1) * grad
        self.square = beta2 * self.square + (1 - beta2) * grad**2
        self.largest = square = np.maximum(self.largest, self.square) if self.amsgrad else self.square
        update = self.moment / (1 - beta1**self.steps) / (np.sqrt(square / (1 - beta2**self.steps)) + self.epsilon)
        self.update = update
        rate = 0 if self.hyperball and not grad.any() else lr
        self.weight = _finish(before, update, rate, self.decay, self.cautious, self.hyperball)
        return self.weight - before


def tensor_metrics(name, reference, grad):
    """What a sampled step should report, after `reference` has stepped. `grad` is before clipping."""
    return {
        f"update_rms/{name}": np.sqrt(np.mean(reference.update**2)),
        f"weight_rms/{name}": np.sqrt(np.mean(reference.weight**2)),
        f"grad_norm/{name}": np.linalg.norm(np.asarray(grad, np.float64)),
    }
