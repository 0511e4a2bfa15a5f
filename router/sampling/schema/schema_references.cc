#include "router/sampling/schema/schema_references.h"

#include <algorithm>
#include <boost/url/parse.hpp>
#include <boost/url/url.hpp>
#include <nlohmann/json.hpp>
#include <utility>

#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"

namespace tandem {
namespace {

constexpr std::string_view kUriOfRoot = "schema:/root";  // For a root that has no id.

std::string PercentDecoded(std::string_view text) {
  std::string decoded;
  for (size_t i = 0; i < text.size(); ++i) {
    std::string byte;
    if (text[i] == '%' && absl::HexStringToBytes(text.substr(i + 1, 2), &byte)) {
      decoded += byte;
      i += 2;
    } else {
      decoded += text[i];
    }
  }
  return decoded;
}

// The absolute URI that `reference` names from `base`, and its fragment. The fragment is kept from
// the parser, since generators leave characters such as < and spaces in it.
std::pair<std::string, std::string> JoinUri(const std::string& base, std::string_view reference) {
  const std::pair<std::string, std::string_view> parts =
      absl::StrSplit(reference, absl::MaxSplits('#', 1));
  std::string fragment = PercentDecoded(parts.second);
  if (parts.first.empty()) return {base, std::move(fragment)};
  const auto from = boost::urls::parse_uri(base);
  const auto relative = boost::urls::parse_uri_reference(parts.first);
  boost::urls::url joined;
  const bool is_uri = from && relative && boost::urls::resolve(*from, *relative, joined);
  return {is_uri ? std::string(joined.buffer()) : parts.first, std::move(fragment)};
}

const std::string* StringAt(const Json& schema, const char* keyword) {
  const auto found = schema.find(keyword);
  return found == schema.end() ? nullptr : found->get_ptr<const std::string*>();
}

}  // namespace

SchemaReferences::SchemaReferences(const Json& root, Draft draft) : root_(root), draft_(draft) {
  const std::string uri(kUriOfRoot);
  uri_by_place_["#"] = uri;
  place_by_uri_[uri] = "#";
  Index(root, "#", uri);
}

void SchemaReferences::Index(const Json& schema, const std::string& place, std::string uri) {
  if (!schema.is_object()) return;
  const std::string* id = StringAt(schema, draft_ <= Draft::k4 ? "id" : "$id");
  const bool id_is_ignored = draft_ < Draft::k2019OrLater && schema.contains("$ref");
  if (id != nullptr && (!id_is_ignored || place == "#")) {
    const auto [own_uri, anchor] = JoinUri(uri, *id);
    if (own_uri != uri) {
      uri = uri_by_place_[place] = own_uri;
      place_by_uri_.emplace(uri, place);
    }
    if (!anchor.empty()) place_by_uri_.emplace(absl::StrCat(uri, "#", anchor), place);
  }
  if (const std::string* anchor = StringAt(schema, "$anchor")) {
    place_by_uri_.emplace(absl::StrCat(uri, "#", *anchor), place);
  }
  if (const std::string* anchor = StringAt(schema, "$dynamicAnchor")) {
    place_by_uri_.emplace(absl::StrCat(uri, "#", *anchor), place);
    dynamic_anchors_[*anchor].push_back(place);
  }
  if (schema.value("$recursiveAnchor", Json()) == true) dynamic_anchors_[""].push_back(place);

  for (const auto& [keyword, value] : schema.items()) {
    using enum KeywordShape;
    const KeywordShape shape = ShapeOf(keyword, value);
    if (shape == kSchema) {
      Index(value, ChildPointer(place, keyword), uri);
    } else if (shape == kSchemaList || shape == kSchemaMap || shape == kDefinitions ||
               shape == kDependencies) {
      for (const auto& [key, child] : value.items()) {
        Index(child, ChildPointer(ChildPointer(place, keyword), key), uri);
      }
    }
  }
}

const std::string& SchemaReferences::UriAt(std::string place) const {
  while (!uri_by_place_.contains(place)) place.resize(place.rfind('/'));
  return uri_by_place_.at(place);
}

const Json* SchemaReferences::Find(const std::string& place) const {
  try {
    return &root_.at(Json::json_pointer(place.substr(1)));
  } catch (const Json::exception&) {
    return nullptr;
  }
}

std::optional<std::string> SchemaReferences::Locate(const std::string& uri,
                                                    const std::string& fragment) const {
  const bool is_pointer = fragment.empty() || fragment[0] == '/';
  if (is_pointer && place_by_uri_.contains(uri)) {
    std::string place = place_by_uri_.at(uri) + fragment;
    if (Find(place) != nullptr) return place;
  }
  const auto anchored = place_by_uri_.find(absl::StrCat(uri, "#", fragment));
  if (anchored == place_by_uri_.end()) return std::nullopt;
  return anchored->second;
}

std::optional<std::string> SchemaReferences::DynamicTarget(const std::string& anchor,
                                                           const std::string& target) const {
  const auto found = dynamic_anchors_.find(anchor);
  if (found == dynamic_anchors_.end()) return target;
  const std::vector<std::string>& places = found->second;
  if (places.size() == 1 || std::ranges::count(places, target) == 0) return target;
  // The outermost resource with the anchor wins, and every path starts in the root's.
  for (const std::string& place : places) {
    if (UriAt(place) == UriAt("#")) return place;
  }
  return std::nullopt;
}

absl::StatusOr<std::string> SchemaReferences::Resolve(std::string_view keyword,
                                                      const std::string& reference,
                                                      const std::string& from) const {
  const auto refuse = [&](std::string_view why) {
    return SchemaError(from, absl::StrCat(keyword, " ", reference, " ", why));
  };
  const auto [uri, fragment] = JoinUri(UriAt(from), reference);
  if (!place_by_uri_.contains(uri)) {
    return refuse("is in another document, and none is fetched; copy it into $defs");
  }
  std::optional<std::string> target = Locate(uri, fragment);
  // Some generators give each subschema an id, and still point from the root.
  if (!target && reference.starts_with('#')) target = Locate(UriAt("#"), fragment);
  if (!target) return refuse("points to nothing");
  if (keyword != "$ref") target = DynamicTarget(fragment, *target);
  if (!target) return refuse("has a target that depends on the path to it; use $ref");
  return *std::move(target);
}

}  // namespace tandem
