#include "host_tensors.h"

#include <algorithm>
#include <cstring>

#include "memory.h"
#include "numbers.h"

namespace simulated {
namespace {

using phi::DataType;
using phi::DenseTensor;

C_DataType FloatType(DataType dtype) {
  return dtype == DataType::FLOAT16 ? FLOAT16 : dtype == DataType::BFLOAT16 ? BFLOAT16 : FLOAT32;
}

// A backward kernel is given some tensors for their shape alone.
bool HasValues(const DenseTensor& tensor) {
  return tensor.Holder() && tensor.Holder()->size() >= tensor.offset() + tensor.numel() * phi::SizeOf(tensor.dtype());
}

}  // namespace

bool IsHalf(DataType dtype) { return dtype == DataType::FLOAT16 || dtype == DataType::BFLOAT16; }

bool IsOnDevice(const DenseTensor& tensor) {
  return tensor.Holder() && tensor.Holder()->place().GetType() == phi::AllocationType::CUSTOM;
}

char* HostData(const DenseTensor& tensor) {
  void* start = tensor.Holder()->ptr();
  return (IsOnDevice(tensor) ? HostAddress(start) : static_cast<char*>(start)) + tensor.offset();
}

void Convert(const DenseTensor& source, DenseTensor* target) {
  WithType(FloatType(source.dtype()), [&](auto* from, auto) {
    WithType(FloatType(target->dtype()), [&](auto* to, auto) {
      from = reinterpret_cast<decltype(from)>(HostData(source));
      to = reinterpret_cast<decltype(to)>(HostData(*target));
      std::transform(from, from + source.numel(), to, [](auto value) { return static_cast<float>(value); });
    });
  });
}

DenseTensor* HostTensors::Lend(const DenseTensor& tensor, bool with_memory) {
  auto [found, is_new] = lent_.try_emplace(&tensor);
  DenseTensor* lent = &found->second;
  if (!is_new) return lent;  // An in-place kernel must see one tensor as its input and its output.
  phi::DenseTensorMeta meta = tensor.meta();
  bool widened = widen_ && IsHalf(meta.dtype);
  if (widened || !with_memory) {
    meta.offset = 0;
    if (widened) meta.dtype = DataType::FLOAT32;
    *lent = DenseTensor(std::shared_ptr<phi::Allocation>(), meta);
    if (with_memory && HasValues(tensor)) {
      cpu_.Alloc(lent, DataType::FLOAT32);
      Convert(tensor, lent);
    }
  } else if (IsOnDevice(tensor)) {
    const Memory& memory = tensor.Holder();
    Memory& host = host_of_[memory];
    if (!host) host = std::make_shared<phi::Allocation>(HostAddress(memory->ptr()), memory->size(), phi::CPUPlace());
    device_of_[host] = memory;
    *lent = DenseTensor(host, meta);
  } else {
    *lent = tensor;
    device_of_[tensor.Holder()] = tensor.Holder();
  }
  return lent;
}

const DenseTensor* HostTensors::Input(const DenseTensor* tensor) {
  if (!tensor) return nullptr;
  if (IsOnDevice(*tensor) && tensor->numel() > 0 && tensor->place() != device_.GetPlace()) {
    PADDLE_THROW(common::errors::InvalidArgument("A kernel on %s was given memory of %s.",
                                                 device_.GetPlace().DebugString(), tensor->place().DebugString()));
  }
  return Lend(*tensor, true);
}

DenseTensor* HostTensors::Output(DenseTensor* tensor) {
  if (!tensor) return nullptr;
  outputs_[tensor] = tensor->dtype();
  // A card's kernel gives an output on another place new memory, and leaves the old unwritten.
  return Lend(*tensor, tensor->Holder() && tensor->place() == device_.GetPlace());
}

HostTensors::Memory HostTensors::OnDevice(const Memory& host) {
  Memory& memory = device_of_[host];
  if (!memory) {
    DenseTensor bytes;
    bytes.Resize({static_cast<int64_t>(host->size())});
    device_.Alloc(&bytes, DataType::UINT8);
    if (host->size()) std::memcpy(HostData(bytes), host->ptr(), host->size());
    memory = bytes.Holder();
  }
  return memory;
}

void HostTensors::ReturnOutputs() {
  for (auto [tensor, dtype] : outputs_) {
    const DenseTensor& result = lent_.at(tensor);
    if (!result.Holder()) continue;
    if (widen_ && IsHalf(dtype) && result.dtype() == DataType::FLOAT32) {
      if (tensor->dims() != result.dims()) tensor->Resize(result.dims());
      device_.Alloc(tensor, dtype);
      Convert(result, tensor);
    } else {
      tensor->ShareDataNoCheckWith(DenseTensor(OnDevice(result.Holder()), result.meta()));
      tensor->set_strides(result.strides());
    }
  }
}

}  // namespace simulated
