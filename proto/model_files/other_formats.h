#pragma once

#include <filesystem>
#include <string>
#include <string_view>

#include "absl/strings/str_cat.h"

// What to tell those who bring weights in a format that Tandem does not read from a folder.
namespace tandem {

inline constexpr std::string_view kGetSafetensors = "; get the model's safetensors release";

inline bool HasOtherFormat(const std::filesystem::path& file) {
  const std::filesystem::path extension = file.extension();
  return extension == ".bin" || extension == ".pt" || extension == ".pth";
}

// Advice to append to an error about `folder`. It is empty unless the folder has such weights.
inline std::string OtherFormatHint(const std::filesystem::path& folder) {
  std::error_code ignored;
  for (const auto& entry : std::filesystem::directory_iterator(folder, ignored)) {
    if (entry.path().extension() == ".gguf") {
      return absl::StrCat("; to use a GGUF file, give its own path, such as ",
                          entry.path().string());
    }
    if (!HasOtherFormat(entry.path())) continue;
    return absl::StrCat("; ", entry.path().filename().string(), " cannot be used", kGetSafetensors);
  }
  return "";
}

}  // namespace tandem
