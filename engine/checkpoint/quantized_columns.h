#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "engine/checkpoint/quantization.h"
#include "engine/checkpoint/tensor_finder.h"

namespace tandem {

// Reads AWQ and GPTQ. Their tensors are transposed, so that a row of the matrix is spread over the
// whole of each. This therefore keeps the tensors of the module that was read last in memory.
class QuantizedColumns {
 public:
  explicit QuantizedColumns(const TensorFinder& finder) : finder_(finder) {}

  // The result must not outlive this.
  absl::StatusOr<StoredRows> Open(const QuantScheme& scheme, const TensorWindow& window);

 private:
  struct Module;

  absl::Status Load(const Module& module);
  absl::Status Read(const Module& module, int first_row, std::span<std::byte> out);

  const TensorFinder& finder_;
  std::string loaded_;  // The module that the rest belong to.
  std::vector<uint32_t> codes_;
  std::vector<uint32_t> zeros_;
  std::vector<std::byte> scales_;
};

}  // namespace tandem
