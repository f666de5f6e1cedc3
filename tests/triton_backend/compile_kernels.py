"""Compiles, without a GPU, what the primitives would launch on one. Prints a JSON line for each kernel.

It is a program of its own because a process that has Triton's interpreter switched on cannot compile.
"""

import json
import re
import sys
import types
from unittest import mock

from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from paddle_muon.backends.base import Operands
from paddle_muon.backends.triton import launch, primitives, products
from paddle_muon.core.layout import BlockView

DTYPES = ("float16", "bfloat16", "float32")
STACK = BlockView(0, ((2, 2**32), (2, 64)), ((512, 1024),), ((4, 256), (64, 1)))


def array(shape, dtype):
    x = types.SimpleNamespace(shape=tuple(shape), dtype=dtype, data_ptr=lambda: 4096, element_size=lambda: 1)
    x.contiguous = lambda: x
    return x


def launch_products(kernels, dtype):
    square = array((2, 512, 512), dtype)
    kernels.symmetric(square, square, 2.0, square, 3.0)
    for shape in ((2, 512, 1024), (2, 1024, 512)):
        kernels.gram(array(shape, dtype))
        kernels.apply(square, array(shape, dtype), 3.0)


def launch_passes(kernels, dtype):
    given, state = array([2**33], dtype), array([2**33], "float32")
    half = dtype != "float32"
    parts = [(Operands(given, state, given if dtype == "bfloat16" else state, rounded=given if half else None), STACK)]
    u, _, _ = kernels.directions(parts, 0.9, half, state if half else None)
    kernels.descend(parts, kernels.normalize(u, dtype), 0.9, 0.1)
    each = array((STACK.shape[0], 1, 1), "float32")
    kernels.descend(parts, kernels.directions(parts, each, half, each)[0], each, each)
    kernels.overlaps(array((2, 512, 512), dtype), array((2, 512, 512), dtype))
    kernels.add_identity(array((2, 512, 512), dtype), 3.0)


def launch_state_passes(passes):
    values, weight, integers = (array([2**20], dtype) for dtype in ("float32", "bfloat16", "int8"))
    passes.squares([values, weight])
    passes.checksums([weight])
    passes.scatter(weight, [weight])
    for encode in (False, True):
        passes.remainders(values, weight, array([2**20], "int16"), encode=encode)
        passes.int8(values, integers, array([4 * 512, 1], "float32"), STACK, 256, 1e-4 if encode else None)


def main(arch):
    framework = types.SimpleNamespace(
        empty=array,
        integers=lambda values: array(values.shape, "int64"),
        dtype=lambda x: x.dtype,
        device=lambda: 0,
        capability=lambda device: divmod(arch, 10),
        stream=lambda device: 0,
        synchronize=lambda: None,
    )
    run, compiled = JITFunction.run, {}

    def compile_only(self, *args, **options):
        kernel = run(self, *args, **{**options, "warmup": True})
        compiled[kernel.hash] = kernel, dict(zip(self.arg_names, args))

    # Only loading the CUDA library and launching are replaced: the target comes through our driver.
    with mock.patch.object(launch, "CudaUtils"), mock.patch.object(JITFunction, "run", compile_only):
        kernels = primitives.Primitives(framework, None, every_shape=True)
        for dtype in DTYPES:
            launch_products(kernels, dtype)
            launch_passes(kernels, dtype)
        launch_state_passes(kernels.state)
        kernels.gram(array((2, 301, 517), "float16"))

    for kernel, args in compiled.values():
        assert kernel.metadata.target == GPUTarget("cuda", arch, 32)
        record = {"name": kernel.name, "shared": kernel.metadata.shared}
        record["instructions"] = sorted(set(re.findall(r"\b(?:wgmma|mma|atom|red|ld)\.[\w.]+", kernel.asm["ptx"])))
        if kernel.name == "product":
            options = kernel.metadata.num_warps, kernel.metadata.num_stages
            record["tile"] = products.Tile(args["ROWS"], args["COLS"], args["DEPTH"], *options)
            record["dtype"] = getattr(args["out"], "base", args["out"]).array.dtype
        print(json.dumps(record))


if __name__ == "__main__":
    main(int(sys.argv[1]))
