"""Where each operator moves the elements of its inputs, worked out on small arrays of labels.

Such an array has as many dimensions as its tensor, but a length of 1 along each axis on which the labels do not change.
So it has about one element for each of a weight's columns, whatever the batch. An operator that has no rule here, or
whose rule cannot follow it, raises a `LookupError`.
"""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from .products import factors_of
from .trace import Call, Index, Shape, Value

ELEMENTWISE = re.compile(
    r"add|add_n|subtract|multiply|divide|(elementwise_)?pow|fm(ax|in)|m(ax|in)imum|where|lerp|scale|cast"
    r"|assign(_out)?|copy_into|detach|share_data|clip|abs|neg|sign|square|r?sqrt|reciprocal|exp(m1)?|log(2|10|1p|it)?"
    r"|a?(sin|cos|tan)h?|erf|floor|ceil|round|remainder|\w*elu6?|silu|\w*swish|mish|\w*sigmoid|\w*tanh|soft(plus|sign)"
    r"|\w*shrink|masked_fill|tri[lu]|expand(_as)?|\w*dropout\w*|\w*softmax(_mask\w*)?|cum(sum|prod)|pad(3d)?"
    r"|\w*(batch|layer|rms|group|instance)_?norm\w*|f(ast|used)_ln|affine_channel|\w*pool\dd\w*|\w+_interp"
    r"|scatter\w*|index_(put|add)|put_along_axis|fused_partial_rope|fake_\w*quantize\w*|(de)?quantize_linear"
    r"|c_identity|\w*allreduce_sum|all_reduce|reshard|shard_tensor"
)
"""Each element of the result stands for the one at its place in the inputs. A norm's statistics do not count."""
REDUCTION = re.compile(r"mean(_all)?|(nan)?sum|a?m(ax|in)|prod|var|std|logsumexp|(p|frobenius|squared_l2|l1)_norm")
RESHAPES = frozenset(("reshape", "flatten", "squeeze", "unsqueeze", "view_shape"))

_MOST_LABELS = 1 << 24
_SHORT_AXIS = 64  # Parts that are joined along a longer axis, and do not differ along it, are tokens.

Labels = np.ndarray


