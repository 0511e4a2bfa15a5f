#pragma once

// A GGUF file stands in for a model's folder. Its path is passed wherever a folder's is, and
// ReadTextFile finds config.json, tokenizer.json and tokenizer_config.json "inside" it, made from
// its metadata as transformers would have them. So nothing that reads those knows of GGUF.

#include <filesystem>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "proto/model_files/gguf/header.h"

namespace tandem {

// The headers of all parts of a model. The tensors' values need not be there.
struct GgufModel {
  struct PlacedTensor : GgufTensor {
    size_t part;  // An index into `parts`.
  };

  static absl::StatusOr<GgufModel> Open(const std::filesystem::path& file);

  template <class... Reason>
  absl::Status Refuse(const Reason&... reason) const {
    return absl::InvalidArgumentError(absl::StrCat(parts[0].string(), ": ", reason...));
  }
  // `reason` continues "KEY is VALUE; ".
  absl::Status RefuseKey(std::string_view key, std::string_view reason) const;

  std::vector<std::filesystem::path> parts;
  GgufHeader metadata;  // The first part's.
  std::map<std::string, PlacedTensor, std::less<>> tensors;
};

// The text of the file `name` inside a GGUF file, or NotFound.
absl::StatusOr<std::string> ReadFileInGguf(const std::filesystem::path& gguf,
                                           std::string_view name);

}  // namespace tandem
