"""The all-to-alls of the even layout, and the time of its update. docs/exchange.md states the assumptions."""

from __future__ import annotations

import itertools
import math
from collections import Counter
from dataclasses import dataclass

import numpy as np
from exchange_model import ADAMW_TRAFFIC, LAUNCH_SECONDS, Cluster
from shapes import Row
from shard_plans import BUCKET_ELEMENTS, Cards, Color, block_cost

from paddle_muon.core.layout import BlockView, Layout
from paddle_muon.distributed.assignment import even_length
from paddle_muon.distributed.block_plan import Round, deal_blocks, edges, holders
from paddle_muon.distributed.buckets import fill
from paddle_muon.distributed.reshard import OWN_PART
from paddle_muon.step.plan import BATCHES_IN_A_WAVE

DIRECTION_BYTES = 2
# Bytes of memory for each element that a rank stores, that it multiplies, and that it packs for another rank.
SLICE_TRAFFIC, BLOCK_TRAFFIC, PACKING_TRAFFIC = 50, 20, 8


@dataclass(frozen=True)
class Trip:
    """One round of a wave: an all-to-all, the products, and an all-to-all back."""

    elements: np.ndarray
    """By the rank that multiplies them, and the other rank that stores them."""
    costs: np.ndarray
    sizes: np.ndarray
    machines: np.ndarray


@dataclass(frozen=True)
class Wave:
    batches: int
    trips: list[Trip]


def layout_of(row: Row, units: int) -> Layout:
    views, offset, (rows, cols) = [], 0, row.shape[-2:]
    for width, alike in itertools.groupby(row.widths):
        count = len(list(alike))
        views.append(BlockView(offset, ((count, width),), ((rows, cols),), ((width, 1),)))
        offset += count * width
    return Layout(tuple(views), units)


def waves_of(
    rows: list[Row], colors: list[Color], cards: Cards, device: str, limit: int = BUCKET_ELEMENTS
) -> list[Wave]:
    """As a step cuts them: like tensors fill batches, and batches fill waves. `rows` are in forward order."""
    colors = [color for color in colors if len(color.ranks) > 1]
    tensors = [(at, n, item) for n, color in enumerate(colors) for at, item in zip(color.positions, color.items)]
    batches: list[tuple[int, Layout, int, list[int]]] = []
    filling: dict[tuple[int, Layout], list[int]] = {}
    for position, number, item in sorted(each for each in tensors if each[2].unit_cost):
        key, length = (number, layout_of(rows[position], item.units)), even_length(item.size, len(colors[number].ranks))
        if key not in filling or len(filling[key]) >= max(1, limit // length):
            filling[key] = []
            batches.append((*key, length, filling[key]))
        filling[key].append(position)
    by_wave: dict[tuple[int, int], list[tuple[Layout, int, int]]] = {}
    sizes = [length * len(members) for _, _, length, members in batches]
    for wave, (number, layout, length, members) in zip(fill(sizes, BATCHES_IN_A_WAVE * limit), batches):
        by_wave.setdefault((wave, number), []).append((layout, length, len(members)))
    waves = []
    for (_, number), alike in sorted(by_wave.items()):
        layouts, lengths = zip(*((layout, length) for layout, length, count in alike for _ in range(count)))
        machines = np.array(cards.machines(colors[number].ranks))
        rounds = deal_blocks(layouts, lengths, len(machines), lambda *shape: block_cost(*shape, device), limit)
        waves.append(Wave(len(alike), [_trip(each, lengths, machines) for each in rounds]))
    return waves


def _trip(bundles: Round, lengths: tuple[int, ...], machines: np.ndarray) -> Trip:
    elements = np.zeros((len(machines),) * 2, int)
    for worker, own in enumerate(bundles):
        for bundle in own:
            ranks = holders(bundle.piece, lengths[bundle.tensor])
            elements[worker, ranks.start : ranks.stop] += np.diff(edges(bundle.piece, lengths[bundle.tensor]))
    np.fill_diagonal(elements, 0)
    costs = np.array([sum(bundle.cost for bundle in own) for own in bundles])
    return Trip(elements, costs, np.array([sum(bundle.view.size for bundle in own) for own in bundles]), machines)


def all_to_all_traffic(waves: list[Wave], rank: int, width: int = DIRECTION_BYTES) -> Counter[str]:
    """Under the simulated device's names. It counts the more of what a rank sends and receives."""
    moving = [trip.elements for wave in waves for trip in wave.trips if trip.elements.any()]
    elements = sum(int(max(each[rank].sum(), each[:, rank].sum())) + OWN_PART for each in moving)
    counts = {"collective_calls": len(moving), "collectives.all_to_all": len(moving)}
    return +Counter({key: 2 * n for key, n in (counts | {"bytes.collectives.all_to_all": elements * width}).items()})


def all_to_all_seconds(trip: Trip, cluster: Cluster) -> float:
    """The busiest card's, in either direction. Each pair of ranks that has something to send has a message."""
    if not trip.elements.any():
        return 0.0
    is_far = trip.machines[:, None] != trip.machines
    rates = np.where(is_far, cluster.network_gb_s, cluster.link_gb_s) * 1e9
    latency = cluster.latency_us * 1e-6
    seconds = trip.elements * DIRECTION_BYTES / rates + (trip.elements > 0) * latency / cluster.channels
    busiest = max((seconds * link).sum(axis).max() for axis in (0, 1) for link in (is_far, ~is_far))
    return LAUNCH_SECONDS + latency + float(busiest)


def wave_seconds(wave: Wave, cluster: Cluster) -> float:
    """Collectives take turns, and each waits for the slowest rank. A round's products overlap the others' trips."""
    ranks, trips = len(wave.trips[0].machines), wave.trips
    travel = [all_to_all_seconds(trip, cluster) for trip in trips]
    network = arrived = travel[0]
    cards, returned, started = np.zeros(ranks), 0.0, 0.0
    for number, trip in enumerate(trips):
        cards = np.maximum(cards, arrived)
        if number + 1 < len(trips):
            network = arrived = max(network, started) + travel[number + 1]
        moved = trip.sizes * BLOCK_TRAFFIC + trip.elements.sum(0) * PACKING_TRAFFIC
        cards += trip.costs / (cluster.product_tflops * 1e12) + moved / (cluster.memory_gb_s * 1e9)
        network = max(network, cards.max()) + travel[number]
        cards, returned = np.maximum(cards, returned), network
        started = cards.max()
    norms = LAUNCH_SECONDS + 2 * math.log2(ranks) * cluster.latency_us * 1e-6  # A tree, up and down.
    return 2 * wave.batches * norms + network


def update_seconds(waves: list[Wave], colors: list[Color], cluster: Cluster) -> float:
    seconds = sum(wave_seconds(wave, cluster) for wave in waves)
    for color in colors:
        for item in color.items:
            is_alone = len(color.ranks) == 1
            traffic = (SLICE_TRAFFIC if item.unit_cost else ADAMW_TRAFFIC) * item.size / len(color.ranks)
            seconds += traffic / (cluster.memory_gb_s * 1e9)
            seconds += is_alone * item.units * item.unit_cost / (cluster.product_tflops * 1e12)
    return seconds
