"""Paddle's private API. tests/test_internals.py checks what the memory helpers rely on."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import gc
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import paddle
from paddle import Tensor
from paddle.amp.auto_cast import StateDictHook, amp_global_state
from paddle.amp.grad_scaler import OptimizerState
from paddle.base import core, framework
from paddle.distributed.auto_parallel import api as auto_parallel
from paddle.distributed.fleet.meta_optimizers.dygraph_optimizer.hybrid_parallel_optimizer import HybridParallelClipGrad
from paddle.distributed.fleet.meta_parallel.sharding.group_sharded_utils import GroupShardedClipGrad
from paddle.jit.dy2static import program_translator

from .layout import Dims

GeneratorState = core.GeneratorState
"""What `paddle.get_rng_state()` lists."""
StaticFunction = program_translator.StaticFunction
"""What `paddle.jit.to_static` makes of a function."""
ShardOptimizer = auto_parallel._ShardOptimizer
"""What `dist.shard_optimizer` builds."""
HALF = (paddle.float16, paddle.bfloat16)
CAN_RELEASE = hasattr(Tensor, "_clear_to_zero_allocation")
"""Paddle 3.0 can only free a tensor in a way that crashes the process if it is then used."""
_FP16_SUMS = "FLAGS_gemm_use_half_precision_compute_type"  # Only a GPU build has it.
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


@contextlib.contextmanager
def exact_precision() -> Iterator[None]:
    """Turns off AMP, sums in fp16, and TF32, in which Paddle 3.0 to 3.2 compute fp32 products by default.

    `auto_cast(enable=False)` would not do: it resets the AMP dtype, and registers `master_grad`'s hook.
    """
    tracer, flags = framework._dygraph_tracer(), core.globals()
    level = tracer._amp_level
    tf32 = getattr(core, "get_cublas_switch", bool)()
    fp16_sums = _FP16_SUMS in flags and flags[_FP16_SUMS]
    tracer._amp_level = core.AmpLevel.O0
    if tf32:
        core.set_cublas_switch(False)
    if fp16_sums:
        flags[_FP16_SUMS] = False
    try:
        yield
    finally:
        tracer._amp_level = level
        if tf32:
            core.set_cublas_switch(True)
        if fp16_sums:
            flags[_FP16_SUMS] = True


@functools.cache
def kernel_backends(name: str, dtype: str) -> frozenset[str]:
    """The backends, such as "CPU" or "GPU", that have this kernel."""
    keys = (key.strip("()").split(", ") for key in core._get_registered_phi_kernels("all").get(name, ()))
    return frozenset(key[0] for key in keys if key[-1] == dtype)


def dtype_name(dtype: object) -> str:
    for name in ("float32", "float16", "bfloat16", "float64", "int8", "int16"):
        if dtype == getattr(paddle, name):
            return name
    return str(dtype).removeprefix("paddle.")


def numpy_dtype(dtype: str) -> np.dtype:
    """NumPy has no bfloat16. Paddle takes and gives its bits as uint16."""
    return np.dtype("uint16" if dtype == "bfloat16" else dtype)


def _wrap(memory: Any) -> Tensor:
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
        tensor = _wrap(tensor.get_tensor()).contiguous()
    return shaped(tensor, [math.prod(tensor.shape)])


def shaped(tensor: Tensor, shape: Sequence[int]) -> Tensor:
    """A contiguous tensor's memory in another shape. `reshape` copies 0-D tensors, and may copy pinned ones."""
    view = _wrap(tensor.get_tensor())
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
    return _wrap(vector.get_tensor()._slice(start, stop))


def memory_from(tensor: Tensor, start: int, length: int) -> Tensor:
    """A flat view from element `start` of a contiguous tensor. It may run on past the end, in the same buffer."""
    return span(shaped(tensor, [start + length]), start, start + length)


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


def starts_its_buffer(tensor: Tensor) -> bool:
    return tensor._offset() == 0


