// Paddle calls a kernel in two ways: with a KernelContext, and through a plain function with the kernel's own
// argument types. This makes the second from the first, with libffi, so that the device need only write the first.
#pragma once

#include "paddle/phi/core/kernel_factory.h"

namespace simulated {

// Whether all of a kernel's tensors are dense ones, and all its attributes of known types.
bool HasPlainArguments(const phi::KernelArgsDef& arguments);

// A function with these arguments, which packs them into a KernelContext and calls `kernel`.
void* MakeTypedFunction(const phi::KernelArgsDef& arguments, phi::KernelFn kernel);

}  // namespace simulated
