#pragma once

// The header of one GGUF file: its metadata, and where its tensors lie. docs/gguf.md has the
// limits.

#include <cstdint>
#include <filesystem>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "proto/runtime/files.h"

namespace tandem {

struct GgufTensor {
  std::string name;
  std::vector<int64_t> shape;  // Outermost first, as in PyTorch. The file lists it the other way.
  uint32_t type = 0;           // ggml's id.
  uint64_t offset = 0;         // From the start of the file, which may be shorter than that.
};

// Keys and tensors' names are known to be printable ASCII. Strings in values may be any bytes.
class GgufHeader {
 public:
  // Extends `bytes`, which are the first of a file, to the first `size`.
  using Extender = absl::FunctionRef<absl::Status(std::string& bytes, size_t size)>;

  // Nothing says how long a header is, so this asks for more until it has all. Errors name `file`.
  static absl::StatusOr<GgufHeader> Read(const std::string& file, uint64_t file_bytes,
                                         Extender extend);
  static absl::StatusOr<GgufHeader> Read(const std::filesystem::path& file);

  // The start of the file, which Read takes in place of the whole.
  const std::string& bytes() const { return bytes_; }
  const std::vector<GgufTensor>& tensors() const { return tensors_; }

  std::vector<std::string> KeysStartingWith(std::string_view prefix) const;
  // Null if there is no such key. A float32 becomes the shortest decimal that stands for it.
  Json Value(std::string_view key) const;
  // The quick way to a vocabulary. Empty unless it is a list of strings. It points into bytes().
  std::vector<std::string_view> Strings(std::string_view key) const;

 private:
  friend class GgufHeaderParser;

  // Values stay in `bytes_` until they are asked for, since most readers need no vocabulary.
  struct Entry {
    uint32_t type;  // Of the value, or of each item of a list.
    bool is_list;
    uint64_t count;
    size_t offset;
  };

  std::string bytes_;
  std::map<std::string, Entry, std::less<>> metadata_;
  std::vector<GgufTensor> tensors_;
};

}  // namespace tandem
