// Gives the device a kernel for each of Paddle's dense CPU kernels.
//
// Paddle could fall back to the CPU by itself, but it then copies results back, which loses writes through views.
#pragma once

#include <string>

namespace simulated {
void RegisterKernels(const std::string& device_name);
}  // namespace simulated
