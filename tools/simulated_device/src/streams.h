// Streams and events. A card's first stream, on which Paddle computes, runs its work at once. Every other stream
// runs its work only when something waits for it, so code that omits a wait reads stale numbers.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "paddle/phi/backends/device_ext.h"
#include "races.h"

namespace simulated {

// Tries to finish an operation. It returns false if it needs a message that has not come, and is then called again.
using Work = std::function<bool()>;

C_Stream ComputeStream(int card);

// A null stream means the current card's compute stream, here and below.
void Submit(C_Stream stream, const std::string& name, const std::vector<Access>& accesses, Work work);

// Runs what the stream has queued. It is not a wait by the host: it orders nothing, and is not counted.
void Flush(C_Stream stream);

// The host waits for the stream. That adds to "syncs" if it is `counted`, and the host has not just waited.
void Synchronize(C_Stream stream, bool counted = true);

// Operations submitted between these two make progress together, as in an NCCL group.
void BeginGroup();
void EndGroup();

void AddStreamFunctions(C_DeviceInterface* device);

}  // namespace simulated