def tied_to_others(tensors: Sequence[Tensor]) -> set[int]:
    """The ids of those whose buffer another parameter also uses. Each must start its buffer.

    Paddle does not say who shares a buffer, so this looks through Python's objects. Plain tensors are not among those.
    """
    by_buffer = {tensor.data_ptr(): tensor for tensor in tensors}
    shared = {id(tensor) for tensor in tensors if by_buffer[tensor.data_ptr()] is not tensor}
    for other in gc.get_objects():
        if issubclass(type(other), Tensor) and other.is_dense() and other._is_initialized() and other.data_ptr():
            tensor = by_buffer.get(other.data_ptr() - other._offset())
            if tensor is not None and not tensor._is_shared_underline_tensor_with(other):
                shared.add(id(tensor))
    return shared


def pack(tensors: Sequence[Tensor]) -> None:
    """Moves tensors of one dtype, with their values, end to end into a new buffer."""
    buffer, start = paddle.concat([flat(tensor) for tensor in tensors]), 0
    for tensor in tensors:
        rehome(tensor, span(buffer, start, start := start + math.prod(tensor.shape)))


def scatter(vector: Tensor, targets: Sequence[Tensor]) -> None:
    """Copies consecutive stretches of `vector` into flat tensors of one dtype, on the same device."""
    vector, start = vector if vector.dtype == targets[0].dtype else vector.astype(targets[0].dtype), 0
    for target in targets:
        paddle.assign(span(vector, start, start := start + target.shape[0]), target)


def strided(vector: Tensor, offset: int, dims: Dims) -> Tensor:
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
    vector = _wrap(memory)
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
    return _wrap(memory)


@functools.cache
def _any_tensor() -> Tensor:
    return paddle.to_tensor([0.0], place=paddle.CPUPlace())


def gradients(params: Sequence[Tensor]) -> list[Tensor | None]:
    """For each, `main_grad` where there is one, else `grad`, else None. It may be sparse."""
    return [
        grad
        if ((grad := getattr(param, "main_grad", None)) is not None and grad._is_initialized())
        or ((grad := param._grad_ivar()) is not None and grad._is_initialized())
        else None
        for param in params
    ]


def gradient(param: Tensor) -> Tensor | None:
    return gradients([param])[0]


def has_plain_gradient(param: Tensor) -> bool:
    """Whether Paddle's backward pass has given it a `grad`."""
    return param._grad_ivar() is not None


def densify(grad: Tensor, shape: Sequence[int]) -> Tensor:
    if not grad.is_selected_rows():
        return grad
    values = _wrap(grad.get_selected_rows().get_tensor()).astype("float32")
    return add_rows(paddle.zeros(shape, "float32"), np.array(grad.rows(), np.int64), values)


def add_rows(table: Tensor, rows: np.ndarray, values: Tensor) -> Tensor:
    """`table` with each `values[i]` added to its row `rows[i]`. It may write to `table`.

    CUDA's `index_add` sums a repeated row in any order. So repeats are first summed in pairs, until none is left.
    """

    def indices(array: np.ndarray) -> Tensor:
        """Unlike a copy from the host, `assign` does not wait for the device. It takes a limited size."""
        pieces = np.split(array.astype(np.int32), range(1 << 20, len(array), 1 << 20))
        return joined([paddle.assign(piece) for piece in pieces])

    while len(rows):
        order = np.argsort(rows, kind="stable")
        rows = rows[order]
        is_second = (np.arange(len(rows)) - np.searchsorted(rows, rows)) % 2 == 1
        firsts = paddle.gather(values, indices(order[~is_second]))
        if not is_second.any():
            return paddle.index_add_(table, indices(rows), 0, firsts)
        partners = np.cumsum(~is_second)[is_second] - 1
        values = paddle.index_add_(firsts, indices(partners), 0, paddle.gather(values, indices(order[is_second])))
        rows = rows[~is_second]
    return table


