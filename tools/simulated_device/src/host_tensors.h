// Lends one kernel call's device tensors to a CPU kernel, and brings its results back to the device.
#pragma once

#include <map>
#include <memory>

#include "paddle/phi/core/dense_tensor.h"
#include "paddle/phi/core/device_context.h"

namespace simulated {

bool IsHalf(phi::DataType dtype);
bool IsOnDevice(const phi::DenseTensor& tensor);

// Copies between contiguous tensors, converting among fp32, fp16 and bf16.
void Convert(const phi::DenseTensor& source, phi::DenseTensor* target);

// The first element of a tensor on any place, as the host can use it.
char* HostData(const phi::DenseTensor& tensor);

class HostTensors {
 public:
  // With `widen`, the kernel sees fp32 copies of half-precision tensors, and its results are rounded once.
  HostTensors(const phi::DeviceContext& device, const phi::DeviceContext& cpu, bool widen)
      : device_(device), cpu_(cpu), widen_(widen) {}

  // Each returns a CPU tensor that shares the device tensor's memory, unless it is widened. Null stays null.
  const phi::DenseTensor* Input(const phi::DenseTensor* tensor);
  phi::DenseTensor* Output(phi::DenseTensor* tensor);

  // Call it after the kernel.
  void ReturnOutputs();

 private:
  using Memory = std::shared_ptr<phi::Allocation>;

  phi::DenseTensor* Lend(const phi::DenseTensor& tensor, bool with_memory);
  Memory OnDevice(const Memory& host);

  const phi::DeviceContext& device_;
  const phi::DeviceContext& cpu_;
  bool widen_;
  std::map<const phi::DenseTensor*, phi::DenseTensor> lent_;
  std::map<phi::DenseTensor*, phi::DataType> outputs_;
  std::map<Memory, Memory> host_of_, device_of_;
};

}  // namespace simulated
