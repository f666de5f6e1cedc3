"""Random sequences of what ordinary scripts do, on real ranks beside one process."""

import copy
import os

import numpy as np
import paddle
import paddle.distributed as dist
from helpers import make_scaler, randn, values
from paddle import nn
from paddle.distributed import fleet
from ranks import small_buckets
from registry import case

from paddle_muon import Muon, load_checkpoint, save_checkpoint

LAYERS, STEPS, PASSES = 6, 8, 2
SEEDS = range(int(os.environ.get("RANDOM_SCRIPTS", 3)))
MODES = {
    "plain": {},
    "comm_overlap": {"comm_overlap": True},
    "shard_gradients": {"shard_gradients": True},
    "both": {"comm_overlap": True, "shard_gradients": True},
}


class Run:
    """A model of two halves, with one optimizer or with one for each half."""

    def __init__(self, wrap, optimizers, frozen):
        halves = [nn.LayerList([nn.Linear(12, 14) for _ in range(LAYERS // 2)]) for _ in range(2)]
        self.model, self.layers = nn.LayerList(halves), [*halves[0], *halves[1]]
        for number, param in enumerate(self.model.parameters()):
            param.set_value(randn(*param.shape, seed=number))
        self.freeze(frozen)
        self.parts = [self.model] if optimizers == 1 else halves
        options = {"weight_decay": 0.2, "adam_epsilon": 1e-3, "ns_steps": 2, "grad_clip": nn.ClipGradByGlobalNorm(9.0)}
        self.optimizers = [wrap(Muon(0.05, model=part, **options)) for part in self.parts]

    def freeze(self, frozen):
        for number, layer in enumerate(self.layers):
            for param in layer.parameters():
                param.stop_gradient = number in frozen

    def loss(self, used, seed):
        """None if it would reach nothing."""
        params = [param for number in used for param in self.layers[number].parameters() if not param.stop_gradient]
        terms = [
            (p * paddle.to_tensor(randn(*p.shape, seed=(*seed, n))) + 0.1 * p * p).sum() for n, p in enumerate(params)
        ]
        return sum(terms) if terms else None

    def clear(self, way, set_to_zero):
        for optimizer in self.optimizers if way == "optimizer" else ():
            optimizer.clear_grad(set_to_zero)
        for layer in {"model": [self.model], "parts": self.parts}.get(way, ()):
            layer.clear_gradients(set_to_zero)


class Script:
    def __init__(self, context, mode, optimizers, scaled, seed):
        self.context, self.mode, self.count, self.seed = context, mode, optimizers, seed
        self.random = np.random.default_rng([seed, optimizers, len(mode)])
        self.frozen = self.some_layers(0.3)
        self.run = Run(context.shard, optimizers, self.frozen)
        self.twin = Run(lambda muon: muon, optimizers, self.frozen)
        self.scaler = None
        if scaled:
            self.scaler = fleet.distributed_scaler(make_scaler(64.0)) if seed % 2 else make_scaler(64.0)
        self.log = []

    def happens(self, event, chance):
        if happens := self.random.random() < chance:
            self.log.append(event)
        return happens

    def some_layers(self, share):
        return {number for number in range(LAYERS) if self.random.random() < share}

    def refreeze(self):
        self.frozen ^= self.some_layers(0.3)
        self.log.append(f"frozen {self.frozen}")
        for run in (self.run, self.twin):
            run.freeze(self.frozen)

    def backward(self, seed, everyone=False, overflows=False):
        """Returns whether every rank has made a pass."""
        replicas, made = self.context.replicas, []
        unused = self.some_layers(0.25)
        for replica in range(replicas):
            half = range(LAYERS)[self.random.integers(2) * LAYERS // 2 :][: LAYERS // 2]
            skipped = set(half) if self.happens(f"{replica} skips {half}", 0.2) else self.some_layers(0.2)
            used = range(LAYERS) if everyone else sorted(set(range(LAYERS)) - unused - skipped)
            self.log.append(f"{replica} uses {used}")
            loss = self.twin.loss(used, (*seed, replica))
            made.append(loss is not None)
            factor = np.inf if overflows and replica == 1 else 1.0
            if loss is not None:
                (loss * factor / replicas).backward()
                if replica == self.context.replica:
                    loss = self.run.loss(used, (*seed, replica)) * factor
                    (self.scaler.scale(loss) if self.scaler else loss).backward()
        return all(made)

    def clear(self):
        way, set_to_zero = self.random.choice(["optimizer", "model", "parts"]), bool(self.random.integers(2))
        self.log.append(f"clear {way} {set_to_zero}")
        for run in (self.run, self.twin):
            run.clear(way, set_to_zero)

    def step(self, number):
        if self.happens("a dropped pass", 0.15):
            self.backward((self.seed, number, 9), everyone=True)
            self.clear()
        passes = PASSES - self.happens("a short step", 0.2)
        overflows = self.happens("an overflow", 0.15)
        all_made = [self.backward((self.seed, number, micro), overflows=overflows) for micro in range(passes)]
        if all(all_made):  # As to log the loss.
            dist.all_reduce(paddle.ones([3]), group=self.context.hcg.get_sharding_parallel_group())
        if late_freeze := self.happens("a layer is frozen for the step alone", 0.15):
            for run in (self.run, self.twin):
                run.freeze(self.frozen | {number % LAYERS})
        order = self.random.permutation(self.count)
        clips = self.mode != "plain" and not (late_freeze or overflows) and self.happens("clip_grad_norm_", 0.2)
        for optimizer in self.run.optimizers if clips and self.scaler else ():
            self.scaler.unscale_(optimizer)
        if clips:
            got, want = (nn.utils.clip_grad_norm_(run.model.parameters(), 3.0).item() for run in (self.run, self.twin))
            np.testing.assert_allclose(got, want, rtol=1e-4, err_msg=str(self.log))
        for index in order:
            self.scaler.step(self.run.optimizers[index]) if self.scaler else self.run.optimizers[index].step()
            self.twin.optimizers[index].step()
        if self.scaler:
            self.scaler.update()
        for run in (self.run, self.twin):
            run.freeze(self.frozen)
        self.clear()

    def resume(self):
        """The new run is built with other layers frozen. The twin only loses its gradients."""
        by_checkpoint = self.happens("by checkpoint", 0.5)
        new = Run(self.context.shard, self.count, self.some_layers(0.3) if by_checkpoint else self.frozen)
        for number, (part, optimizer) in enumerate(zip(self.run.parts, self.run.optimizers)):
            if by_checkpoint:
                path = self.context.directory / f"script-{self.context.topology}-{number}"
                save_checkpoint(path, part, optimizer)
                load_checkpoint(path, new.parts[number], new.optimizers[number])
            else:
                new.parts[number].set_state_dict(part.state_dict())
                new.optimizers[number].set_state_dict(copy.deepcopy(optimizer.state_dict()))
        new.freeze(self.frozen)
        self.run = new
        self.twin.clear("optimizer", False)

    def play(self):
        for number in range(STEPS):
            if self.happens("refreeze", 0.4):
                self.refreeze()
            if self.happens("edit", 0.2):
                for run in (self.run, self.twin):
                    run.layers[number % LAYERS].weight.set_value(randn(12, 14, seed=number))
            if self.happens("set_lr", 0.2):
                for optimizer in (*self.run.optimizers, *self.twin.optimizers):
                    optimizer.set_lr(0.02 + number / 100)
            if self.happens("resume", 0.15):
                self.resume()
            self.step(number)
            for (name, got), want in zip(self.run.model.named_parameters(), self.twin.model.parameters()):
                np.testing.assert_allclose(values(got), values(want), atol=1e-4, err_msg=f"{name} {self.log}")
            self.log.append("|")


def play_scripts(context, mode, optimizers, scaled, state_layout="whole", seeds=SEEDS):
    context.configure(accumulate_steps=PASSES, state_layout=state_layout, **MODES[mode])
    with small_buckets():
        for seed in seeds:
            Script(context, mode, optimizers, scaled, seed + 100 * context.size).play()


def on_more_ranks(topology, *_):
    return topology != "sharding2"


@case("sharding2", "sharding3", "data2-sharding2", slow=on_more_ranks, mode=list(MODES), optimizers=[1, 2])
def a_random_script_matches_one_process(context, mode, optimizers):
    play_scripts(context, mode, optimizers, scaled=False)


@case("sharding2", on="card", mode=list(MODES), optimizers=[1, 2])
def a_random_script_with_a_scaler_matches_one_process(context, mode, optimizers):
    play_scripts(context, mode, optimizers, scaled=True)


@case("sharding2", "sharding3", "sharding4", mode=["comm_overlap", "shard_gradients"])
def a_random_script_under_the_even_layout_matches_one_process(context, mode):
    optimizers = 2 if context.size == 3 else 1
    play_scripts(context, mode, optimizers, paddle.get_device() != "cpu", "even", SEEDS[:1])
