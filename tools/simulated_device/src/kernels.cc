#include "kernels.h"

#include <set>

#include "host_tensors.h"
#include "launch.h"
#include "paddle/phi/core/compat/convert_utils.h"
#include "support.h"
#include "typed_calls.h"

namespace simulated {
namespace {

using phi::Backend;
using phi::DataType;

// These talk to other ranks, to files or to other places, which a CPU kernel cannot do for the device.
bool StaysWithPaddle(const std::string& name) {
  static const std::set<std::string> names = {"all_gather", "all_reduce", "all_to_all",       "barrier", "broadcast",
                                              "load",       "p_recv",     "mp_allreduce_sum", "p_send",  "print_kernel",
                                              "reduce",     "save",       "reduce_scatter"};
  auto starts_with = [&](const char* prefix) { return name.rfind(prefix, 0) == 0; };
  return names.count(name) || starts_with("memcpy") || (starts_with("c_") && !starts_with("c_embedding"));
}

// SIMULATED_DEVICE_LACKS lists kernels to leave out, as "name" or "name:dtype", with commas between.
bool IsLacking(const std::string& name, DataType dtype) {
  std::string list = "," + Setting("LACKS", "") + ",";
  auto has = [&](const std::string& item) { return list.find("," + item + ",") != std::string::npos; };
  return has(name) || has(name + ":" + phi::DataTypeToString(dtype));
}

// A card's fp32 kernels take some half-precision inputs that the CPU's do not.
bool TakesMixedTypes(const std::string& name, DataType dtype) {
  return dtype == DataType::FLOAT32 && (name == "add" || name == "adamw" || name == "cross_entropy_with_softmax_grad");
}

phi::Kernel MakeKernel(const std::string& name, const phi::Kernel& cpu, bool stands_in, DataType dtype,
                       Backend backend) {
  phi::KernelArgsDef arguments = cpu.args_def();
  auto move_to_device = [&](auto& definitions) {
    for (auto& definition : definitions) {
      if (definition.backend == Backend::CPU) definition.backend = backend;
      if (stands_in && definition.dtype == DataType::FLOAT32) definition.dtype = dtype;
    }
  };
  move_to_device(arguments.input_defs());
  move_to_device(arguments.output_defs());
  if (name == "adam" || name == "adamw") {  // The powers of beta and the skip flag may stay on the host.
    for (int position : {6, 7, 9}) arguments.input_defs()[position].backend = Backend::ALL_BACKEND;
  }
  auto* kernel = new DeviceKernel{name, dtype, cpu, stands_in || TakesMixedTypes(name, dtype)};
  auto launch = [kernel](phi::KernelContext* context) { Launch(*kernel, context); };
  phi::Kernel made(launch, MakeTypedFunction(arguments, launch));
  *made.mutable_args_def() = arguments;
  return made;
}

}  // namespace

void RegisterKernels(const std::string& device_name) {
  Backend backend = phi::TransToPhiBackend(phi::CustomPlace(device_name, 0));
  for (auto& [name, kernels] : phi::KernelFactory::Instance().kernels()) {
    if (StaysWithPaddle(name)) continue;
    const phi::KernelKeyMap existing = kernels;
    for (const auto& [key, cpu] : existing) {
      // Views, which have the strided layout, are Paddle's own on every device.
      if (key.backend() != Backend::CPU || key.layout() == phi::DataLayout::STRIDED) continue;
      if (!cpu.GetVariadicKernelFn<void*>() || !HasPlainArguments(cpu.args_def())) continue;
      for (DataType dtype : {key.dtype(), DataType::FLOAT16, DataType::BFLOAT16}) {
        bool stands_in = dtype != key.dtype();
        if (stands_in && (key.dtype() != DataType::FLOAT32 || existing.count({Backend::CPU, key.layout(), dtype})))
          continue;
        // Paddle has a few kernels for every plug-in. Its `empty` would not fill new memory with NaN.
        bool provided = existing.count({Backend::CUSTOM, key.layout(), dtype}) && name.rfind("empty", 0) != 0;
        if (provided || IsLacking(name, dtype)) continue;
        kernels[{backend, key.layout(), dtype}] = MakeKernel(name, cpu, stands_in, dtype, backend);
      }
    }
  }
}

}  // namespace simulated
