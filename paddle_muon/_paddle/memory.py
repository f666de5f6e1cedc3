"""Tensors' memory: views, copies and places. tests/test_paddle_memory.py checks what these rely on."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import paddle
from paddle import Tensor
from paddle.base import core, framework

HALF = (paddle.float16, paddle.bfloat16)


CAN_RELEASE = hasattr(Tensor, "_clear_to_zero_allocation")
"""Paddle 3.0 can only free a tensor in a way that crashes the process if it is then used."""

_COPY_FASTER_THAN_VIEW = 4096  # Elements. For shorter parts, the host's time to make a view is what counts.
_STORED_TYPES = {"float32": "FP32", "bfloat16": "BF16", "int8": "INT8", "int16": "INT16"}


def generic_place(place: Any) -> Any:
    """A `CPUPlace`, `CUDAPlace` or the like, as the one type that tensors report."""
    generic = core.Place()
    generic.set_place(place)
    return generic


def default_place() -> Any:
    return generic_place(framework._current_expected_place())


def place_guard(place: Any) -> contextlib.AbstractContextManager[None]:
    """Makes `place` the default for a while."""
    return framework._dygraph_place_guard(place)


def dtype_name(dtype: object) -> str:
    for name in ("float32", "float16", "bfloat16", "float64", "int8", "int16"):
        if dtype == getattr(paddle, name):
            return name
    return str(dtype).removeprefix("paddle.")


def numpy_dtype(dtype: str) -> np.dtype:
    """NumPy has no bfloat16. Paddle takes and gives its bits as uint16."""
    return np.dtype("uint16" if dtype == "bfloat16" else dtype)


def wrap(memory: Any) -> Tensor:
    """A tensor over a `DenseTensor`'s memory, wherever that is.

    Paddle's constructor would leak a list at each call, and copy host memory to the current card.
    """
    tensor = Tensor.__new__(Tensor)
    _any_tensor()._share_buffer_to(tensor)  # This gives it a DenseTensor of its own.
    tensor.get_tensor()._share_data_with(memory)
    return tensor


def flat(tensor: Tensor) -> Tensor:
    """A tensor in one dimension and outside autograd: its own memory if it is contiguous, else a copy."""
    if not tensor.is_contiguous():  # Through a new view, since contiguous() turns its own argument into the copy.
        tensor = wrap(tensor.get_tensor()).contiguous()
    return shaped(tensor, [math.prod(tensor.shape)])


def shaped(tensor: Tensor, shape: Sequence[int]) -> Tensor:
    """A contiguous tensor's memory in another shape. `reshape` copies 0-D tensors, and may copy pinned ones."""
    view = wrap(tensor.get_tensor())
    view.get_tensor()._set_dims(list(shape))
    return view


def fp32(tensor: Tensor) -> Tensor:
    """The tensor itself if it is fp32 already; some versions of `astype` would copy it."""
    return tensor if tensor.dtype == paddle.float32 else tensor.astype("float32")


def joined(tensors: Sequence[Tensor]) -> Tensor:
    """Their concatenation. A single one is not copied."""
    return tensors[0] if len(tensors) == 1 else paddle.concat(tensors)


def span(vector: Tensor, start: int, stop: int) -> Tensor:
    """A view of `vector[start:stop]`."""
    return wrap(vector.get_tensor()._slice(start, stop))


def address(tensor: Tensor, element: int) -> int:
    return tensor.data_ptr() + element * tensor.element_size()


def addresses(tensors: Sequence[Tensor]) -> list[int | None]:
    """None for a tensor that is sparse or has no memory."""
    return [tensor.data_ptr() for tensor in tensors]


def local(tensor: Tensor) -> Tensor:
    """Of an auto-parallel tensor, this rank's shard, in the same memory. Any other tensor itself."""
    return tensor._local_value() if tensor.is_dist() else tensor


def has_memory(tensor: Tensor) -> bool:
    """Not so under `LazyGuard`, until the parameter is initialised."""
    return tensor._is_initialized()


def has_values(tensor: Tensor) -> bool:
    """Not so after `release`, either."""
    return tensor._is_initialized() and (not CAN_RELEASE or tensor._holder_size() > 0)


def share_memory(tensor: Tensor, other: Tensor) -> bool:
    """Whether they are views of one buffer."""
    return tensor._is_shared_buffer_with(other)


def scatter(values: Tensor, targets: Sequence[Tensor]) -> None:
    """Cuts `values` along its first axis, and copies the parts into tensors of one dtype, on the same device."""
    if values.dtype != targets[0].dtype:
        values = values.astype(targets[0].dtype)
    lengths = [target.shape[0] for target in targets]
    if len(targets) == 1:
        parts = [values]
    elif math.prod(values.shape) < _COPY_FASTER_THAN_VIEW * len(targets):
        parts = paddle._C_ops.split(values, lengths, 0)  # Its Python wrapper would take several times as long.
    else:
        parts = [span(values, stop - length, stop) for length, stop in zip(lengths, itertools.accumulate(lengths))]
    for part, target in zip(parts, targets):
        paddle._C_ops.assign_out_(part, target)


def with_own_size(tensor: Tensor) -> Tensor | None:
    """A view whose allocation is just itself, or None on a device that DLPack does not know.

    `numpy()` of an ordinary view, and so `paddle.save` of one, copies all of the allocation that it lies in.
    Paddle finds these views by their address, so a second one of the same address leaks the memory.
    """
    try:
        capsule = paddle.utils.dlpack.to_dlpack(flat(tensor))
    except NotImplementedError:
        return None
    return shaped(paddle.utils.dlpack.from_dlpack(capsule), tensor.shape)


