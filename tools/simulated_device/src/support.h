// What every part of the device uses: its one lock, its settings and its counters.
#pragma once

#include <cstdint>
#include <mutex>
#include <string>

namespace simulated {

// Paddle calls the device from several threads, and still does while the process exits. So shared state is
// guarded by one lock, and is allocated with `new` and never destroyed.
[[nodiscard]] std::unique_lock<std::recursive_mutex> Lock();

// The environment variable SIMULATED_DEVICE_<name>.
std::string Setting(const std::string& name, const std::string& fallback);

void Count(const std::string& counter, int64_t amount = 1);

// For faults on which a real card would hang or crash.
[[noreturn]] void Abort(const std::string& message);

}  // namespace simulated
