// One call of a kernel on the device: it runs Paddle's CPU kernel, and is counted and checked for races.
#pragma once

#include <string>

#include "paddle/phi/core/kernel_context.h"
#include "paddle/phi/core/kernel_factory.h"

namespace simulated {

struct DeviceKernel {
  std::string name;
  phi::DataType dtype;
  phi::Kernel cpu;
  bool widen;  // Whether the CPU kernel is an fp32 one, standing in for half precision.
};

void Launch(const DeviceKernel& kernel, phi::KernelContext* context);

}  // namespace simulated
