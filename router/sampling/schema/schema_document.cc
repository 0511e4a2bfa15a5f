#include "router/sampling/schema/schema_document.h"

#include <utility>
#include <vector>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "router/sampling/schema/schema_formats.h"
#include "router/sampling/schema/schema_pattern.h"
#include "router/sampling/schema/schema_references.h"
#include "router/sampling/schema/schema_syntax.h"

namespace tandem {
namespace {

// Rewrites the forms of earlier drafts. None of them clashes with a later form, so this is done
// whatever `$schema` says.
void Modernize(Json& schema) {
  for (const auto& [exclusive, bound] :
       {std::pair{"exclusiveMinimum", "minimum"}, {"exclusiveMaximum", "maximum"}}) {
    if (!schema.contains(exclusive) || !schema[exclusive].is_boolean()) continue;
    const bool applies = schema[exclusive] == true && schema.contains(bound);
    if (applies) schema[exclusive] = schema[bound];
    schema.erase(applies ? bound : exclusive);
  }
  if (schema.contains("items") && schema["items"].is_array()) {
    Json tuple = std::move(schema["items"]);
    Json rest = schema.value("additionalItems", Json());
    schema.erase("items");
    schema["prefixItems"] = std::move(tuple);
    if (!rest.is_null()) schema["items"] = std::move(rest);
  }
  schema.erase("additionalItems");
}

bool FormatConstrains(const Json& schema) {
  const std::string format = schema["format"];
  // Zod gives these names to wider forms of ISO 8601, such as a time without a zone, and spells
  // them out in a pattern. No string might fit both.
  const bool is_iso = format == "time" || format == "date-time" || format == "duration";
  return IsKnownFormat(format) && !(is_iso && IsAnchored(schema.value("pattern", "")));
}

// Only in draft 7 do these two keywords constrain a string.
bool IsCheckableContent(const std::string& keyword, const Json& value) {
  return (keyword == "contentEncoding" && value == "base64") ||
         (keyword == "contentMediaType" && value == "application/json");
}

void DropIdleKeywords(Json& schema) {
  if (schema.contains("format") && !FormatConstrains(schema)) schema.erase("format");
  if (!schema.value("uniqueItems", true)) schema.erase("uniqueItems");
  for (const auto& [keyword, needs] : {std::pair{"then", "if"},
                                       {"else", "if"},
                                       {"minContains", "contains"},
                                       {"maxContains", "contains"}}) {
    if (!schema.contains(needs)) schema.erase(keyword);
  }
}

class SchemaReader {
 public:
  SchemaReader(const Json& root, SchemaDocument::Faults faults)
      : draft_(DraftOf(root)), references_(root, draft_), faults_(faults) {}

  absl::StatusOr<SchemaDocument> Read() && {
    if (draft_ == Draft::k3) {
      RETURN_IF_ERROR(Fault("#", "$schema names draft 3; drafts 4 to 2020-12 are supported"));
    }
    Want("#");
    while (!wanted_.empty()) {
      const std::string place = std::move(wanted_.back());
      wanted_.pop_back();
      ASSIGN_OR_RETURN(document_.schemas[place], Schema(*references_.Find(place), place));
    }
    return std::move(document_);
  }

 private:
  // The caller goes on without the faulty part if this is OK.
  absl::Status Fault(const std::string& place, std::string_view what) const {
    return Tolerate(SchemaError(place, what));
  }
  absl::Status Tolerate(absl::Status fault) const {
    return faults_ == SchemaDocument::Faults::kRefuse ? std::move(fault) : absl::OkStatus();
  }

  void Want(const std::string& place) {
    if (document_.schemas.try_emplace(place).second) wanted_.push_back(place);
  }

