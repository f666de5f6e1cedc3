#include "support.h"

#include <cstdio>
#include <cstdlib>
#include <map>

namespace simulated {
namespace {
auto& mutex = *new std::recursive_mutex;
auto& counters = *new std::map<std::string, int64_t>;
}  // namespace

std::unique_lock<std::recursive_mutex> Lock() { return std::unique_lock(mutex); }

std::string Setting(const std::string& name, const std::string& fallback) {
  const char* value = std::getenv(("SIMULATED_DEVICE_" + name).c_str());
  return value ? value : fallback;
}

void Count(const std::string& counter, int64_t amount) {
  auto lock = Lock();
  counters[counter] += amount;
}

void Abort(const std::string& message) {
  std::fprintf(stderr, "simulated device: %s\n", message.c_str());
  std::abort();
}

// For Python: a line of "name value" for each counter. Counters only grow.
extern "C" const char* simulated_device_counters() {
  auto lock = Lock();
  static auto& text = *new std::string;
  text.clear();
  for (const auto& [name, value] : counters) text += name + " " + std::to_string(value) + "\n";
  return text.c_str();
}

}  // namespace simulated