def squared_norm(vector: Tensor) -> Tensor:
    return paddle._C_ops.squared_l2_norm(vector)


def bits(vector: Tensor) -> Tensor:
    """A half-precision vector of even length, viewed as integers. More cards can sum int32 than int16.

    Paddle 3.0 crashes on a view with a wider dtype, and 3.1 and 3.2 are untested.
    """
    view = vector.view("int16" if paddle.__version__.startswith(("3.0.", "3.1.", "3.2.")) else "int32")
    # A view with a wider dtype halves a slice's offset, and so shows other memory. as_strided sets it again.
    return paddle.as_strided(view, view.shape, [1], vector._offset())


def row_norms(matrix: Tensor, order: float) -> Tensor:
    return paddle._C_ops.p_norm(matrix, order, 1, 0.0, False, False)


def subtract_multiple(x: Tensor, other: Tensor, factor: float) -> None:
    """x -= factor other, on fp32 tensors, in the one pass of Paddle's SGD kernel."""
    paddle._C_ops.sgd_(x, paddle.full([1], factor, "float32"), other, None, False)


def advance_and_look_ahead(moment: Tensor, fresh: Tensor, momentum: float) -> None:
    """moment = momentum moment + fresh, then fresh += momentum moment, in the one pass of Paddle's momentum kernel."""
    rate = paddle.full([1], -momentum, "float32")
    # After the momentum: Nesterov, the regulariser and its factor, multi_precision, rescale_grad.
    paddle._C_ops.momentum_(fresh, fresh, moment, rate, None, momentum, False, "", 0.0, False, 1.0)


def fused_adamw(
    weight: Tensor,
    grad: Tensor,
    moments: tuple[Tensor, Tensor, Tensor | None],
    betas: tuple[float, float],
    powers: tuple[float, float],
    epsilon: float,
    rate: Tensor,
    decay: float,
) -> None:
    """Paddle's own AdamW kernel, in place on fp32 vectors. A third moment, the largest second one, is AMSGrad's."""
    pow1, pow2 = (paddle.full([1], value, "float32") for value in powers)
    # After epsilon: lr_ratio, decay, with_decay, lazy_mode, min_row_size, multi_precision,
    # use_global_beta_pow (which leaves the powers to us), amsgrad.
    paddle._C_ops.adamw_(
        weight, grad, rate, *moments, pow1, pow2, None, None, *betas, epsilon,
        1.0, decay, decay != 0, False, 1000, False, True, moments[2] is not None,
    )  # fmt: skip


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


def tensors_of(model: Any) -> dict[str, Tensor]:
    """Its own parameters and buffers, not the copies that `amp.decorate(save_dtype=...)` would give."""
    with contextlib.ExitStack() as later:
        for layer in model.sublayers(include_self=True):
            hooks = layer._state_dict_hooks
            later.callback(setattr, layer, "_state_dict_hooks", hooks)
            layer._state_dict_hooks = type(hooks)(
                each for each in hooks.items() if not isinstance(each[1], StateDictHook)
            )
        return paddle.nn.Layer.state_dict(model)


def at_end_of_backward(hook: Callable[[], None]) -> None:
    """Calls it once, when the backward pass that is running ends, or else when the next one does."""
    core.eager._add_backward_final_hook(hook)


_when_backward_returns: list[list[Callable[[], None]]] = []


def follow_backward_calls() -> None:
    """Paddle's own final hooks also run at the end of the inner pass of every reentrant recompute segment."""

    def run_backward(original: Callable[..., None], /, *arguments: Any, **options: Any) -> None:
        _when_backward_returns.append([])
        try:
            original(*arguments, **options)
        finally:
            hooks = _when_backward_returns.pop()
        for hook in hooks:
            hook()

    wrap_method(core.eager, "run_backward", run_backward)


