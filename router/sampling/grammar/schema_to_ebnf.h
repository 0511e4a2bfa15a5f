#pragma once

#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "router/sampling/grammar/json_rules.h"
#include "router/sampling/grammar/notation.h"
#include "router/sampling/grammar/schema_keywords.h"

namespace tandem {

// Reads a pair of keywords such as minItems and maxItems, whose `noun` is Items.
absl::StatusOr<Count> ReadCount(const Json& schema, const std::string& noun,
                                const std::string& path);

// Writes rules for the JSON texts under the schemas of one document. They enforce what a grammar
// can, and SchemaValidator checks the rest. XGrammar's own translation is not used, since it lets
// raw control characters into bounded strings, and spells every length out.
class SchemaTranslator {
 public:
  // The references must outlive this. A LengthCounter holds a string to the limits of every
  // branch that it may be in. So with `counts_lengths`, branches whose limits contradict each other
  // fail with Aborted; without, minLength and maxLength are left out.
  SchemaTranslator(SchemaMerger& merger, JsonRules& rules, const Notation& notation,
                   bool counts_lengths)
      : merger_(merger), rules_(rules), notation_(notation), counts_lengths_(counts_lengths) {}

  // The rule for a schema that is made of the document's parts.
  absl::StatusOr<int> Value(const Json& schema, const std::string& path);

  // Fails if a reference leads into a value that has no end. Call it after the last Value.
  absl::Status CheckRecursionEnds();

 private:
  using Rule = JsonRules::Rule;

  // A property in a grammar.
  struct Member {
    std::string expression;
    bool required = false;
  };

  std::string Comma() const;
  std::string CommaList(int rule, Count count) const;
  std::string Enclose(std::string_view open, std::string_view inside, std::string_view close,
                      bool may_be_empty) const;
  absl::StatusOr<std::optional<int>> ValueIfAny(const Json& schema, const std::string& path);
  absl::StatusOr<int> Reference(const std::string& reference);
  absl::StatusOr<int> FlatValue(const Json& flat, const std::string& path);
  absl::StatusOr<int> Choice(const std::vector<absl::StatusOr<int>>& options);
  absl::StatusOr<Rule> RuleForType(const Json& schema, const std::string& type,
                                   const std::string& path);
  absl::StatusOr<Rule> Array(const Json& schema, const std::string& path);
  absl::StatusOr<Rule> Object(const Json& schema, const std::string& path);
  absl::StatusOr<std::optional<int>> FreeMember(const Json& schema, Count count,
                                                const std::string& path);
  std::string MemberSequence(const std::vector<Member>& members, std::optional<int> free,
                             Count count);

  SchemaMerger& merger_;
  JsonRules& rules_;
  const Notation& notation_;
  const bool counts_lengths_;
  std::map<std::string, absl::StatusOr<int>> by_reference_;
  // By their text, the constraints that are translated, and those that are being translated. One of
  // the latter has a rule to stand for it once it has recurred.
  std::map<std::string, absl::StatusOr<int>> done_;
  std::map<std::string, std::optional<int>> open_;
  std::map<int, std::string> recursive_;  // The path of each rule that may lead back to itself.
};

}  // namespace tandem
