#include "engine/checkpoint/module_names.h"

#include <fnmatch.h>

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"

namespace tandem {
namespace {

bool MatchesWildcard(const std::string& wildcard, const std::string& name) {
  // Lists have hundreds of entries, nearly all of which fail before their first star.
  const std::string_view start = std::string_view(wildcard).substr(0, wildcard.find('*'));
  return name.starts_with(start) && (fnmatch(wildcard.c_str(), name.c_str(), 0) == 0 ||
                                     fnmatch((wildcard + ".*").c_str(), name.c_str(), 0) == 0);
}

}  // namespace

std::string_view WithoutWrappers(std::string_view name) {
  while (absl::ConsumePrefix(&name, "model.") || absl::ConsumePrefix(&name, "language_model.")) {
  }
  return name;
}

class ModuleNames::Expression {
 public:
  explicit Expression(std::string_view pattern) {
    // The limit keeps a pattern that backtracks without end from holding up the load.
    const std::string limited = absl::StrCat("(*LIMIT_MATCH=10000)", pattern);
    int error = 0;
    PCRE2_SIZE place = 0;
    code_.reset(pcre2_compile(reinterpret_cast<PCRE2_SPTR>(limited.data()), limited.size(),
                              PCRE2_ANCHORED, &error, &place, nullptr));
  }

  bool compiled() const { return code_ != nullptr; }

  bool Matches(std::string_view name) const {
    const std::unique_ptr<pcre2_match_data, decltype(&pcre2_match_data_free)> match(
        pcre2_match_data_create(1, nullptr), pcre2_match_data_free);
    return pcre2_match(code_.get(), reinterpret_cast<PCRE2_SPTR>(name.data()), name.size(), 0, 0,
                       match.get(), nullptr) >= 0;
  }

 private:
  std::unique_ptr<pcre2_code, decltype(&pcre2_code_free)> code_{nullptr, pcre2_code_free};
};

bool ModuleNames::Add(std::string_view entry) {
  if (absl::ConsumePrefix(&entry, "re:")) {
    auto expression = std::make_shared<const Expression>(entry);
    if (!expression->compiled()) return false;
    expressions_.push_back(std::move(expression));
  } else if (entry.find('*') != std::string_view::npos) {
    wildcards_.emplace_back(WithoutWrappers(entry));
  } else {
    names_.emplace(WithoutWrappers(entry));
  }
  return true;
}

bool ModuleNames::Contains(std::string_view module) const {
  const std::string name(WithoutWrappers(module));
  for (size_t first = 0; first < name.size() && !names_.empty(); ++first) {
    if (first > 0 && name[first - 1] != '.') continue;
    for (size_t end = first + 1; end <= name.size(); ++end) {
      if (end < name.size() && name[end] != '.') continue;
      if (names_.contains(std::string_view(name).substr(first, end - first))) return true;
    }
  }
  const auto wildcard_matches = [&](const std::string& one) { return MatchesWildcard(one, name); };
  const auto expression_matches = [&](const auto& one) { return one->Matches(module); };
  return std::ranges::any_of(wildcards_, wildcard_matches) ||
         std::ranges::any_of(expressions_, expression_matches);
}

}  // namespace tandem
