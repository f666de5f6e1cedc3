#include "races.h"

#include <algorithm>
#include <cstdio>
#include <deque>

#include "support.h"

namespace simulated {
namespace {

struct Record {
  int64_t number;
  std::string name;
  Access access;
};

constexpr size_t kMostRecords = 1 << 16;  // For each stream. It bounds the memory of a host that never waits.
auto& history = *new std::map<int, std::deque<Record>>;

bool Conflict(const Access& a, const Access& b) {
  auto start_a = reinterpret_cast<uintptr_t>(a.address), start_b = reinterpret_cast<uintptr_t>(b.address);
  return (a.writes || b.writes) && std::max(start_a, start_b) < std::min(start_a + a.bytes, start_b + b.bytes);
}

int64_t Known(const Clock& clock, int stream) {
  auto found = clock.find(stream);
  return found == clock.end() ? 0 : found->second;
}

const Record* FindConflict(const Clock& clock, const std::vector<Access>& accesses) {
  for (const auto& [stream, records] : history) {
    int64_t known = Known(clock, stream);
    for (auto record = records.rbegin(); record != records.rend() && record->number > known; ++record) {
      for (const Access& access : accesses) {
        if (Conflict(access, record->access)) return &*record;
      }
    }
  }
  return nullptr;
}

}  // namespace

void Merge(Clock* clock, const Clock& other) {
  for (const auto& [stream, number] : other) (*clock)[stream] = std::max((*clock)[stream], number);
}

void CheckForRaces(int stream, const Clock& clock, const std::string& name, const std::vector<Access>& accesses) {
  if (const Record* earlier = FindConflict(clock, accesses)) {
    Count("races");
    std::fprintf(stderr, "simulated device: %s did not wait for %s, which uses the same memory on another stream.\n",
                 name.c_str(), earlier->name.c_str());
  }
  auto& records = history[stream];
  for (const Access& access : accesses) records.push_back({Known(clock, stream), name, access});
  while (records.size() > kMostRecords) records.pop_front();
}

void ForgetAccessesBefore(const Clock& host) {
  for (auto& [stream, records] : history) {
    while (!records.empty() && records.front().number <= Known(host, stream)) records.pop_front();
  }
}

}  // namespace simulated
