#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "router/sampling/schema/schema_document.h"
#include "router/sampling/schema/schema_syntax.h"
#include "router/sampling/schema/schema_validator.h"

// Brings a schema's keywords into a form that a grammar can be written from. What does not fit that
// form is dropped, since the output is checked against the whole schema when it ends. A `path` is
// the JSON pointer of the schema, for errors.

namespace tandem {

// The error for a schema under which no value can be generated. A caller that has another choice,
// such as leaving a property out, takes that.
absl::Status Unsatisfiable(std::string_view path, std::string_view why);
bool IsUnsatisfiable(const absl::Status& status);

// The types that flattened constraints name; none if they name none.
std::vector<std::string> DeclaredTypes(const Json& constraints);

// The types to generate: those declared, or else those that the keywords speak of. None means any.
std::vector<std::string> TypesToGenerate(const Json& constraints);

// Merges the parts of one document. "Constraints" are a schema object without $ref, allOf or const.
class SchemaMerger {
 public:
  struct Property {
    std::string name;
    Json schema;
    bool required = false;
  };

  // `validator` was made from `document`, which must outlive this.
  SchemaMerger(const SchemaDocument& document, SchemaValidator validator)
      : document_(document), validator_(std::move(validator)) {}

  const Json& Target(const std::string& reference) const { return document_.schemas.at(reference); }

  // The constraints of `schema`, with those of its $ref and allOf merged in.
  absl::StatusOr<Json> Flatten(const Json& schema, const std::string& path, int depth = 0);

  // The constraints that hold where both sets of constraints do.
  absl::StatusOr<Json> Merge(Json a, const Json& b, const std::string& path) const;

  // The schemas among which constraints let one choose by `keyword`, anyOf or oneOf. A branch that
  // contradicts the other constraints is `false`.
  absl::StatusOr<std::vector<Json>> Branches(const Json& constraints, const std::string& keyword,
                                             const std::string& path);

  // The values of an enum that meet the other constraints beside it.
  absl::StatusOr<Json> EnumValues(const Json& constraints, const std::string& path) const;

  // Says in plainer keywords what `not`, `contains` and the dependencies of required properties are
  // sure to ask for.
  absl::StatusOr<Json> Simplify(Json constraints, const std::string& path);

  // The properties that an object's constraints name, in their order.
  std::vector<Property> Properties(const Json& constraints) const;

 private:
  // All that constraints ask of the property `name`.
  Json PropertySchema(const Json& constraints, const std::string& name) const;
  void MergeProperties(Json& a, const Json& b) const;
  std::string Discriminator(const Json& a, const Json& b, const std::string& path);
  void SeparateBranches(const std::vector<Json>& own, std::vector<Json>& merged,
                        const std::string& path);

  const SchemaDocument& document_;
  const SchemaValidator validator_;
  int64_t flattened_ = 0;
};

}  // namespace tandem
