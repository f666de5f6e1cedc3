"""A model of the time that the optimizer adds to a training step. docs/exchange.md states its assumptions."""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from shapes import Row
from shard_plans import BUCKET_ELEMENTS, Cards, Color, Share

from paddle_muon.distributed.assignment import OwnedRange
from paddle_muon.distributed.buckets import cut_buckets, overlapped_elements, weight_staging

GRADIENT_BYTES, WEIGHT_BYTES = 4, 2
CHUNK_BYTES = 512 << 10  # What a rank passes on at a time, on one channel: an eighth of NCCL's 4 MiB buffer.
LAUNCH_SECONDS = 8.4e-6  # NCCL's own figure for a ring.
MUON_TRAFFIC, ADAMW_TRAFFIC = 42, 38  # Bytes of memory that an update moves for each element, outside its products.


def _option(default: float, meaning: str) -> Any:
    return field(default=default, metadata={"help": meaning})


@dataclass(frozen=True)
class Cluster:
    """The defaults are for H100s with a 400 Gb/s network card each."""

    tflops: float = _option(400.0, "what a card sustains in training")
    product_tflops: float = _option(570.0, "and in Muon's products, from their timing on an H200")
    memory_gb_s: float = _option(2500.0, "a card's memory bandwidth")
    link_gb_s: float = _option(360.0, "a ring's bandwidth within a machine")
    network_gb_s: float = _option(45.0, "each card's bandwidth to other machines")
    latency_us: float = _option(5.0, "of one hop on a ring")
    channels: int = _option(16, "NCCL's parallel rings")
    tokens: int = _option(8192, "on each card in one forward pass")
    passes: int = _option(2, "forward and backward passes in a step")
    active_experts: int = _option(8, "those that a token uses in each layer")


@dataclass(frozen=True)
class Call:
    ranges: list[OwnedRange]
    machines: list[int]
    position: int
    """Of its earliest parameter, in forward order."""


def calls_of(
    colors: list[Color], cards: Cards, overlap: bool, buffer_elements: int = BUCKET_ELEMENTS, *, in_place: bool = False
) -> list[Call]:
    """In forward order. They carry flat buffers, or with `in_place`, weights that each have memory of their own."""
    calls = []
    for color in (color for color in colors if len(color.ranks) > 1):
        machines = cards.machines(color.ranks)
        limit = overlapped_elements(buffer_elements, len(machines)) if overlap else None
        staging = weight_staging(buffer_elements, len(machines)) if in_place else None
        sizes = dict(enumerate(item.size for item in color.items))
        for bucket in cut_buckets(color.plan, sizes, machines, limit, staging):
            position = color.positions[bucket.members[0]]
            calls += [Call([message.range for message in call], machines, position) for call in bucket.calls]
    return sorted(calls, key=lambda call: call.position)


class Exchange(NamedTuple):
    """A step's calls, each in forward order."""

    gradients: list[Call]
    weights: list[Call]


def muons_exchange(colors: list[Color], cards: Cards, overlap: bool, elements: int = BUCKET_ELEMENTS) -> Exchange:
    return Exchange(*(calls_of(colors, cards, overlap, elements, in_place=each) for each in (False, True)))


def traffic(exchange: Exchange) -> Counter[str]:
    """A step's calls, and its collectives and their bytes by kind, under the simulated device's names."""
    counts = Counter(collective_calls=len(exchange.gradients) + len(exchange.weights))
    for calls, width, shared, rooted in (
        (exchange.gradients, GRADIENT_BYTES, "reduce_scatter", "reduce"),
        (exchange.weights, WEIGHT_BYTES, "all_gather", "broadcast"),
    ):
        for each in (each for call in calls for each in call.ranges):
            kind = shared if each.owner is None else rooted
            counts.update({f"collectives.{kind}": 1, f"bytes.collectives.{kind}": (each.stop - each.start) * width})
    return counts


