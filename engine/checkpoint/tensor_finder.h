#pragma once

#include <filesystem>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "engine/checkpoint/safetensors.h"
#include "engine/checkpoint/weight_source.h"

namespace tandem {

// The safetensors types that a tensor may have, with the size of each.
using StoredTypes = std::vector<std::pair<std::string_view, size_t>>;

inline StoredTypes FloatTypes() { return {{"BF16", 2}, {"F16", 2}, {"F32", 4}}; }

// Extents of 1 are ignored.
bool SameShape(Extents a, Extents b);

// Finds the tensors of a model folder, and words the errors about them.
class TensorFinder {
 public:
  TensorFinder(std::filesystem::path folder, Safetensors files)
      : folder_(std::move(folder)), files_(std::move(files)) {}

  const Safetensors& files() const { return files_; }
  bool Has(const std::string& name) const { return files_.Find(name) != nullptr; }

  // Fails unless the tensor exists, with these extents and one of these types.
  absl::StatusOr<const StoredTensor*> Find(const std::string& name, const Extents& extents,
                                           const StoredTypes& types) const;

  template <class... Reason>
  absl::Status Refuse(const std::string& name, const Reason&... reason) const {
    return absl::InvalidArgumentError(absl::StrCat(folder_.string(), ": tensor ", name, reason...));
  }

 private:
  std::filesystem::path folder_;
  Safetensors files_;
};

}  // namespace tandem
