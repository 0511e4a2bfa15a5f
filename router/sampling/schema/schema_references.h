#pragma once

#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "proto/runtime/files.h"
#include "router/sampling/schema/schema_syntax.h"

namespace tandem {

// Finds where the references of one document lead, by its ids and anchors. Places are JSON pointers
// that begin with #. Nothing is ever fetched: a reference to another document is an error.
class SchemaReferences {
 public:
  // `root` must outlive this.
  SchemaReferences(const Json& root, Draft draft);

  // The place that `reference` leads to, as the value of `keyword` in the schema at `from`.
  absl::StatusOr<std::string> Resolve(std::string_view keyword, const std::string& reference,
                                      const std::string& from) const;

  // Null if there is nothing at `place`.
  const Json* Find(const std::string& place) const;

 private:
  void Index(const Json& schema, const std::string& place, std::string uri);
  // The URI of the innermost resource, a schema with an id, that holds `place`.
  const std::string& UriAt(std::string place) const;
  std::optional<std::string> Locate(const std::string& uri, const std::string& fragment) const;
  // Where a dynamic reference leads whose first target is `target`. Nothing if that varies.
  std::optional<std::string> DynamicTarget(const std::string& anchor,
                                           const std::string& target) const;

  const Json& root_;
  const Draft draft_;
  std::map<std::string, std::string> uri_by_place_;
  std::map<std::string, std::string> place_by_uri_;  // With a fragment for an anchor.
  // The places that have each $dynamicAnchor. Those with $recursiveAnchor have the empty name.
  std::map<std::string, std::vector<std::string>> dynamic_anchors_;
};

}  // namespace tandem