  absl::StatusOr<Json> Schema(const Json& given, const std::string& place) {
    if (given.is_boolean()) return given;
    Json schema = Json::object();
    if (!given.is_object()) {
      RETURN_IF_ERROR(Fault(place, "a schema must be an object or a boolean"));
      return schema;
    }
    const bool only_reference = draft_ < Draft::k2019OrLater && given.contains("$ref");
    std::vector<Json> targets;
    for (const auto& [keyword, value] : given.items()) {
      const KeywordShape shape = ShapeOf(keyword, value);
      if (only_reference && keyword != "$ref") continue;
      if (draft_ == Draft::k7 && IsCheckableContent(keyword, value)) schema[keyword] = value;
      if (shape == KeywordShape::kAnnotation || shape == KeywordShape::kDefinitions) continue;
      absl::StatusOr<Json> read = Keyword(keyword, shape, value, place);
      if (!read.ok()) {
        RETURN_IF_ERROR(Tolerate(read.status()));
      } else if (shape == KeywordShape::kReference) {
        targets.push_back(*std::move(read));
      } else {
        schema[keyword] = *std::move(read);
      }
    }
    for (const Json& target : targets) {
      if (schema.contains("$ref")) {
        schema["allOf"].push_back({{"$ref", target}});
      } else {
        schema["$ref"] = target;
      }
    }
    Modernize(schema);
    DropIdleKeywords(schema);
    // What is in an unknown encoding cannot be read.
    if (given.contains("contentEncoding") && !schema.contains("contentEncoding")) {
      schema.erase("contentMediaType");
    }
    return schema;
  }

  absl::StatusOr<Json> Keyword(const std::string& keyword, KeywordShape shape, const Json& value,
                               const std::string& place) {
    if (keyword.starts_with("exclusive") && value.is_boolean()) return value;
    std::string_view wanted = Malformation(shape, value);
    if (wanted.empty() && keyword == "multipleOf" && value <= 0) wanted = "greater than 0";
    if (wanted.empty() && (keyword == "anyOf" || keyword == "oneOf") && value.empty()) {
      wanted = "a list that is not empty";
    }
    if (!wanted.empty()) return SchemaError(place, absl::StrCat(keyword, " must be ", wanted));
    if (keyword.starts_with("unevaluated")) document_.has_unevaluated = true;
    if (keyword == "pattern") {
      RETURN_IF_ERROR(AddPattern(keyword, value, place));
    }
    switch (shape) {
      case KeywordShape::kReference: {
        ASSIGN_OR_RETURN(const std::string target, references_.Resolve(keyword, value, place));
        Want(target);
        return Json(target);
      }
      case KeywordShape::kSchema:
        return Schema(value, ChildPointer(place, keyword));
      case KeywordShape::kSchemaList:
      case KeywordShape::kSchemaMap:
      case KeywordShape::kDependencies:
        return Subschemas(keyword, shape, value, place);
      default:
        return value;
    }
  }

  absl::StatusOr<Json> Subschemas(const std::string& keyword, KeywordShape shape, const Json& given,
                                  const std::string& place) {
    Json result(given.type());
    for (const auto& [key, child] : given.items()) {
      if (keyword == "patternProperties") {
        RETURN_IF_ERROR(AddPattern(keyword, key, place));
      }
      const std::string child_place = ChildPointer(ChildPointer(place, keyword), key);
      const bool lists_names = shape == KeywordShape::kDependencies && child.is_array();
      ASSIGN_OR_RETURN(Json schema, lists_names ? Schema({{"required", child}}, child_place)
                                                : Schema(child, child_place));
      if (result.is_array()) {
        result.push_back(std::move(schema));
      } else {
        result[key] = std::move(schema);
      }
    }
    return result;
  }

  absl::Status AddPattern(const std::string& keyword, const std::string& pattern,
                          const std::string& place) {
    if (document_.patterns.contains(pattern)) return absl::OkStatus();
    if (const absl::Status status = SchemaPattern::Compile(pattern).status(); !status.ok()) {
      return SchemaError(place,
                         absl::StrCat(keyword, " is not a regular expression: ", status.message()));
    }
    document_.patterns.insert(pattern);
    return absl::OkStatus();
  }

  const Draft draft_;
  const SchemaReferences references_;
  const SchemaDocument::Faults faults_;
  SchemaDocument document_;
  std::vector<std::string> wanted_;  // The places in the document that are still to be read.
};

}  // namespace

absl::StatusOr<SchemaDocument> SchemaDocument::Read(const Json& schema, Faults faults) {
  return SchemaReader(schema, faults).Read();
}

std::string SchemaDocument::Serialize() const {
  return Json{{"schemas", schemas}, {"patterns", patterns}, {"has_unevaluated", has_unevaluated}}
      .dump();
}

}  // namespace tandem
