// Device memory. It is host memory under addresses that the host cannot use, so a stray host read crashes.
#pragma once

#include <cstddef>

#include "paddle/phi/backends/device_ext.h"

namespace simulated {

// Where device memory really lies. It aborts if given a host address.
char* HostAddress(const void* device_address);

// Fills memory with bits that are NaN in every floating-point type.
void Poison(void* host_address, size_t bytes);

void AddMemoryFunctions(C_DeviceInterface* device);

}  // namespace simulated
