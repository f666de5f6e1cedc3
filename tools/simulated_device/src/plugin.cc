// The entry point that Paddle calls when it finds this library in CUSTOM_DEVICE_ROOT.

#include <numeric>

#include "collectives.h"
#include "kernels.h"
#include "memory.h"
#include "numbers.h"
#include "streams.h"
#include "support.h"

namespace simulated {
namespace {

constexpr size_t kCards = 4;

// y = alpha x + beta y. Paddle accumulates gradients with it.
C_Status Axpby(C_Device, C_Stream stream, C_DataType dtype, size_t count, float alpha, void* x, float beta, void* y) {
  size_t bytes = Bytes(count, dtype);
  char *source = HostAddress(x), *target = HostAddress(y);
  Count("kernels.axpby");
  Count("bytes", 3 * bytes);
  Submit(stream, "axpby", {{source, bytes, false}, {target, bytes, true}}, [=] {
    WithType(dtype, [&](auto* type, auto zero) {
      using Wide = decltype(zero);
      auto *from = reinterpret_cast<decltype(type)>(source), *to = reinterpret_cast<decltype(type)>(target);
      for (size_t i = 0; i < count; ++i) to[i] = alpha * Wide(from[i]) + beta * Wide(to[i]);
    });
    return true;
  });
  return C_SUCCESS;
}

void AddCardFunctions(C_DeviceInterface* device) {
  device->initialize = device->finalize = [] { return C_SUCCESS; };
  device->init_device = device->deinit_device = [](C_Device) { return C_SUCCESS; };
  device->get_device_count = [](size_t* count) {
    *count = kCards;
    return C_SUCCESS;
  };
  device->get_device_list = [](size_t* ids) {
    std::iota(ids, ids + kCards, 0);
    return C_SUCCESS;
  };
  device->is_float16_supported = device->is_bfloat16_supported = [](C_Device, bool* supported) {
    *supported = true;
    return C_SUCCESS;
  };
  device->blas_axpby = Axpby;
}

}  // namespace
}  // namespace simulated

void InitPlugin(CustomRuntimeParams* params) {
  PADDLE_CUSTOM_RUNTIME_CHECK_VERSION(params);
  // Paddle allows bf16 AMP and its sharding V2 only on devices whose names it knows.
  static auto& name = *new std::string(simulated::Setting("NAME", "npu"));
  static char version[] = "simulated";
  params->device_type = name.data();
  params->sub_device_type = version;

  C_DeviceInterface* device = params->interface;
  *device = {};
  device->size = sizeof *device;
  simulated::AddCardFunctions(device);
  simulated::AddMemoryFunctions(device);
  simulated::AddStreamFunctions(device);
  simulated::AddCollectiveFunctions(device);
  simulated::RegisterKernels(name);
}
