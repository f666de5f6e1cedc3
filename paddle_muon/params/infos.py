"""How users declare a weight's layout. Each declaration lists the bands that it cuts one axis into."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, InitVar, dataclass
from typing import Any, Literal

from ..core.layout import Dims
from ..core.options import MODES
from ..core.validation import require_choice, require_count


class MisfitError(ValueError):
    """A declaration does not fit a tensor. The message continues "<name> has <length> columns, which ..."."""


@dataclass(frozen=True)
class Band:
    """One projection within a fused axis: `heads` runs of `width` indices, `step` apart."""

    role: str
    offset: int
    heads: Dims
    width: int
    step: int = 1
    divided: bool = False
    """Whether tensor parallelism divides each run, rather than dealing whole runs to the ranks."""


@dataclass(frozen=True)
class Cut:
    """The bands of one rank's shard of an axis."""

    bands: tuple[Band, ...]
    segments: tuple[int, ...]
    """Lengths of the parts of the shard that lie apart in the whole tensor."""


class LayoutInfo:
    """A declaration. `mode` is "per_head" (each run alone), "qkv_sep" (each band alone) or "full"."""

    mode: str | None = None

    def cut(self, length: int, degree: int) -> Cut:
        """Cuts one of `degree` shards of an axis. The whole axis has `length * degree` indices."""
        raise NotImplementedError

    def _set(self, **fields: Any) -> None:
        for name, value in fields.items():
            object.__setattr__(self, name, value)

    def _set_mode(self) -> None:
        require_choice("mode", self.mode, (None, *MODES))
        self._set(mode=self.mode and MODES[self.mode])

    def _share(self, count: int, what: str, degree: int) -> int:
        if count % degree:
            raise MisfitError(
                f"{self!r} cannot share among {degree} tensor-parallel ranks: {what} is {count}. Declare global "
                f"counts, and use a tensor-parallel degree that divides {what}."
            )
        return count // degree

    def _consecutive(self, sizes: Sequence[int], length: int, degree: int) -> Cut:
        if sum(sizes) != length * degree:
            raise MisfitError(f"{self!r} does not cover: its sizes add up to {sum(sizes)}. Correct the sizes.")
        local = tuple(self._share(size, "a block's size", degree) for size in sizes)
        bands, offset = [], 0
        for size, run in itertools.groupby(local):
            count = len(list(run))
            bands.append(Band("part", offset, ((count, size),), size, divided=True))
            offset += count * size
        return Cut(tuple(bands), local)

    def _by_head(
        self, head_num: int, sizes: Sequence[int] | None, length: int, degree: int, what: str = "head_num"
    ) -> Cut:
        heads = self._share(head_num, what, degree)
        if length % heads or (sizes and sum(sizes) * heads != length):
            each = f"{'heads' if what == 'head_num' else what} of {sum(sizes)}" if sizes else "equal heads"
            raise MisfitError(f"{self!r} cannot divide into {head_num} {each}. Check the model's config.")
        sizes = sizes or [length // heads]
        offsets = itertools.accumulate(sizes, initial=0)
        each_head = ((heads, length // heads),)
        return Cut(tuple(Band("part", at, each_head, size) for at, size in zip(offsets, sizes)), (length,))

    def __repr__(self) -> str:
        values = ((field.name, getattr(self, field.name)) for field in dataclasses.fields(self))  # type: ignore[arg-type]
        return f"{type(self).__name__}({', '.join(f'{k}={v!r}' for k, v in values if v is not None)})"


def _sizes(name: str, sizes: Any) -> tuple[int, ...]:
    if not isinstance(sizes, Sequence) or not sizes:
        raise ValueError(f"{name} must be a list of positive integers, not {sizes!r}.")
    return tuple(require_count(f"Each of {name}", size) for size in sizes)


@dataclass(frozen=True, repr=False)
class QKVInfo(LayoutInfo):
    """Declares a fused attention projection, so that Q, K and V are orthogonalised apart.

    Args:
        head_num: Query heads, over all tensor-parallel ranks.
        kv_head_num: Key-value heads. By default as many as query heads.
        num_key_value_groups: Query heads for each key-value head. Giving all three numbers implies "grouped".
        order: "grouped" (for each key-value head: its Q heads, K, V) or "concatenated" (all Q, all K, all V).
        head_dim, v_head_dim: Needed only where V's heads differ in size from Q's and K's.
        gate: An output gate, as "blocks" (the gate heads follow the Q heads) or "pairs" (each follows its Q).
        mode: Overrides `muon_qkv_update_mode` for this weight.
        parts: Which parts the weight has, in their order, if not "qkv": such as "kvq", or "kv" for a weight with no Q.
            A "g" gives a gate in "blocks" another place.

    Examples:
        >>> import paddle
        >>> from paddle_muon import Muon, QKVInfo
        >>> qkv_proj = paddle.nn.Linear(64, (8 + 2 + 2) * 16)
        >>> optimizer = Muon(model=qkv_proj, muon_param_info_map={"weight": QKVInfo(8, 2, order="grouped")})
    """

    head_num: int
    kv_head_num: int | None = None
    num_key_value_groups: InitVar[int | None] = None
    _: KW_ONLY
    order: Literal["grouped", "concatenated"] | None = None
    head_dim: int | None = None
    v_head_dim: int | None = None
    gate: Literal["blocks", "pairs"] | None = None
    mode: str | None = None
    parts: str | None = None

    def __post_init__(self, num_key_value_groups: int | None) -> None:
        for name in ("head_num", "kv_head_num", "head_dim", "v_head_dim"):
            if name == "head_num" or getattr(self, name) is not None:
                self._set(**{name: require_count(name, getattr(self, name))})
        groups = 1
        if num_key_value_groups is not None:
            groups = require_count("num_key_value_groups", num_key_value_groups)
            if self.order is None and self.kv_head_num is not None:
                self._set(order="grouped")
        kv_heads = self.kv_head_num or max(1, self.head_num // groups)
        if self.head_num % kv_heads or num_key_value_groups not in (None, self.head_num // kv_heads):
            raise ValueError(
                f"head_num={self.head_num} must be kv_head_num={kv_heads} times a whole num_key_value_groups"
                f"{'' if num_key_value_groups is None else f'={groups}'}. Check them against the model's config."
            )
        if self.order is None:
            raise ValueError(
                'QKVInfo needs order="grouped" (for each key-value head: its Q heads, K, V) or order='
                '"concatenated" (all Q, all K, all V). No shape reveals it: see how the model splits the output.'
            )
        require_choice("order", self.order, ("grouped", "concatenated"))
        require_choice("gate", self.gate, (None, "blocks", "pairs"))
        parts, letters = self.parts, "qkv" + "g" * (self.gate == "blocks")
        if parts is not None and not (
            isinstance(parts, str)
            and 0 < len(parts) == len(set(parts) & set(letters))
            and (not self.gate or {"q", "g"} & set(parts))
        ):
            raise ValueError(
                f'parts must list some of the letters {letters!r} once each, such as "kv", not {parts!r}. A gate needs '
                'a "q" to follow, or gate="blocks" and a "g".'
            )
        self._set(kv_head_num=kv_heads, parts=None if parts == "qkv" else parts)
        self._set_mode()

    @property
    def _letters(self) -> str:
        parts = self.parts or "qkv"
        return parts.replace("q", "qg") if self.gate and "g" not in parts else parts

    def _head_sizes(self, columns: int, kv_heads: int) -> tuple[int, int]:
        has = self._letters.count
        qk_heads, v_heads = (
            self.head_num * has("q") + kv_heads * has("k"),
            kv_heads * has("v") + self.head_num * has("g"),
        )
        if self.head_dim or not self.v_head_dim or not qk_heads:
            d = self.head_dim or columns // (qk_heads + v_heads)
        else:
            d = (columns - v_heads * self.v_head_dim) // qk_heads
        dv = self.v_head_dim or d
        if d < 1 or qk_heads * d + v_heads * dv != columns:
            sized = "heads of those sizes" if self.head_dim or self.v_head_dim else "equal heads"
            raise MisfitError(
                f"{self!r} cannot divide into {qk_heads + v_heads} {sized}. "
                "Check head_num and kv_head_num against the model's config."
            )
        return d, dv

    def cut(self, length: int, degree: int) -> Cut:
        kv_total = self.kv_head_num or self.head_num
        d, dv = self._head_sizes(length * degree, kv_total)
        kv_heads = self._share(kv_total, "kv_head_num", degree)
        # Concatenated order is grouped order with one group that holds every head.
        groups = kv_heads if self.order == "grouped" else 1
        queries, keys = self.head_num // degree // groups, kv_heads // groups
        heads = {"q": (queries, {"q": d}), "g": (queries, {"gate": dv}), "k": (keys, {"k": d}), "v": (keys, {"v": dv})}
        if self.gate == "pairs":
            heads["q"][1].update(heads.pop("g")[1])
        parts = [heads[letter] for letter in self._letters if letter in heads]
        bands: list[Band] = []
        segments: list[int] = []
        for count, head in parts:
            offset, stride = sum(segments), sum(head.values())
            for role, width in head.items():
                bands.append(Band(role, offset, ((groups, length // groups), (count, stride)), width))
                offset += width
            segments.append(count * stride)
        return Cut(tuple(bands), (length,) if self.order == "grouped" else tuple(segments))


@dataclass(frozen=True, repr=False)
class FFNInfo(LayoutInfo):
    """Declares a fused gate and up projection, so that the two are orthogonalised apart.

    Args:
        order: "halves" (the gate's columns, then the up projection's) or "interleaved" (even and odd columns).

    Examples:
        >>> import paddle
        >>> from paddle_muon import FFNInfo, Muon
        >>> gate_up_proj = paddle.nn.Linear(64, 2 * 96)
        >>> optimizer = Muon(model=gate_up_proj, muon_param_info_map={"weight": FFNInfo()})
    """

    _: KW_ONLY
    order: Literal["halves", "interleaved"] = "halves"

    def __post_init__(self) -> None:
        require_choice("order", self.order, ("halves", "interleaved"))

    def cut(self, length: int, degree: int) -> Cut:
        if length % 2:
            raise MisfitError(f"{self!r} cannot divide into gate and up. Is this the fused weight?")
        half = length // 2
        if self.order == "halves":
            return self._consecutive([half * degree] * 2, length, degree)
        return Cut((Band("part", 0, ((2, 1),), half, step=2, divided=True),), (length,))


@dataclass(frozen=True, repr=False)
class MLAInfo(LayoutInfo):
    """Declares one projection of multi-head latent attention.

    Args:
        param_name: "q_b_proj", "kv_a_proj", "kv_b_proj" or "o_proj", whose heads lie along the rows.
        head_num: Heads, over all tensor-parallel ranks.
        head_split_sizes: The parts of each head, such as (nope, rope). For "kv_a_proj", which has no heads,
            the parts of the whole: (latent, rope).
        mode: Overrides `muon_qkv_update_mode` for this weight.

    Examples:
        >>> import paddle
        >>> from paddle_muon import MLAInfo, Muon
        >>> kv_b_proj = paddle.nn.Linear(32, 8 * (16 + 24))
        >>> optimizer = Muon(model=kv_b_proj, muon_param_info_map={"weight": MLAInfo("kv_b_proj", 8, [16, 24])})
    """

    param_name: str
    head_num: int
    head_split_sizes: Sequence[int] | None = None
    _: KW_ONLY
    mode: str | None = None

    def __post_init__(self) -> None:
        require_choice("param_name", self.param_name, ("q_b_proj", "kv_a_proj", "kv_b_proj", "o_proj"))
        self._set(head_num=require_count("head_num", self.head_num))
        if self.head_split_sizes is not None:
            self._set(head_split_sizes=_sizes("head_split_sizes", self.head_split_sizes))
        self._set_mode()

    def cut(self, length: int, degree: int) -> Cut:
        if self.param_name == "kv_a_proj":
            return self._consecutive(self.head_split_sizes or [length * degree], length, degree)
        return self._by_head(self.head_num, self.head_split_sizes, length, degree)


@dataclass(frozen=True, repr=False)
class HeadsInfo(LayoutInfo):
    """Declares an unfused Q, K or V projection, so that the mode "per_head" can cut it. Other modes take it whole.

    Args:
        head_num: Its heads, over all tensor-parallel ranks.
        mode: Overrides `muon_qkv_update_mode` for this weight.

    Examples:
        >>> import paddle
        >>> from paddle_muon import HeadsInfo, Muon
        >>> q_proj = paddle.nn.Linear(64, 8 * 16)
        >>> optimizer = Muon(model=q_proj, muon_param_info_map={"weight": HeadsInfo(8, mode="per_head")})
    """

    head_num: int
    mode: str | None = None

    def __post_init__(self) -> None:
        self._set(head_num=require_count("head_num", self.head_num))
        self._set_mode()

    def cut(self, length: int, degree: int) -> Cut:
        if self.mode != "per_head":  # Whole anyway, so the ranks may as well share a head.
            return self._consecutive([length * degree], length, degree)
        return self._by_head(self.head_num, None, length, degree)


@dataclass(frozen=True, repr=False)
class Blocks(LayoutInfo):
    """Declares consecutive blocks of the given sizes along one axis. No mode changes them.

    Args:
        sizes: The blocks' sizes, over all tensor-parallel ranks. They must add up to the axis's length.
        axis: The axis to cut. A `Linear`'s outputs are its last axis, and a convolution's its first.
        repeats: The sizes come so many times over, and each block gathers its part from every repeat.

    Examples:
        >>> import paddle
        >>> from paddle_muon import Blocks, Muon
        >>> layer = paddle.nn.Linear(64, 100)
        >>> optimizer = Muon(model=layer, muon_param_info_map={"weight": Blocks([60, 40])})
    """

    sizes: Sequence[int]
    _: KW_ONLY
    axis: int = -1
    repeats: int | None = None

    def __post_init__(self) -> None:
        if self.repeats is not None:
            self._set(repeats=require_count("repeats", self.repeats))
        self._set(sizes=_sizes("sizes", self.sizes))
        if isinstance(self.axis, bool) or not isinstance(self.axis, int):
            raise ValueError(f"axis must be an integer, not {self.axis!r}.")

    def cut(self, length: int, degree: int) -> Cut:
        if self.repeats in (None, 1):
            return self._consecutive(self.sizes, length, degree)
        return self._by_head(self.repeats or 1, self.sizes, length, degree, "repeats")


@dataclass(frozen=True, repr=False)
class CallbackInfo(LayoutInfo):
    """Upstream's `split_concat_func(matrix, ortho_fn)`."""

    function: Callable[..., Any]

    def __repr__(self) -> str:
        return "split_concat_func"


@dataclass(frozen=True)
class MuonParamInfo:
    """What to do with the parameters that a key of `muon_param_info_map` matches.

    Args:
        use_muon: Muon if true, else AdamW.
        layout: A `QKVInfo`, `FFNInfo`, `MLAInfo` or `Blocks`. None keeps the discovered layout. A `MuonParamInfo()`
            with no arguments keeps the one that names give.
        num_experts: For a matrix that holds this many experts along its rows.
        use_hyperball: Keeps each block's norm constant, in place of weight decay.
        qkv_info, mla_info, intermediate_size, split_concat_func: Other ways to give `layout`, as the Muon in Paddle's
            development branch spells them. `split_concat_func(matrix, ortho_fn)` cuts the matrix, calls `ortho_fn` on
            each slice, and joins the results. It runs twice a step, unbatched, and excludes tensor parallelism,
            NorMuon, Hyperball and int8 momentum.
        keep_whole: Also from that branch. Muon's matrices always stay whole, and AdamW's result is the same either way.

    Examples:
        >>> import paddle
        >>> from paddle_muon import Muon, MuonParamInfo
        >>> experts = paddle.nn.Linear(4 * 64, 96)
        >>> optimizer = Muon(model=experts, muon_param_info_map={"weight": MuonParamInfo(num_experts=4)})
    """

    use_muon: bool = True
    _: KW_ONLY
    layout: LayoutInfo | None = None
    num_experts: int | None = None
    use_hyperball: bool = False
    qkv_info: InitVar[QKVInfo | None] = None
    mla_info: InitVar[MLAInfo | None] = None
    intermediate_size: int | None = None
    split_concat_func: InitVar[Callable[..., Any] | None] = None
    keep_whole: InitVar[bool | None] = None

    def __post_init__(self, qkv_info: Any, mla_info: Any, split_concat_func: Any, keep_whole: Any) -> None:
        require_choice("keep_whole", keep_whole, (None, True, False))
        if self.use_muon and keep_whole is False:
            raise ValueError("Muon must see whole matrices, so keep_whole=False needs use_muon=False.")
        require_choice("use_muon", self.use_muon, (True, False))
        require_choice("use_hyperball", self.use_hyperball, (True, False))
        for name in ("num_experts", "intermediate_size"):
            if getattr(self, name) is not None:
                object.__setattr__(self, name, require_count(name, getattr(self, name)))
        if split_concat_func is not None and not callable(split_concat_func):
            raise TypeError(f"split_concat_func must be a function (matrix, ortho_fn), not {split_concat_func!r}.")
        ways = {
            "layout": self.layout,
            "qkv_info": qkv_info,
            "mla_info": mla_info,
            "intermediate_size": self.intermediate_size and FFNInfo(),
            "split_concat_func": split_concat_func and CallbackInfo(split_concat_func),
        }
        given = {name: value for name, value in ways.items() if value is not None}
        if len(given) > 1:
            raise ValueError(f"{' and '.join(given)} each give the layout. Keep one of them.")
        for name, value in given.items():
            if not isinstance(value, LayoutInfo):
                raise TypeError(f"{name} must be a QKVInfo, FFNInfo, MLAInfo or Blocks, not {value!r}.")
            object.__setattr__(self, "layout", value)
