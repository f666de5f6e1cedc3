"""Every layout, beside the blocks that it should give. The blocks are cut here with plain NumPy slices."""

from dataclasses import dataclass, field

import numpy as np
from paddle import nn
from reference import positions

from paddle_muon import Blocks, FFNInfo, MLAInfo, MuonParamInfo, QKVInfo


@dataclass
class Case:
    shape: tuple
    blocks: list
    info: object = None
    options: dict = field(default_factory=dict)
    layer: object = None

    def build(self):
        """A model whose `weight` has this layout, and the optimizer's arguments for it."""
        if self.layer:
            model = self.layer()
        else:
            model = nn.Layer()
            model.weight = model.create_parameter(list(self.shape))
        declared = {"weight": self.info} if self.info else None
        return model, {"model": model, "muon_param_info_map": declared, **self.options}


def _by_label(labels, rows, per_head):
    """`labels` has (role, head) for each column."""
    columns = {}
    for column, (role, head) in enumerate(labels):
        columns.setdefault((role, head) if per_head else role, []).append(column)
    return [positions((rows, len(labels)))[:, chosen] for chosen in columns.values()]


def qkv_labels(heads, kv_heads, d, dv, order, gate):
    def of(role, numbers):
        return [(role, n) for n in numbers for _ in range(d if role in "qk" else dv)]

    def queries(numbers):
        if gate == "pairs":
            return [label for n in numbers for label in of("q", [n]) + of("gate", [n])]
        return of("q", numbers) + (of("gate", numbers) if gate else [])

    if order == "concatenated":
        return queries(range(heads)) + of("k", range(kv_heads)) + of("v", range(kv_heads))
    each = heads // kv_heads
    groups = (queries(range(g * each, (g + 1) * each)) + of("k", [g]) + of("v", [g]) for g in range(kv_heads))
    return [label for group in groups for label in group]


def _cases():
    cases = {"matrix": Case((13, 7), [positions((13, 7))])}
    for mode in ("per_head", "qkv_sep"):
        alone = mode == "per_head"
        for order in ("grouped", "concatenated"):
            for gate, dv in ((None, 3), (None, 5), ("blocks", 5), ("pairs", 3)):
                labels = qkv_labels(4, 2, 3, dv, order, gate)
                info = QKVInfo(4, 2, order=order, gate=gate, v_head_dim=None if dv == 3 else dv)
                cases[f"qkv-{order}-{gate}-v{dv}-{mode}"] = Case(
                    (11, len(labels)), _by_label(labels, 11, alone), info, {"muon_qkv_update_mode": mode}
                )
        for name, sizes in (("q_b_proj", (4, 2)), ("kv_b_proj", (4, 5))):
            labels = [(part, head) for head in range(3) for part, size in enumerate(sizes) for _ in range(size)]
            info = MLAInfo(name, 3, sizes, mode=mode)
            cases[f"mla-{name}-{mode}"] = Case((7, len(labels)), _by_label(labels, 7, alone), info)
    cases["qkv-full"] = Case((11, 24), [positions((11, 24))], QKVInfo(4, 2, order="grouped", mode="full"))
    cases["mla-heads"] = Case((7, 18), np.split(positions((7, 18)), 3, 1), MLAInfo("q_b_proj", 3, mode="per_head"))
    cases["mla-kv_a"] = Case((9, 8), np.split(positions((9, 8)), [6], 1), MLAInfo("kv_a_proj", 3, (6, 2)))
    cases["mla-o_proj"] = Case((15, 9), np.split(positions((15, 9)), 3, 0), MLAInfo("o_proj", 3, mode="per_head"))
    at = positions((7, 18))
    cases["ffn-halves"] = Case(at.shape, [at[:, :9], at[:, 9:]], FFNInfo())
    cases["ffn-interleaved"] = Case(at.shape, [at[:, 0::2], at[:, 1::2]], FFNInfo(order="interleaved"))
    cases["ffn-unsplit"] = Case(at.shape, [at], FFNInfo(), {"muon_ffn_split": False})
    cases["blocks-columns"] = Case(at.shape, np.split(at, [3, 6, 14], 1), Blocks([3, 3, 8, 4]))
    cases["blocks-rows"] = Case(at.shape, np.split(at, [3], 0), Blocks([3, 4], axis=0))
    cases["callback"] = Case(at.shape, np.split(at, [5], 1), MuonParamInfo(split_concat_func=_cut_at_five))
    at = positions((3, 5, 8))
    cases["experts"] = Case(at.shape, list(at))
    halves = [half for expert in at for half in (expert[:, :4], expert[:, 4:])]
    cases["experts-ffn"] = Case(at.shape, halves, FFNInfo())
    alternate = [expert[:, first::2] for expert in at for first in (0, 1)]
    cases["experts-interleaved"] = Case(at.shape, alternate, FFNInfo(order="interleaved"))
    cases["experts-flat"] = Case((15, 8), list(at), MuonParamInfo(num_experts=3))
    cases["experts-flat-ffn"] = Case((15, 8), halves, MuonParamInfo(layout=FFNInfo(), num_experts=3))
    for dims in (1, 2, 3):
        for groups in (1, 2):
            kernel = (2,) * dims
            conv, transposed = getattr(nn, f"Conv{dims}D"), getattr(nn, f"Conv{dims}DTranspose")
            at = positions((6, 4 // groups, *kernel))
            blocks = [part.reshape(len(part), -1).T for part in np.split(at, groups)]
            cases[f"conv{dims}d-groups{groups}"] = Case(at.shape, blocks, layer=_conv(conv, groups))
            at = positions((4, 6 // groups, *kernel))
            blocks = [np.moveaxis(part, 1, -1).reshape(-1, 6 // groups) for part in np.split(at, groups)]
            cases[f"transposed{dims}d-groups{groups}"] = Case(at.shape, blocks, layer=_conv(transposed, groups))
    return cases


def _conv(kind, groups):
    return lambda: kind(4, 6, 2, groups=groups, bias_attr=False)


def _cut_at_five(matrix, ortho_fn):
    import paddle

    return paddle.concat([ortho_fn(matrix[:, :5]), ortho_fn(matrix[:, 5:])], axis=1)


CASES = _cases()
