#include "memory.h"

#include <cstdlib>
#include <cstring>

#include "streams.h"
#include "support.h"

namespace simulated {
namespace {

constexpr uintptr_t kDeviceBit = uintptr_t{1} << 55;  // No user address has it, on x86-64 or on Arm.
constexpr size_t kAlignment = 256;

enum Direction { kToDevice, kToHost, kWithinDevice };

template <Direction direction>
C_Status CopyLater(C_Device, C_Stream stream, void* target, const void* source, size_t bytes) {
  if (!bytes) return C_SUCCESS;
  std::string name = direction == kToDevice ? "copies.to_device"
                     : direction == kToHost ? "copies.to_host"
                                            : "copies.within";
  Count(name);
  Count("bytes." + name, bytes);
  if (direction == kWithinDevice) Count("bytes", 2 * bytes);
  void* to = direction == kToHost ? target : HostAddress(target);
  const void* from = direction == kToDevice ? source : HostAddress(source);
  Submit(stream, name, {{to, bytes, true}, {from, bytes, false}}, [=] {
    std::memmove(to, from, bytes);
    return true;
  });
  return C_SUCCESS;
}

template <Direction direction>
C_Status CopyNow(C_Device card, void* target, const void* source, size_t bytes) {
  C_Stream stream = ComputeStream(card->id);
  Synchronize(stream);
  CopyLater<direction>(card, stream, target, source, bytes);
  Synchronize(stream, /*counted=*/false);
  return C_SUCCESS;
}

}  // namespace

char* HostAddress(const void* device_address) {
  auto address = reinterpret_cast<uintptr_t>(device_address);
  if (address && !(address & kDeviceBit)) Abort("it was given host memory in place of its own.");
  return reinterpret_cast<char*>(address & ~kDeviceBit);
}

void Poison(void* host_address, size_t bytes) { std::memset(host_address, 0xff, bytes); }

void AddMemoryFunctions(C_DeviceInterface* device) {
  device->device_memory_allocate = [](C_Device, void** address, size_t bytes) {
    if (posix_memalign(address, kAlignment, bytes + 1)) return C_FAILED;
    Poison(*address, bytes);
    *address = reinterpret_cast<void*>(reinterpret_cast<uintptr_t>(*address) | kDeviceBit);
    return C_SUCCESS;
  };
  device->device_memory_deallocate = [](C_Device, void* address, size_t) {
    std::free(HostAddress(address));
    return C_SUCCESS;
  };
  device->device_memory_set = [](C_Device card, void* address, unsigned char value, size_t bytes) {
    char* target = HostAddress(address);
    Submit(ComputeStream(card->id), "memset", {{target, bytes, true}}, [=] {
      std::memset(target, value, bytes);
      return true;
    });
    return C_SUCCESS;
  };
  device->memory_copy_h2d = CopyNow<kToDevice>;
  device->memory_copy_d2h = CopyNow<kToHost>;
  device->memory_copy_d2d = CopyNow<kWithinDevice>;
  device->memory_copy_p2p = [](C_Device to, C_Device from, void* target, const void* source, size_t bytes) {
    Synchronize(ComputeStream(from->id));
    return CopyNow<kWithinDevice>(to, target, source, bytes);
  };
  device->async_memory_copy_h2d = CopyLater<kToDevice>;
  device->async_memory_copy_d2h = CopyLater<kToHost>;
  device->async_memory_copy_d2d = CopyLater<kWithinDevice>;
  device->device_memory_stats = [](C_Device, size_t* total, size_t* available) {
    *total = *available = size_t{8} << 30;
    return C_SUCCESS;
  };
  device->device_min_chunk_size = [](C_Device, size_t* bytes) {
    *bytes = kAlignment;
    return C_SUCCESS;
  };
}

}  // namespace simulated
