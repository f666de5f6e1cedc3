"""Combinations that cannot work, refused before any state changes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import paddle
from paddle import nn

from .. import internals
from ..checks import warn
from ..device import Device
from ..options import Options
from ..ortho import Orthogonalizer
from ..parallel.transport import Topology
from ..params.entries import Entry
from .gate import is_custom, plain_clip


def require_workable(entries: Sequence[Entry], options: Options, ortho: Orthogonalizer) -> None:
    for entry in entries:
        layout = entry.layout
        if layout.callback and (options.normuon_beta is not None or entry.route.hyperball):
            raise ValueError(
                f"{entry.name} has a split_concat_func, which hides its blocks from NorMuon and Hyperball. "
                "Declare its layout with QKVInfo, FFNInfo, MLAInfo or Blocks."
            )
        if ortho.method == "mud" and entry.is_muon and entry.route.mode == "full" and entry.split:
            rows, cols = layout.stacks[0].block_shape(layout.degree)
            if len(entry.split.segments) > 1 and layout.stacks[0].split == ("cols" if rows > cols else "rows"):
                raise ValueError(
                    f'ns_method="mud" depends on the order of the shorter side of {entry.name}, which tensor '
                    "parallelism shuffles. Split the weight into its parts, or use another method."
                )


def require_reachable(device: Device, topology: Topology) -> None:
    if not topology.world.carries(device):
        raise ValueError(
            f"The parameters are on {device.name}, which the ranks' {topology.world.backend} backend cannot send "
            'from. Put the model on the device that the launcher gave this rank, or for "cpu", set '
            "PADDLE_DISTRI_BACKEND=gloo."
        )


def require_nonzero_for_hyperball(entries: Sequence[Entry], topology: Topology) -> None:
    """Hyperball keeps each block's norm, so a block that starts at zero could never move."""
    for entry in entries:
        if not entry.route.hyperball or entry.param.stop_gradient or not entry.param._is_initialized():
            continue
        layout, magnitudes = entry.layout, internals.flat(entry.param).astype("float32").abs()
        stacks = [stack.repeated(layout.units, layout.unit_size) for stack in layout.stacks]
        for stack in stacks:
            blocks = internals.strided(magnitudes, stack.offset, stack.dims).contiguous()
            largest = blocks.reshape([stack.shape[0] if entry.is_muon else 1, -1]).max(1)
            if stack.split if entry.is_muon else entry.split:
                topology.tensor.all_reduce(largest, maximum=True).wait()
            if not paddle.all(largest > 0).item():
                raise ValueError(
                    f"{entry.name} has a block of zeros, which Hyperball could never move. "
                    "Initialise it to other values, or leave it out of use_hyperball."
                )


def require_clip_fits(clip: Any, topology: Topology, sharded: bool) -> None:
    clip = plain_clip(clip)
    if is_custom(clip) and (sharded or topology.tensor.size > 1 or topology.stages > 1):
        raise NotImplementedError(
            f"grad_clip is a {type(clip).__name__}, which would see only this rank's part of the gradients. "
            "Use ClipGradByGlobalNorm, ClipGradByNorm or ClipGradByValue."
        )


def require_ties_known(clip: Any, entries: Sequence[Entry], topology: Topology, overlap: bool) -> None:
    """Only the PipelineLayer knows which weights its stages share."""
    if topology.stages == 1 or any(entry.in_model or entry.pipeline_copy for entry in entries):
        return
    way_out = "Pass the PipelineLayer to Muon as model=."
    if overlap:
        raise ValueError(f"comm_overlap would send a tied weight's gradient before the stages sum it. {way_out}")
    if isinstance(plain_clip(clip), nn.ClipGradByGlobalNorm):
        warn(f"If pipeline stages share a weight, the global norm will count it once for each. {way_out}")
