#pragma once

// One value at a time between float32 and the stored types, on the host.

#include <hwy/base.h>

#include <cstddef>
#include <cstring>

#include "kernels/tensor.h"

namespace tandem {

inline float LoadValue(DType type, const std::byte* from) {
  const auto load = [from]<class T>(T value) {
    hwy::CopyBytes<sizeof(T)>(from, &value);
    return hwy::ConvertScalarTo<float>(value);
  };
  if (type == DType::kFloat32) return load(float{});
  return type == DType::kFloat16 ? load(hwy::float16_t{}) : load(hwy::bfloat16_t{});
}

// Rounds to nearest, ties to even.
inline void StoreValue(float value, DType type, std::byte* to) {
  const auto store = [to](auto stored) { std::memcpy(to, &stored, sizeof(stored)); };
  if (type == DType::kFloat32) return store(value);
  if (type == DType::kFloat16) return store(hwy::F16FromF32(value));
  store(hwy::BF16FromF32(value));
}

}  // namespace tandem
