#pragma once

#include <memory>
#include <set>
#include <string>
#include <string_view>
#include <vector>

namespace tandem {

// A module's name less any leading `model.` and `language_model.`, which wrappers add and drop.
std::string_view WithoutWrappers(std::string_view name);

// A set of modules, as a quantisation config lists them. An entry is one of:
// - A name, or a run of its dotted parts. It includes the modules under it.
// - Such a name from its start, with `*` for any text.
// - `re:` and a regular expression in Python's syntax, which must match from the start.
// The first two are compared WithoutWrappers.
class ModuleNames {
 public:
  // Returns false if the entry is a regular expression that does not compile.
  [[nodiscard]] bool Add(std::string_view entry);
  bool Contains(std::string_view module) const;

 private:
  class Expression;

  std::set<std::string, std::less<>> names_;
  std::vector<std::string> wildcards_;
  std::vector<std::shared_ptr<const Expression>> expressions_;
};

}  // namespace tandem
