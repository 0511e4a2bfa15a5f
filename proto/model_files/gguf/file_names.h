#pragma once

// Which files make up a GGUF model. A split one is NAME-00001-of-00003.gguf and so on.

#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"

namespace tandem {

// Whether `path` is a regular file that is named as GGUF or starts so.
bool IsGgufFile(const std::filesystem::path& path);

// All parts in order, from the path of any one. A file that is not split is its only part.
std::vector<std::filesystem::path> GgufParts(const std::filesystem::path& part);

// Of a repository's `files`, the parts of the model that `tag` names. That is the end of its name,
// such as Q4_K_M, in either case, or else its whole path. Errors list the choices.
absl::StatusOr<std::vector<std::string>> ChooseGguf(const std::vector<std::string>& files,
                                                    std::string_view repository,
                                                    std::string_view tag);

// Such as "Q4_K_M, Q8_0". Empty if `files` hold no GGUF model.
std::string ListGgufTags(const std::vector<std::string>& files);

}  // namespace tandem
