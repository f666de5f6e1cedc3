#include "launch.h"

#include <algorithm>
#include <list>
#include <set>

#include "host_tensors.h"
#include "memory.h"
#include "paddle/phi/backends/context_pool.h"
#include "paddle/phi/backends/custom/custom_context.h"
#include "streams.h"
#include "support.h"

namespace simulated {
namespace {

using phi::DenseTensor;
using Range = std::pair<int, int>;

const std::set<std::string> kProducts = {"matmul", "bmm", "baddbmm", "addmm"};
const std::set<std::string> kAllocations = {"empty", "empty_like"};

// On CUDA these choose between the incoming gradient and zero, so an inactive unit stops a NaN. The CPU's multiply.
// See paddle/phi/kernels/funcs/activation_functor.h.
const std::set<std::string> kSelecting = {"relu_grad",       "relu6_grad",      "hardtanh_grad",        "hardsigmoid_grad",
                                          "softshrink_grad", "hard_shrink_grad", "thresholded_relu_grad"};
int watchers = 0;

// Positions among adamw's inputs and outputs.
constexpr int kWeight = 0, kMaster = 8, kWeightOut = 0, kMasterOut = 6;

struct Tensors {
  std::vector<const DenseTensor*> inputs;
  std::vector<DenseTensor*> outputs;
};

Tensors TensorsOf(phi::KernelContext* context) {
  Tensors tensors{context->InputsBetween<DenseTensor>(0, context->InputsSize())};
  for (size_t i = 0; i < context->OutputsSize(); ++i)
    tensors.outputs.push_back(context->MutableOutputAt<DenseTensor>(i));
  return tensors;
}

void RunOnHost(const DeviceKernel& kernel, const phi::KernelContext& context, const Tensors& tensors) {
  phi::DeviceContext* cpu = phi::DeviceContextPool::Instance().Get(phi::CPUPlace());
  HostTensors host(context.GetDeviceContext<phi::DeviceContext>(), *cpu, kernel.widen);
  phi::KernelContext lent(cpu);
  std::list<DenseTensor> fillers;
  for (const DenseTensor* input : tensors.inputs) {
    input = host.Input(input);
    // On "npu" Paddle frees the operand that multiply_grad does not need, yet the CPU kernel takes its address.
    if (kernel.name == "multiply_grad" && !input->initialized()) {
      cpu->Alloc(&fillers.emplace_back().Resize(input->dims()), input->dtype());
      input = &fillers.back();
    }
    lent.EmplaceBackInputWithoutSetRange(input);
  }
  for (DenseTensor* output : tensors.outputs) lent.EmplaceBackOutputWithoutSetRange(host.Output(output));
  const auto& arguments = kernel.cpu.args_def();
  for (size_t i = 0; i < arguments.input_defs().size(); ++i) lent.AssignInputRange(Range(context.InputRangeAt(i)), i);
  for (size_t i = 0; i < arguments.output_defs().size(); ++i)
    lent.AssignOutputRange(Range(context.OutputRangeAt(i)), i);
  for (size_t i = 0; i < context.AttrsSize(); ++i) {
    const auto* dtype = paddle::get_if<phi::DataType>(&context.AttrAt(i));
    lent.EmplaceBackAttr(kernel.widen && dtype && IsHalf(*dtype) ? phi::DataType::FLOAT32 : context.AttrAt(i));
  }
  kernel.cpu(&lent);
  host.ReturnOutputs();
}

// The CPU's adamw ignores a master weight. So it updates the master as its weight, and that is then rounded.
void RunAdamWithMaster(const DeviceKernel& kernel, const phi::KernelContext& context, Tensors tensors) {
  DenseTensor *weight = tensors.outputs[kWeightOut], *master = tensors.outputs[kMasterOut];
  tensors.inputs[kWeight] = tensors.outputs[kWeightOut] = master;
  tensors.outputs[kMasterOut] = nullptr;
  RunOnHost(kernel, context, tensors);
  Convert(*master, weight);
}

// The inputs are the forward pass's tensor and the incoming gradient. A gradient of ones shows the inactive units.
void RunSelecting(const DeviceKernel& kernel, const phi::KernelContext& context, const Tensors& tensors) {
  DenseTensor *result = tensors.outputs[0], ones, slopes;
  for (DenseTensor* each : {&ones, &slopes}) {
    context.GetDeviceContext<phi::DeviceContext>().Alloc(&each->Resize(result->dims()), phi::DataType::FLOAT32);
  }
  std::fill_n(reinterpret_cast<float*>(HostData(ones)), ones.numel(), 1.0f);
  RunOnHost(kernel, context, {{tensors.inputs[0], &ones}, {&slopes}});
  RunOnHost(kernel, context, tensors);
  auto *values = reinterpret_cast<float*>(HostData(*result)), *slope = reinterpret_cast<float*>(HostData(slopes));
  for (int64_t i = 0; i < result->numel(); ++i) values[i] = slope[i] == 0 ? 0 : values[i];
}

std::vector<Access> AccessesOf(const Tensors& tensors) {
  std::vector<Access> accesses;
  auto add = [&](const DenseTensor* tensor, bool writes) {
    if (tensor && IsOnDevice(*tensor) && tensor->initialized() && tensor->numel() > 0) {
      accesses.push_back({HostData(*tensor), tensor->numel() * phi::SizeOf(tensor->dtype()), writes});
    }
  };
  for (const DenseTensor* input : tensors.inputs) add(input, false);
  for (const DenseTensor* output : tensors.outputs) add(output, true);
  return accesses;
}

// The last two inputs are the factors. Either may be transposed, so the inner size comes from the first one's area.
int64_t ProductFlops(const Tensors& tensors) {
  const DenseTensor &left = *tensors.inputs[tensors.inputs.size() - 2], &result = *tensors.outputs[0];
  if (result.numel() == 0) return 0;
  const auto &shape = left.dims(), &result_shape = result.dims();
  int64_t inner = shape[shape.size() - 1];
  if (shape.size() > 1 && tensors.inputs.back()->dims().size() > 1) {
    inner = inner * shape[shape.size() - 2] / result_shape[result_shape.size() - 2];
  }
  return 2 * result.numel() * inner;
}

// What CUDA's kernels copy first: baddbmm its added operand, and a sum its input if the result has another dtype.
int64_t HiddenBytes(const DeviceKernel& kernel, const Tensors& tensors) {
  if (kernel.name != "baddbmm" && kernel.name != "sum") return 0;
  const DenseTensor &input = *tensors.inputs[0], &result = *tensors.outputs[0];
  bool copies = kernel.name == "baddbmm" || input.dtype() != result.dtype();
  return copies ? 2 * input.numel() * phi::SizeOf(result.dtype()) : 0;
}

}  // namespace

extern "C" void simulated_device_watch(int change) { watchers += change; }

void Launch(const DeviceKernel& kernel, phi::KernelContext* context) {
  auto stream = static_cast<C_Stream>(context->GetDeviceContext<phi::CustomContext>().stream());
  Tensors tensors = TensorsOf(context);
  Flush(stream);
  if (kernel.name == "adamw" && tensors.inputs[kMaster] && tensors.outputs[kMasterOut]) {
    RunAdamWithMaster(kernel, *context, tensors);
  } else if (kSelecting.count(kernel.name) && kernel.dtype == phi::DataType::FLOAT32) {
    RunSelecting(kernel, *context, tensors);
  } else {
    RunOnHost(kernel, *context, tensors);
  }
  if (watchers) Count("watched." + kernel.name + "." + phi::DataTypeToString(kernel.dtype));

  std::vector<Access> accesses = AccessesOf(tensors);
  if (kAllocations.count(kernel.name)) {  // A card launches nothing for these.
    for (const Access& access : accesses) {
      if (access.writes) Poison(const_cast<void*>(access.address), access.bytes);
    }
    return;
  }
  Submit(stream, kernel.name, accesses, [] { return true; });
  Count("kernels." + kernel.name);
  Count("bytes", HiddenBytes(kernel, tensors));
  if (kProducts.count(kernel.name)) return Count("flops", ProductFlops(tensors));
  for (const Access& access : accesses) Count("bytes", access.bytes);
}

}  // namespace simulated
