// Collectives. Each is a list of messages to send and a list to receive, and a way to combine those that came.
#pragma once

#include "paddle/phi/backends/device_ext.h"

namespace simulated {
void AddCollectiveFunctions(C_DeviceInterface* device);
}  // namespace simulated