class Move:
    """One call, with the labels of those inputs that have any."""

    def __init__(self, call: Call, labels: Mapping[Value, Labels], union: Callable[[Sequence[Labels]], Labels]) -> None:
        self._call, self._labels, self._union = call, labels, union
        self._shape = call.shapes[0]

    def results(self) -> Sequence[Labels | None]:
        """For its first results. None stands for one that is no longer of any column, such as a mean over them."""
        kind = self._call.kind
        rule: Callable[[Move], Any]
        if kind in RESHAPES:
            rule = Move._reshape
        elif REDUCTION.fullmatch(kind):
            rule = Move._reduce
        elif ELEMENTWISE.fullmatch(kind):
            rule = Move._in_place
        else:
            rule = Move._product if factors_of(self._call) else _RULES[kind]
        try:
            found = rule(self)
        except (ValueError, TypeError, AttributeError) as error:
            raise LookupError(kind) from error
        results = found if isinstance(found, list) else [found]
        if not all(labels is None or _fits(labels, shape) for labels, shape in zip(results, self._call.shapes)):
            raise LookupError(kind)
        return results

    def _of(self, value: Value) -> Labels:
        return self._labels[value] if value in self._labels else np.zeros((1,) * len(value.shape), np.int32)

    @property
    def _first(self) -> Labels:
        return self._labels[self._call.inputs[0]]

    def _in_place(self) -> Any:
        return self._union([_with_dimensions(labels, len(self._shape)) for labels in self._labels.values()])

    def _each_in_place(self) -> Any:
        return [self._labels.get(value) for value in self._call.inputs[:3]]

    def _reshape(self) -> Any:
        before, after = self._call.inputs[0].shape, self._shape
        whole: list[int] = []
        lengths: list[int] = []
        for old, new in _runs_of_equal_size(before, after):
            varies = math.prod(self._first.shape[old]) > 1
            whole += before[old] if varies else [1] * len(before[old])
            lengths += after[new] if varies else [1] * len(after[new])
        if math.prod(whole) > _MOST_LABELS:
            raise LookupError("reshape")
        labels = np.broadcast_to(self._first, whole).reshape(lengths)
        for axis in range(labels.ndim) if labels.size > self._first.size else ():
            if (labels == (first := labels.take([0], axis))).all():
                labels = first
        return labels

    def _transpose(self) -> Any:
        return self._first.transpose(self._call.argument(1, "perm"))

    def _reduce(self) -> Any:
        labels, axes = self._first, self._call.argument(2 if self._call.kind == "p_norm" else 1, "axis", "dim")
        if axes in (None, [], ()):
            return None
        axes = tuple(np.atleast_1d(axes).tolist())
        if any(labels.shape[axis] > 1 for axis in axes):
            return None
        return labels if labels.ndim == len(self._shape) else labels.squeeze(axes)

    def _split(self) -> Any:
        labels, before = self._first, self._call.inputs[0].shape
        axis = next((axis for axis, length in enumerate(before) if self._shape[axis] != length), None)
        if axis is None or labels.shape[axis] == 1:
            return [labels] * len(self._call.shapes)
        return np.split(labels, np.cumsum([shape[axis] for shape in self._call.shapes[:-1]]), axis)

    def _unbind(self) -> Any:
        parts = list(np.moveaxis(self._first, int(self._call.argument(1, "axis", "dim", default=0)), 0))
        return parts if len(parts) > 1 else parts * len(self._call.shapes)

    def _join(self) -> Any:
        axis = int(self._call.argument(1, "axis", "dim", default=0)) % len(self._shape)
        parts = [self._of(value) for value in self._call.inputs]
        if self._call.kind == "stack":
            parts, lengths = [np.expand_dims(part, axis) for part in parts], [1] * len(parts)
        else:
            lengths = [value.shape[axis] for value in self._call.inputs]
        if self._shape[axis] > _SHORT_AXIS and all(part.shape[axis] == 1 for part in parts):
            return self._union([part for part in parts if part.any()])
        shape = np.max([part.shape for part in parts], 0).tolist()
        wide = [np.broadcast_to(part, [*shape[:axis], n, *shape[axis + 1 :]]) for part, n in zip(parts, lengths)]
        return np.concatenate(wide, axis)

    def _repeat(self) -> Any:
        labels = _with_dimensions(self._first, len(self._shape))
        for axis, (old, new) in enumerate(zip(labels.shape, self._shape)):
            if 1 < old < new:
                places = np.arange(new)
                labels = labels.take(places % old if self._call.kind == "tile" else places // (new // old), axis)
        return labels

    def _flip(self) -> Any:
        return np.flip(self._first, self._call.argument(1, "axis"))

    def _roll(self) -> Any:
        return np.roll(self._first, self._call.argument(1, "shifts"), self._call.argument(2, "axis", "dims"))

    def _select(self) -> Any:
        axis = int(self._call.argument(2, "axis", "dim", default=0)) % self._first.ndim
        return self._indexed((*[slice(None)] * axis, self._call.argument(1, "index")))

    def _slice(self) -> Any:
        _, axes, starts, stops, *others = self._call.arguments
        steps = others[0] if self._call.kind == "strided_slice" else [1] * len(axes)
        index = [slice(None)] * self._first.ndim
        for axis, *bounds in zip(axes, starts, stops, steps):
            index[axis] = slice(*bounds)
        return self._indexed(tuple(index))

    def _getitem(self) -> Any:
        return self._indexed(self._call.arguments[1])

    def _indexed(self, index: Any) -> Labels:
        labels = self._first
        return np.asarray(labels[tuple(_narrowed(item, labels.shape[axes]) for item, axes in _items(index, labels))])

    def _setitem(self) -> Any:
        """The places that are written keep their old labels too, since the write may cover only some tokens."""
        target, index, source = self._call.arguments
        old = self._of(target)
        items = _items(index, old)
        if source not in self._labels or any(isinstance(item, (Index, list)) for item, _ in items):
            return self._in_place()
        kept = [axes for item, axes in items if item is None or isinstance(item, slice)]
        new, shape = _with_dimensions(self._labels[source], len(kept)), list(old.shape)
        for axes, length in zip(kept, new.shape):
            shape[axes] = target.shape[axes] if length > 1 else shape[axes]
        written = np.zeros(shape, np.int32)
        written[tuple(_narrowed(item, written.shape[axes]) for item, axes in items)] = new
        return self._union([old, written]) if old.any() else written

    def _as_complex(self) -> Any:
        return self._union(list(np.moveaxis(self._first, -1, 0)))

    def _as_real(self) -> Any:
        return self._first[..., None]

    def _product(self) -> Any:
        """It follows a factor whose labels are the same along the axes that are summed over."""
        factors = [factor for factor in factors_of(self._call) if factor.value in self._labels]
        if len(factors) != 1:
            return self._in_place()  # What is added to the product, or a product of the weight with itself.
        labels, axes = self._labels[factors[0].value], factors[0].axes
        kept = [axis for axis in axes if axis is not None]
        labels = labels.squeeze(tuple(own for own, axis in enumerate(axes) if axis is None))
        new = tuple(axis for axis in range(len(self._shape)) if axis not in kept)
        return np.expand_dims(labels.transpose(np.argsort(kept)), new)


_RULES: dict[str, Callable[[Move], Any]] = {
    "transpose": Move._transpose,
    "split": Move._split,
    "split_with_num": Move._split,
    "unbind": Move._unbind,
    "unstack": Move._unbind,
    "concat": Move._join,
    "stack": Move._join,
    "tile": Move._repeat,
    "repeat_interleave": Move._repeat,
    "flip": Move._flip,
    "roll": Move._roll,
    "gather": Move._select,
    "index_select": Move._select,
    "slice": Move._slice,
    "strided_slice": Move._slice,
    "getitem": Move._getitem,
    "setitem": Move._setitem,
    "as_complex": Move._as_complex,
    "as_real": Move._as_real,
    "fused_rotary_position_embedding": Move._each_in_place,
}


def along(axis: int, shape: Shape) -> Labels:
    """Numbers the places along one axis, from 1."""
    lengths = [1] * len(shape)
    lengths[axis] = shape[axis]
    return np.arange(1, shape[axis] + 1, dtype=np.int32).reshape(lengths)


def _fits(labels: Labels, shape: Shape) -> bool:
    return labels.ndim == len(shape) and all(own in (1, length) for own, length in zip(labels.shape, shape))


def _with_dimensions(labels: Labels, count: int) -> Labels:
    """Aligned at the last axis, as in broadcasting."""
    return labels.reshape(((1,) * count + labels.shape)[labels.ndim :])


def _runs_of_equal_size(before: Shape, after: Shape) -> list[tuple[slice, slice]]:
    """The shortest runs of axes that a reshape turns into each other."""
    runs, first, last = [], [0, 0], [0, 0]
    while last != [len(before), len(after)]:
        is_behind = math.prod(before[: last[0]]) <= math.prod(after[: last[1]])
        last[0 if (is_behind and last[0] < len(before)) or last[1] == len(after) else 1] += 1
        if math.prod(before[: last[0]]) == math.prod(after[: last[1]]):
            runs.append((slice(first[0], last[0]), slice(first[1], last[1])))
            first = list(last)
    return runs


def _items(index: Any, labels: Labels) -> list[tuple[Any, slice]]:
    """The parts of an index, with none left out, each with the axes that it takes."""

    def width(item: Any) -> int:
        if isinstance(item, Index) and item.is_mask:
            return len(item.shape)
        return int(item is not None and item is not ...)

    given = list(index) if isinstance(index, tuple) else [index]
    place = next((place for place, item in enumerate(given) if item is ...), len(given))
    given[place : place + 1] = [slice(None)] * (labels.ndim - sum(map(width, given)))
    stops = np.cumsum([width(item) for item in given]).tolist()
    return [(item, slice(stop - width(item), stop)) for item, stop in zip(given, stops)]


def _narrowed(item: Any, lengths: Shape) -> Any:
    """A part of an index, for axes of these lengths in an array of labels."""
    if item is None:
        return None
    if math.prod(lengths) > 1:
        if isinstance(item, slice):
            bounds = (item.start, item.stop, item.step)
            return slice(*(bound.read().item() if isinstance(bound, Index) else bound for bound in bounds))
        return item.read() if isinstance(item, Index) else item
    if isinstance(item, Index):
        return np.ones((1,) * len(item.shape), bool) if item.is_mask else np.zeros((1,) * len(item.shape), np.int64)
    return slice(None) if isinstance(item, slice) else [0] if isinstance(item, list) else 0
