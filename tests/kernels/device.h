#pragma once

#include <gtest/gtest.h>

#include <bit>
#include <cmath>
#include <memory>
#include <random>
#include <vector>

#include "kernels/backend.h"
#include "kernels/formats/convert.h"
#include "tests/status_helpers.h"

namespace tandem {

using Values = std::vector<float>;

// The bits of one float32 NaN, and of two bfloat16 ones.
inline constexpr uint32_t kNanInBothHalves = 0x7FC07FC0;

// Normal values that bfloat16 holds exactly, so that no backend has a reason to differ on them.
inline Values RandomValues(size_t count, uint32_t seed, float deviation = 1) {
  std::mt19937 random(seed);
  std::normal_distribution<float> normal(0, deviation);
  Values values(count);
  for (float& value : values) value = hwy::F32FromBF16(hwy::BF16FromF32(normal(random)));
  return values;
}

// A backend and the tensors of one test. Each tensor is followed by NaNs, which spoil a result that
// reads past it; Read checks that nothing wrote there.
class Device {
 public:
  explicit Device(std::unique_ptr<Backend> backend) : backend_(std::move(backend)) {}

  Backend* operator->() const { return backend_.get(); }

  Tensor Put(Values values, int columns) {
    const int rows = values.size() / columns;
    buffers_.push_back(Must(backend_->Allocate((values.size() + kGuard) * sizeof(float))));
    const float* end = buffers_.back()->View(1, 1).data + values.size();
    values.resize(values.size() + kGuard, std::bit_cast<float>(GuardAt(end)));
    backend_->Upload(values, buffers_.back()->View(1, values.size()));
    return buffers_.back()->View(rows, columns);
  }

  Tensor Poisoned(int rows, int columns) { return Put(Values(rows * columns, NAN), columns); }

  std::unique_ptr<Matrix> PutMatrix(const Values& values, const MatrixShape& shape) {
    const size_t size = SizeOf(shape.type);
    std::vector<std::byte> bytes(values.size() * size);
    for (size_t i = 0; i < values.size(); ++i) StoreValue(values[i], shape.type, &bytes[i * size]);
    return PutRows(bytes, shape);
  }

  // `rows` are as Backend::WriteRows takes them.
  std::unique_ptr<Matrix> PutRows(std::span<const std::byte> rows, const MatrixShape& shape) {
    std::unique_ptr<Matrix> matrix = Must(backend_->NewMatrix(shape));
    const int split = shape.count * shape.rows / 3;
    backend_->WriteRows(*matrix, split, rows.subspan(split * shape.row_bytes()));
    backend_->WriteRows(*matrix, 0, rows.first(split * shape.row_bytes()));
    return matrix;
  }

  Values Read(Tensor tensor) {
    for (const float guard : Must(backend_->Download({tensor.row(tensor.rows), 1, kGuard}))) {
      EXPECT_EQ(std::bit_cast<uint32_t>(guard), GuardAt(tensor.row(tensor.rows)))
          << "a write past the tensor";
    }
    return Must(backend_->Download(tensor));
  }

 private:
  static constexpr int kGuard = 64;

  // A signalling NaN of this place's own, so that arithmetic on it shows, and so does a copy.
  static uint32_t GuardAt(const float* address) {
    return 0x7FA00000 | reinterpret_cast<uintptr_t>(address) / sizeof(float) % 1000003;
  }

  std::unique_ptr<Backend> backend_;
  std::vector<std::unique_ptr<Buffer>> buffers_;
};

}  // namespace tandem