def call_seconds(call: Call, width: int, cluster: Cluster) -> float:
    """NCCL gives each channel an equal stretch of a call's bytes. The call lasts as long as its slowest channel."""
    ranks, here = len(call.machines), call.machines.count(call.machines[0])
    ring = cluster.link_gb_s if here == ranks else min(cluster.link_gb_s, here * cluster.network_gb_s)
    rate, latency = ring * 1e9 / cluster.channels, cluster.latency_us * 1e-6
    ordered = sorted(call.ranges, key=lambda each: int(4 * math.log2(each.stop - each.start)))
    edges = list(itertools.accumulate(((each.stop - each.start) * width for each in ordered), initial=0))
    channels: list[list[tuple[int | None, float]]] = [[] for _ in range(cluster.channels)]
    stretch = edges[-1] / cluster.channels
    for each, start, stop in zip(ordered, edges, edges[1:]):
        for number in range(int(start // stretch), min(math.ceil(stop / stretch), cluster.channels)):
            channels[number].append((each.owner, min(stop, (number + 1) * stretch) - max(start, number * stretch)))

    def channel_seconds(messages: list[tuple[int | None, float]]) -> float:
        seconds = 0.0
        for (owner, size), (following, _) in zip(messages, [*messages[1:], (None, 0)]):
            if owner is None:
                seconds += (ranks - 1) * (latency + size / ranks / rate)
            else:
                seconds += size / rate + _hops(owner, following, call.machines) * (
                    latency + min(size, CHUNK_BYTES) / rate
                )
        return seconds

    return LAUNCH_SECONDS + max(map(channel_seconds, channels))


def _hops(owner: int, following: int | None, machines: Sequence[int]) -> int:
    """How far a message must have gone before the next can start. Within a machine the ring's order is unknown."""
    if following is None or machines[following] == machines[owner]:
        return 0 if following == owner else len(machines) - 1
    count = machines[-1] + 1
    return (machines[following] - machines[owner]) % count * len(machines) // count


def update_seconds(share: Share, cluster: Cluster) -> float:
    moved = MUON_TRAFFIC * share.muon_elements + ADAMW_TRAFFIC * share.adamw_elements
    return share.cost / (cluster.product_tflops * 1e12) + moved / (cluster.memory_gb_s * 1e9)


def forward_seconds(rows: list[Row], cluster: Cluster) -> list[float]:
    """When a forward pass reaches each of these parameters, and its end. The first, if AdamW's, is only looked up."""

    def seconds(number: int, row: Row) -> float:
        used = min(1.0, cluster.active_experts / row.shape[0]) if len(row.shape) == 3 else number or row.rule == "muon"
        return 2 * row.size * min(used, 1) * cluster.tokens / (cluster.tflops * 1e12)

    return list(itertools.accumulate(itertools.starmap(seconds, enumerate(rows)), initial=0.0))


@dataclass(frozen=True)
class Estimate:
    """Seconds in a step. The first three are those in which no pass runs."""

    gradients: float
    update: float
    """On the slowest rank."""
    weights: float
    passes: float

    @property
    def exposed(self) -> float:
        return self.gradients + self.update + self.weights

    @property
    def step(self) -> float:
        return self.passes + self.exposed


def estimate(exchange: Exchange, update: float, reached: list[float], cluster: Cluster, overlap: bool) -> Estimate:
    """Calls take turns. With overlap, the last backward pass and the first forward pass run meanwhile."""
    forward = reached[-1]
    gradients = -2 * forward  # From the end of the backward pass.
    for call in reversed(exchange.gradients):
        ready = -2 * reached[call.position] if overlap else 0.0
        gradients = max(gradients, ready) + call_seconds(call, GRADIENT_BYTES, cluster)
    arrivals = itertools.accumulate(call_seconds(call, WEIGHT_BYTES, cluster) for call in exchange.weights)
    stalls = [arrival - reached[call.position] * overlap for call, arrival in zip(exchange.weights, arrivals)]
    return Estimate(max(gradients, 0.0), update, max(stalls, default=0.0), 3 * forward * cluster.passes)
