#include "engine/checkpoint/tensor_finder.h"

#include <algorithm>

#include "absl/strings/str_join.h"

namespace tandem {
namespace {

std::string Show(const Extents& extents) {
  return absl::StrCat("[", absl::StrJoin(extents, ", "), "]");
}

}  // namespace

bool SameShape(Extents a, Extents b) {
  std::erase(a, 1);
  std::erase(b, 1);
  return a == b;
}

absl::StatusOr<const StoredTensor*> TensorFinder::Find(const std::string& name,
                                                       const Extents& extents,
                                                       const StoredTypes& types) const {
  const StoredTensor* tensor = files_.Find(name);
  if (tensor == nullptr) return Refuse(name, " is missing");
  const auto type = std::ranges::find(types, tensor->type, &StoredTypes::value_type::first);
  if (type == types.end()) {
    const auto name_of = [](std::string* out, const auto& one) { out->append(one.first); };
    return Refuse(name, " is ", tensor->type, "; config.json implies one of ",
                  absl::StrJoin(types, ", ", name_of));
  }
  if (!SameShape(tensor->shape, extents)) {
    return Refuse(name, " has shape ", Show(tensor->shape), "; config.json implies ",
                  Show(extents));
  }
  uint64_t bytes = type->second;
  for (const int64_t extent : extents) bytes *= extent;
  if (bytes == tensor->bytes) return tensor;
  return Refuse(name, " has ", tensor->bytes, " bytes; its shape needs ", bytes);
}

}  // namespace tandem
