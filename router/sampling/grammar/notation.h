#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "router/sampling/grammar/json_rules.h"
#include "router/sampling/grammar/schema_keywords.h"

namespace tandem {

// How a model spells JSON's strings, keys and white space. The results are EBNF, and the rules that
// they use are added to `rules`. A `path` is the schema's, for errors. Stateless.
class Notation {
 public:
  virtual ~Notation() = default;

  virtual std::string_view Space() const = 0;  // Inside brackets.
  virtual std::string_view Gap() const = 0;    // After a colon.
  virtual std::string AnyValue(JsonRules& rules) const = 0;
  virtual absl::StatusOr<std::string> Literal(const Json& value, const std::string& path) const = 0;
  // A string of `length` characters under flattened `schema`.
  virtual absl::StatusOr<JsonRules::Rule> String(const Json& schema, Count length,
                                                 const std::string& path,
                                                 JsonRules& rules) const = 0;
  // The key `name` and its colon.
  virtual absl::StatusOr<std::string> Key(const std::string& name,
                                          const std::string& path) const = 0;
  // Any key, without its colon. Nothing if that is the same as any string.
  virtual std::optional<std::string_view> AnyKey() const = 0;
  // Puts `properties` in the order in which the model writes them.
  virtual void Order(std::vector<SchemaMerger::Property>& properties) const = 0;
};

const Notation& JsonNotation();

// The arguments of Gemma 4's calls: {city:<|"|>Oslo<|"|>,days:[1,2]}. Keys are bare and sorted,
// strings have no escapes, and there is no white space.
const Notation& GemmaNotation();

}  // namespace tandem
