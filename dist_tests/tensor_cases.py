"""Layouts under tensor parallelism of degree 2: a case, its split axis, and each rank's indices along it."""

import numpy as np
from helpers import parameter
from layout_cases import CASES, Case, qkv_labels
from paddle import nn
from reference import positions

from paddle_muon import FFNInfo, MLAInfo, QKVInfo


def _halves(length):
    return np.split(np.arange(length), 2)


def _by_head(labels):
    per_rank = {"q": 2, "gate": 2, "k": 1, "v": 1}
    return [[i for i, (role, head) in enumerate(labels) if head // per_rank[role] == rank] for rank in range(2)]


def _cases():
    found = {}
    for name, case in CASES.items():
        if name.startswith("qkv") and name != "qkv-full":
            info = case.info
            found[name] = (case, 1, _by_head(qkv_labels(4, 2, 3, info.v_head_dim or 3, info.order, info.gate)))
    at = positions((10, 24))
    whole = Case(at.shape, [at], QKVInfo(4, 2, order="concatenated", mode="full"))
    found["qkv-full"] = (whole, 1, _by_head(qkv_labels(4, 2, 3, 3, "concatenated", None)))
    found["columns"], found["rows"] = (Case(at.shape, [at]), 1, _halves(24)), (Case(at.shape, [at]), 0, _halves(10))
    gate_and_up = [[*range(6), *range(12, 18)], [*range(6, 12), *range(18, 24)]]
    ffn = Case(at.shape, np.split(at, 2, 1), FFNInfo())
    found["ffn"], found["ffn-by-rows"] = (ffn, 1, gate_and_up), (ffn, 0, _halves(10))
    found["ffn-interleaved"] = (Case(at.shape, [at[:, ::2], at[:, 1::2]], FFNInfo(order="interleaved")), 1, _halves(24))
    parts = [at.reshape(10, 4, 6)[:, :, part].reshape(10, -1) for part in (slice(4), slice(4, 6))]
    found["mla"] = (Case(at.shape, parts, MLAInfo("q_b_proj", 4, (4, 2))), 1, _halves(24))
    found["mla-o_proj"] = (Case(at.shape, np.split(at, 2), MLAInfo("o_proj", 2, mode="per_head")), 0, _halves(10))
    at = positions((4, 6, 24))
    experts = Case(at.shape, [half for expert in at for half in np.split(expert, 2, 1)], FFNInfo())
    for axis, indices in enumerate((_halves(4), _halves(6), gate_and_up)):
        found[f"experts-axis{axis}"] = (experts, axis, indices)
    return found


TENSOR_CASES = _cases()


def shard_of(values, axis, indices):
    param = parameter(np.take(values, indices, axis))
    param.is_distributed, param.split_axis = True, axis
    return param


def layer_for(name, weight, bias, rank=None):
    """A layer with the case's weight and a bias for its columns: whole, or one rank's shard."""
    case, axis, indices = TENSOR_CASES[name]
    layer = nn.Layer()
    layer.weight = parameter(weight) if rank is None else shard_of(weight, axis, indices[rank])
    layer.bias = shard_of(bias, 0, indices[rank]) if rank is not None and axis == weight.ndim - 1 else parameter(bias)
    return layer, {"model": layer, "muon_param_info_map": case.info and {"weight": case.info}, **case.options}


def local(name, array, param, rank):
    """A rank's part of a whole weight or bias."""
    _, axis, indices = TENSOR_CASES[name]
    return np.take(array, indices[rank], axis if array.ndim > 1 else 0) if param.is_distributed else array