def when_backward_returns(hook: Callable[[], None]) -> None:
    """Calls it once, at the end of the outermost pass that is running. It needs `follow_backward_calls`."""
    if _when_backward_returns and hook not in _when_backward_returns[0]:
        _when_backward_returns[0].append(hook)


def uses_master_grad() -> bool:
    """Whether `amp.decorate(master_grad=True)` will replace half-precision gradients after each backward pass."""
    return amp_global_state().use_master_grad


@contextlib.contextmanager
def amp_settings_kept() -> Iterator[None]:
    """Undoes what `amp.decorate` and `auto_cast` record for the whole process."""
    state = amp_global_state()
    before = state.use_master_grad, list(state.model_parameters), state.amp_dtype
    try:
        yield
    finally:
        state.use_master_grad, state.model_parameters, state.amp_dtype = before


def attach_gradient(param: Tensor, home: Tensor) -> None:
    """Makes later backward passes accumulate into the fp32 vector `home`."""
    if hasattr(param, "main_grad"):
        param.main_grad = shaped(home, param.shape)
    else:
        if param._grad_ivar() is None or param._grad_ivar().is_selected_rows():
            param._copy_gradient_from(shaped(param, param.shape))  # It takes only the parameter's own dtype.
        rehome(param._grad_ivar(), home)
    # After clear_gradient(True) the next backward pass would replace the gradient instead of adding to it.
    param._unset_fake_empty()


def clear_gradient(param: Tensor, set_to_zero: bool) -> None:
    if getattr(param, "main_grad", None) is not None:
        if set_to_zero and param.main_grad._is_initialized():
            param.main_grad.zero_()
        else:
            param.main_grad = None
    grad = param._grad_ivar()
    if set_to_zero and grad is not None and grad.is_selected_rows():
        # Paddle would drop a sparse gradient. Zeros count as a gradient, so leave one row of them.
        grad.get_selected_rows().set_rows([0])
        zeros = paddle.zeros([1, *param.shape[1:]], grad.dtype)
        grad.get_selected_rows().get_tensor()._share_data_with(zeros.get_tensor())
    else:
        param.clear_gradient(set_to_zero)


def after_backward(param: Tensor, hook: Callable[[], None]) -> None:
    """Calls `hook` once in each backward pass that reaches `param`, after its gradient is accumulated."""
    param._register_backward_hook(hook)


@contextlib.contextmanager
def grouped_collectives(group: Any, tasks: Callable[[], list[Any]]) -> Iterator[None]:
    """The asynchronous collectives in the block start together at its end. `tasks` must then give all of theirs."""
    group.process_group._start_coalescing()
    try:
        yield
    finally:
        group.process_group._end_coalescing(tasks())


def global_store() -> Any:
    """The keys and values that all ranks share, once `init_parallel_env` has run."""
    return core.create_or_get_global_tcp_store()


def own_parameters(layer: Any) -> dict[str, Any]:
    """The dict in which `layer.weight`, `parameters()` and `state_dict()` all look a layer's parameters up."""
    return vars(layer)["_parameters"]


def own_buffers(layer: Any) -> dict[str, Any]:
    return vars(layer)["_buffers"]


@contextlib.contextmanager
def operator_wrapped(name: str, replacement: Callable[..., Any]) -> Iterator[None]:
    """Has one of Paddle's operators call `replacement(operator, ...)` for a while, if this version has it."""
    stock = getattr(paddle._C_ops, name, None)
    if stock is None:
        yield
        return
    setattr(paddle._C_ops, name, functools.partial(replacement, stock))
    try:
        yield
    finally:
        setattr(paddle._C_ops, name, stock)


@contextlib.contextmanager
def saved_tensors_watched(hear: Callable[[Tensor], Tensor]) -> Iterator[None]:
    """Under such hooks, Paddle frees the tuple that a `PyLayer` saves once too often, and crashes later. Not a list."""
    context: Any = paddle.autograd.PyLayerContext
    stock = context.save_for_backward
    context.save_for_backward = lambda self, *tensors: setattr(self, "container", list(tensors))
    try:
        with paddle.autograd.saved_tensors_hooks(hear, lambda tensor: tensor):
            yield
    finally:
        context.save_for_backward = stock


