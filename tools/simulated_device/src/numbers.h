// Half-precision numbers, and arithmetic on arrays whose type is known only at run time.
#pragma once

#include <cstdint>
#include <cstring>

#include "paddle/phi/backends/device_ext.h"
#include "support.h"

namespace simulated {

using Float16 = _Float16;

// Rounds to nearest, ties to even, as cards do. Paddle's own CPU type truncates in some builds.
struct BFloat16 {
  uint16_t bits;

  BFloat16(float value) {
    uint32_t wide;
    std::memcpy(&wide, &value, sizeof wide);
    bits = value != value ? 0x7fc0 : (wide + 0x7fff + (wide >> 16 & 1)) >> 16;
  }

  operator float() const {
    uint32_t wide = uint32_t{bits} << 16;
    float value;
    std::memcpy(&value, &wide, sizeof value);
    return value;
  }
};

// Calls `function` with a null pointer to the C++ type that `dtype` names, and a zero of the type to compute in.
template <typename Function>
void WithType(C_DataType dtype, Function function) {
  switch (dtype) {
    case BOOL:
    case UINT8:
      return function(static_cast<uint8_t*>(nullptr), 0);
    case INT8:
      return function(static_cast<int8_t*>(nullptr), 0);
    case INT16:
      return function(static_cast<int16_t*>(nullptr), 0);
    case INT32:
      return function(static_cast<int32_t*>(nullptr), 0);
    case INT64:
      return function(static_cast<int64_t*>(nullptr), int64_t{0});
    case FLOAT16:
      return function(static_cast<Float16*>(nullptr), 0.0f);
    case BFLOAT16:
      return function(static_cast<BFloat16*>(nullptr), 0.0f);
    case FLOAT32:
      return function(static_cast<float*>(nullptr), 0.0f);
    case FLOAT64:
      return function(static_cast<double*>(nullptr), 0.0);
    default:
      Abort("it has no arithmetic for data type " + std::to_string(dtype) + ".");
  }
}

inline size_t Bytes(size_t count, C_DataType dtype) {
  size_t width = 0;
  WithType(dtype, [&](auto* type, auto) { width = sizeof *type; });
  return count * width;
}

}  // namespace simulated
