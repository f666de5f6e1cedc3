// Finds memory that two streams use with no wait between them, whatever order they happen to run in.
//
// This is the vector-clock method. Each stream numbers its operations, and knows for every other stream the last
// number that it has waited for, directly or through the host.
#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <string>
#include <vector>

namespace simulated {

// For each stream's id, how many of its operations are known to be complete.
using Clock = std::map<int, int64_t>;

void Merge(Clock* clock, const Clock& other);

struct Access {
  const void* address;
  size_t bytes;
  bool writes;
};

// Records an operation, whose own number is `clock[stream]`. If it conflicts with one that `clock` does not cover,
// this counts "races" and prints both names.
void CheckForRaces(int stream, const Clock& clock, const std::string& name, const std::vector<Access>& accesses);

// Operations that the host has waited for can race with nothing later.
void ForgetAccessesBefore(const Clock& host);

}  // namespace simulated