@contextlib.contextmanager
def to_static_off() -> Iterator[None]:
    before = program_translator.ProgramTranslator().enable_to_static
    paddle.jit.enable_to_static(False)
    try:
        yield
    finally:
        paddle.jit.enable_to_static(before)


def cpu_generator() -> Any:
    """Paddle 3.0's `set_rng_state` reaches only the default device's."""
    return core.default_cpu_generator()


def replace_own_parameters(layer: Any, parameters: dict[str, Any]) -> None:
    vars(layer)["_parameters"] = parameters


def release(tensor: Tensor) -> None:
    """Frees a tensor's memory and keeps its shape."""
    tensor._clear_to_zero_allocation()


def scales_with_stock_unscale(scaler: Any) -> bool:
    """Whether a `GradScaler` scales the loss, and nothing has replaced or extended the way that it unscales."""
    scales = scaler._enable and (scaler._use_dynamic_loss_scaling or scaler._init_loss_scaling != 1)
    return scales and type(scaler)._unscale is paddle.amp.AmpScaler._unscale and "_unscale" not in vars(scaler)


def has_yet_to_unscale(scaler: Any, optimizer: Any) -> bool:
    return scaler._enable and scaler._optimizer_states[id(optimizer)]["state"] is OptimizerState.INIT


def unscale(scaler: Any, optimizer: Any, grads: Sequence[Tensor]) -> None:
    """Does for these gradients what the scaler does for those that it finds."""
    scale, scaler._found_inf = moved(scaler._scale, default_place()), paddle.zeros([1], "bool")
    for dtype in dict.fromkeys(grad.dtype for grad in grads):
        alike, found = [grad for grad in grads if grad.dtype == dtype], paddle.zeros([1], "bool")
        paddle._legacy_C_ops.check_finite_and_unscale(alike, scale, alike, found)
        scaler._found_inf = paddle.logical_or(scaler._found_inf, found.reshape([1]))
    scaler._optimizer_states[id(optimizer)]["state"] = OptimizerState.UNSCALED


def wrapped_optimizers(optimizer: Any) -> Iterator[Any]:
    """An optimizer and those that it wraps, outermost first."""
    while optimizer is not None:
        yield optimizer
        attributes = getattr(optimizer, "__dict__", {})
        inner = attributes.get("_inner_opt", attributes.get("_optim"))
        optimizer = None if inner is optimizer else inner  # Stage 3 makes an optimizer its own `_optim`.


def coefficient(regularizer: Any) -> float:
    """Of an `L1Decay` or an `L2Decay`. Zero for None."""
    return 0.0 if regularizer is None else regularizer._coeff


def plain_clip(clip: Any) -> Any:
    """Fleet wraps the clip to sum it over ranks. The step does that itself, in its one collective."""
    while isinstance(clip, (HybridParallelClipGrad, GroupShardedClipGrad)):
        clip = clip._clip
    return clip


def clips_as(clip: Any, kind: Any) -> bool:
    """Whether it is one of Paddle's clips, or a subclass that clips in the same way."""
    return isinstance(clip, kind) and type(clip)._dygraph_clip is kind._dygraph_clip


def wrap_method(owner: Any, name: str, replacement: Callable[..., Any]) -> None:
    """Has a method of Paddle's call `replacement(original, self, ...)`. Doing it again changes nothing."""
    original = getattr(owner, name)
    if getattr(original, "wrapped_by_paddle_muon", False):
        return

    @functools.wraps(original)
    def method(self: Any, *arguments: Any, **options: Any) -> Any:
        return replacement(original, self, *arguments, **options)

    method.wrapped_by_paddle_muon = True  # type: ignore[attr-defined]
    setattr(owner, name, method)