def strided(vector: Tensor, offset: int, dims: Sequence[tuple[int, int]]) -> Tensor:
    """A view of `vector`. `offset` and the strides count elements."""
    if len(dims) == 1 and dims[0][1] == 1:
        return span(vector, offset, offset + dims[0][0])
    # as_strided counts bytes from the start of the allocation, not of its argument.
    start = vector._offset() + offset * vector.element_size()
    return paddle.as_strided(vector, [size for size, _ in dims], [stride for _, stride in dims], start)


def moved(tensor: Tensor, place: Any) -> Tensor:
    """The tensor itself if it is on `place`, else a copy there."""
    return (
        tensor
        if tensor.place._equals(place if type(place) is core.Place else generic_place(place))
        else tensor._copy_to(place, True)
    )


def is_pinned(tensor: Tensor) -> bool:
    for_xpu = getattr(tensor.place, "is_xpu_pinned_place", bool)()  # Paddle 3.0 has no such memory.
    return tensor.place.is_cuda_pinned_place() or for_xpu


def cuda_pinned_zeros(length: int, dtype: str) -> Tensor:
    """Raises a MemoryError if there is no room. Paddle itself would only log that, and write through a null pointer."""
    memory = core.DenseTensor()
    memory._set_dims([length])
    if not memory._mutable_data(paddle.CUDAPinnedPlace(), getattr(core.VarDesc.VarType, _STORED_TYPES[dtype])):
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(memory))  # It is never freed, since that would crash too.
        raise MemoryError("Paddle pins at most FLAGS_fraction_of_cuda_pinned_memory_to_use of the host's memory")
    vector = wrap(memory)
    host_bytes(vector).fill(0)
    return vector


def write(target: Tensor, value: Tensor) -> None:
    """Copies `value` into the memory that `target` views, converting its dtype and device."""
    value = flat(value)
    if value.shape[0] != math.prod(target.shape):  # Paddle would write past the end of the view.
        raise ValueError(f"Cannot write {value.shape[0]} numbers to a tensor of shape {list(target.shape)}.")
    if value.dtype != target.dtype:  # A kernel cannot read another card's memory.
        value = moved(value, target.place).astype(target.dtype)
    value = shaped(value, target.shape)
    if value.place._equals(target.place) and not is_pinned(target):
        paddle.assign(value, target)
    else:
        transfer(target, value, blocking=True)


def transfer(target: Tensor, source: Tensor, *, blocking: bool) -> None:
    """Copies between devices, into the memory that `target` views."""
    address = target.data_ptr()
    target.copy_(source, blocking)
    if target.data_ptr() != address:
        raise RuntimeError(f"Paddle {paddle.__version__} replaced memory on {target.place} instead of writing to it.")


def rehome(tensor: Tensor, home: Tensor) -> None:
    """Makes `tensor` use the memory of the equally long vector `home`. Values are not copied."""
    home._share_buffer_to(tensor)


def alias(tensor: Tensor, other: Tensor) -> None:
    """Makes `tensor` a view of `other`, with its place, dtype and shape."""
    tensor.get_tensor()._share_data_with(other.get_tensor())


def from_numpy(array: np.ndarray) -> Tensor:
    """A CPU tensor that shares the array's memory and keeps it alive."""
    memory = core.DenseTensor()
    memory.set(array, paddle.CPUPlace(), True)
    return wrap(memory)


@functools.cache
def _any_tensor() -> Tensor:
    return paddle.to_tensor([0.0], place=paddle.CPUPlace())


def bits(vector: Tensor) -> Tensor:
    """A half-precision vector of even length, viewed as integers. More cards can sum int32 than int16.

    Paddle 3.0 crashes on a view with a wider dtype, and 3.1 and 3.2 are untested.
    """
    view = vector.view("int16" if paddle.__version__.startswith(("3.0.", "3.1.", "3.2.")) else "int32")
    # A view with a wider dtype halves a slice's offset, and so shows other memory. as_strided sets it again.
    return paddle.as_strided(view, view.shape, [1], vector._offset())


class _Memory:
    def __init__(self, tensor: Tensor, shape: tuple[int, ...], typestr: str) -> None:
        self.tensor = tensor
        self.__array_interface__ = {
            "version": 3,
            "shape": shape,
            "typestr": typestr,
            "data": (tensor.data_ptr(), False),
        }


def to_numpy(tensor: Tensor) -> np.ndarray:
    """A writable view of a contiguous fp32 tensor in host memory. DLPack's would be read-only before NumPy 2."""
    if tensor.dtype != paddle.float32 or not tensor.place.is_cpu_place() or not tensor.is_contiguous():
        raise ValueError(f"Expected contiguous float32 host memory, not {tensor.dtype} on {tensor.place}.")
    return np.asarray(_Memory(tensor, tuple(tensor.shape), "<f4"))


def host_bytes(tensor: Tensor) -> np.ndarray:
    """The memory of a contiguous tensor on the host, pinned or not."""
    return np.asarray(_Memory(tensor, (math.prod(tensor.shape) * tensor.element_size(),), "|u1"))


def as_cpu_tensor(vector: Tensor) -> Tensor:
    """A vector in host memory, pinned or not, as a CPU tensor over the same memory."""
    return from_numpy(host_bytes(vector).view(numpy_dtype(dtype_name(vector.dtype))))


def release(tensor: Tensor) -> None:
    """Frees a tensor's memory and keeps its shape."""
    tensor._clear_to_zero_allocation()


def as_parameter(tensor: Tensor) -> Tensor:
    return framework.EagerParamBase.from_tensor(tensor)
