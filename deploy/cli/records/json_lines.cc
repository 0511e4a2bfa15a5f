#include "deploy/cli/records/json_lines.h"

#include <cerrno>
#include <fstream>
#include <nlohmann/json.hpp>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "proto/model_files/hub_cache.h"

namespace tandem {

absl::StatusOr<std::vector<NumberedLine>> ReadJsonLines(const std::string& path) {
  std::ifstream file(path == "-" ? "/dev/stdin" : ExpandHome(path), std::ios::binary);
  std::vector<NumberedLine> lines;
  size_t number = 0;
  for (std::string line; std::getline(file, line);) {
    ++number;
    const std::string_view text =
        absl::StripAsciiWhitespace(absl::StripPrefix(line, "\xEF\xBB\xBF"));
    if (!text.empty()) lines.push_back({number, std::string(text)});
  }
  if (!file.eof()) return absl::ErrnoToStatus(errno, absl::StrCat("cannot read ", path));
  return lines;
}

std::string OneLine(const Json& json) {
  return json.dump(-1, ' ', /*ensure_ascii=*/false, Json::error_handler_t::replace);
}

const Json& MemberOf(const Json& json, std::string_view name) {
  static const Json& absent = *new Json;
  const auto found = json.find(name);
  return found == json.end() ? absent : *found;
}

}  // namespace tandem
