#include "proto/runtime/files.h"

#include <cerrno>
#include <fstream>
#include <nlohmann/json.hpp>
#include <sstream>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "proto/model_files/gguf/file_names.h"
#include "proto/model_files/gguf/model.h"
#include "proto/model_files/hub_cache.h"
#include "proto/model_files/python_json.h"

namespace tandem {
namespace {

constexpr uintmax_t kMaxTextFileBytes = 256 << 20;

std::filesystem::path NearestExisting(std::filesystem::path path) {
  std::error_code ignored;
  while (path.has_relative_path() && !std::filesystem::exists(path, ignored)) {
    path = path.parent_path();
  }
  return path;
}

}  // namespace

absl::Status RefuseLfsPointer(std::string_view head, const std::filesystem::path& path) {
  if (!head.starts_with("version https://git-lfs")) return absl::OkStatus();
  return absl::InvalidArgumentError(absl::StrCat(
      path.string(), " is a Git LFS pointer, not the file itself; run `git lfs pull` there"));
}

absl::StatusOr<std::string> ReadTextFile(const std::filesystem::path& path) {
  const std::filesystem::path expanded = ExpandHome(path);
  const std::filesystem::path& source = expanded.is_absolute() ? expanded : path;
  std::error_code ignored;
  // Reading a pipe or a device might never end. For those, file_size fails and returns the largest
  // value, so they are refused too.
  if (std::filesystem::exists(source, ignored) &&
      std::filesystem::file_size(source, ignored) > kMaxTextFileBytes) {
    return absl::InvalidArgumentError(absl::StrCat(
        source.string(), " must be a regular file of at most ", kMaxTextFileBytes >> 20, " MiB"));
  }
  std::ifstream file(source, std::ios::binary);
  if (!file) {
    const int error = errno;
    const std::filesystem::path outer = error == ENOTDIR ? NearestExisting(source) : "";
    if (IsGgufFile(outer)) return ReadFileInGguf(outer, source.lexically_relative(outer).string());
    return absl::ErrnoToStatus(error, absl::StrCat("cannot read ", source.string()));
  }
  std::ostringstream buffer;
  buffer << file.rdbuf();
  std::string text = std::move(buffer).str();
  if (text.starts_with("\xEF\xBB\xBF")) text.erase(0, 3);
  RETURN_IF_ERROR(RefuseLfsPointer(text, source));
  return text;
}

absl::StatusOr<Json> ReadJsonObject(const std::filesystem::path& path) {
  ASSIGN_OR_RETURN(const std::string text, ReadTextFile(path));
  ASSIGN_OR_RETURN(Json json, ParseJson(TagSpecialFloats(text), path.string()));
  DecodeSpecialFloats(json);
  if (!json.is_object()) {
    return absl::InvalidArgumentError(absl::StrCat(path.string(), " must hold a JSON object"));
  }
  return json;
}

absl::StatusOr<Json> ReadOptionalJsonObject(const std::filesystem::path& path) {
  absl::StatusOr<Json> json = ReadJsonObject(path);
  if (absl::IsNotFound(json.status())) return Json::object();
  return json;
}

}  // namespace tandem
