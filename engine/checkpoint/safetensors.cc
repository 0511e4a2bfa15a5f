#include "engine/checkpoint/safetensors.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <nlohmann/json.hpp>
#include <set>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "engine/checkpoint/weight_file.h"
#include "proto/model_files/other_formats.h"
#include "proto/model_files/weight_files.h"
#include "proto/runtime/files.h"

namespace tandem {

namespace fs = std::filesystem;

namespace {

constexpr uint64_t kMaxHeaderBytes = 100'000'000;  // The format's own limit.

bool IsSize(const Json& value) {
  if (!value.is_number()) return false;
  const auto number = value.get<double>();
  return std::abs(number) < 0x1p62 && number == std::floor(number);
}

absl::StatusOr<std::string> ReadHeader(const WeightFile& file, const fs::path& path) {
  std::string head(std::min<uint64_t>(file.size(), 64), '\0');
  RETURN_IF_ERROR(file.Read(0, std::as_writable_bytes(std::span(head))));
  RETURN_IF_ERROR(RefuseLfsPointer(head, path));
  std::array<std::byte, 8> length_bytes;
  RETURN_IF_ERROR(file.Read(0, length_bytes));
  const auto length = std::bit_cast<uint64_t>(length_bytes);
  if (length > kMaxHeaderBytes) {
    const bool pickle = head.starts_with("PK") || head.starts_with("\x80");
    const char* kind = head.starts_with("GGUF") ? "a GGUF file"
                       : pickle                 ? "a PyTorch pickle"
                                                : "not a safetensors file";
    return absl::InvalidArgumentError(absl::StrCat(path.string(), " is ", kind, kGetSafetensors));
  }
  std::string header(length, '\0');
  RETURN_IF_ERROR(file.Read(length_bytes.size(), std::as_writable_bytes(std::span(header))));
  return header;
}

}  // namespace

absl::Status StoredTensor::Read(uint64_t start, std::span<std::byte> out) const {
  return file->Read(offset + start, out);
}

absl::StatusOr<Safetensors> Safetensors::Open(const fs::path& folder) {
  Safetensors files;
  ASSIGN_OR_RETURN(const std::set<std::string> names, ListWeightFiles(folder));
  for (const std::string& name : names) RETURN_IF_ERROR(files.AddFile(folder / name));
  return files;
}

absl::StatusOr<Safetensors> Safetensors::OpenFile(const fs::path& path) {
  Safetensors files;
  RETURN_IF_ERROR(files.AddFile(path));
  return files;
}

absl::Status Safetensors::AddFile(const fs::path& path) {
  ASSIGN_OR_RETURN(const std::shared_ptr<const WeightFile> file, WeightFile::Open(path));
  ASSIGN_OR_RETURN(const std::string header, ReadHeader(*file, path));
  const uint64_t data_start = sizeof(uint64_t) + header.size();
  uint64_t data_bytes = 0;
  const std::string malformed = path.string() + " has a malformed safetensors header: ";
  ASSIGN_OR_RETURN(const Json json, ParseJson(header, malformed + "it"));
  try {
    for (const auto& [name, tensor] : json.items()) {
      if (name == "__metadata__") continue;
      for (const char* key : {"data_offsets", "shape"}) {
        if (!std::ranges::all_of(tensor.at(key), IsSize)) {
          return absl::InvalidArgumentError(
              absl::StrCat(malformed, name, " needs whole numbers as its ", key));
        }
      }
      const auto [begin, end] = tensor.at("data_offsets").get<std::array<int64_t, 2>>();
      if (begin < 0 || end < begin) {
        return absl::InvalidArgumentError(
            absl::StrCat(path.string(), " gives ", name, " impossible data_offsets"));
      }
      data_bytes = std::max<uint64_t>(data_bytes, end);
      tensors_[name] = {file, tensor.at("dtype").get<std::string>(),
                        tensor.at("shape").get<std::vector<int64_t>>(), data_start + begin,
                        static_cast<uint64_t>(end - begin)};
    }
  } catch (const nlohmann::json::exception& error) {
    return absl::InvalidArgumentError(malformed + error.what());
  }
  const uint64_t needed = data_start + data_bytes;
  return needed <= file->size() ? absl::OkStatus() : file->Truncated(needed);
}

const StoredTensor* Safetensors::Find(const std::string& name) const {
  const auto found = tensors_.find(name);
  return found == tensors_.end() ? nullptr : &found->second;
}

bool Safetensors::HasPrefix(const std::string& prefix) const {
  const auto next = tensors_.lower_bound(prefix);
  return next != tensors_.end() && next->first.starts_with(prefix);
}

}  // namespace tandem
