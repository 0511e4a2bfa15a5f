// Reading schemas and checking values. grammar/test_random_schemas.py compares with another
// validator.

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <string>
#include <vector>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "router/sampling/schema/output_schemas.h"
#include "router/sampling/schema/schema_document.h"

namespace tandem {
namespace {

using ::testing::HasSubstr;
using Faults = SchemaDocument::Faults;

// The message of the error that reading `schema` or checking `text` gives. Empty if there is none.
std::string Verdict(const std::string& schema, const std::string& text,
                    Faults faults = Faults::kRefuse) {
  const auto check = [&]() -> absl::Status {
    ASSIGN_OR_RETURN(const auto document, SchemaDocument::Read(Json::parse(schema), faults));
    ASSIGN_OR_RETURN(const auto schemas, OutputSchemas::Load({{"", document.Serialize()}}));
    StepBudget budget;
    return schemas.Check("", text, budget);
  };
  return std::string(check().message());
}

struct Verdicts {
  std::string schema;
  std::vector<std::string> valid, invalid;
};

void Expect(const std::vector<Verdicts>& cases) {
  for (const auto& [schema, valid, invalid] : cases) {
    for (const std::string& text : valid) EXPECT_EQ(Verdict(schema, text), "") << schema << text;
    for (const std::string& text : invalid) {
      EXPECT_THAT(Verdict(schema, text), HasSubstr("output breaks")) << schema << text;
    }
  }
}

TEST(SchemaCheck, NamesTheKeywordAndThePlace) {
  EXPECT_THAT(Verdict(R"({"properties": {"a/b": {"items": {"uniqueItems": true}}}})",
                      R"({"a/b": [[], [1, 1.0]]})"),
              testing::StartsWith(
                  R"(json_schema: the model's output breaks uniqueItems (true) at "/a~1b/1". )"));
  EXPECT_THAT(Verdict(R"({"required": ["a", "b"]})", R"({"a": 1})"),
              HasSubstr(R"(required ("b") at the top level)"));
  EXPECT_THAT(Verdict(R"({"additionalProperties": false})", R"({"é\n": 1})"),
              HasSubstr(R"(additionalProperties at "/\u00e9\n")"));
  const std::string long_key = absl::StrCat("{\"", std::string(9000, 'k'), "\": 1}");
  EXPECT_LT(Verdict(R"({"propertyNames": {"maxLength": 1}})", long_key).size(), 500);
}

TEST(SchemaCheck, ReadsEachDraft) {
  const auto draft = [](std::string_view number, std::string_view rest) {
    return absl::StrCat(R"({"$schema": "http://json-schema.org/draft-)", number, R"(/schema#", )",
                        rest, "}");
  };
  const std::string beside = R"("$ref": "#/definitions/a", "maximum": 1, "definitions": {"a": {}})";
  const std::string content =
      R"("contentEncoding": "base64", "contentMediaType": "application/json")";
  Expect({
      {draft("04", R"("minimum": 1, "exclusiveMinimum": true)"), {"2"}, {"1"}},
      {draft("04", R"("maximum": 1, "exclusiveMaximum": false)"), {"1"}, {"2"}},
      {draft("04",
             R"("items": {"$ref": "#n"}, "definitions": {"a": {"id": "#n", "type": "null"}})"),
       {"[null]"},
       {"[1]"}},
      {draft("07", beside), {"2"}, {}},
      {"{" + beside + "}", {"1"}, {"2"}},
      {draft("07", content), {R"("e30=")"}, {R"("ew==")", R"("%")"}},
      {"{" + content + "}", {R"("%")"}, {}},
      {R"({"items": [{"const": 1}], "additionalItems": false})", {"[1]"}, {"[2]", "[1, 1]"}},
      {R"({"items": {}, "additionalItems": false})", {"[1, 1]"}, {}},
      {R"({"id": 7, "self": {"type": 1}, "enum": null, "format": "colour"})", {R"("a")"}, {}},
  });
  EXPECT_THAT(Verdict(draft("03", R"("divisibleBy": 2)"), "1"), HasSubstr("draft 3"));
}

TEST(SchemaCheck, FollowsReferencesWithinTheDocumentOnly) {
  Expect({
      {R"({"$id": "urn:a:root", "$ref": "urn:a:b#n",
           "$defs": {"b": {"$id": "urn:a:b", "$defs": {"c": {"$anchor": "n", "type": "null"}}}}})",
       {"null"},
       {"1"}},
      {R"({"$id": "x:/a/b", "$ref": "../c", "$defs": {"c": {"$id": "/c", "type": "null"}}})",
       {"null"},
       {"1"}},
      {R"({"$ref": "#/parts/Map<a, b>", "parts": {"Map<a, b>": {"type": "null"}}})",
       {"null"},
       {"1"}},
      {R"({"$dynamicAnchor": "t", "maxItems": 1, "$ref": "list",
           "$defs": {"l": {"$id": "list", "$dynamicAnchor": "t", "items": {"$dynamicRef": "#t"}}}})",
       {"[[1]]"},
       {"[[1, 2]]"}},
  });
  EXPECT_THAT(Verdict(R"({"not": {"$ref": "other.json"}})", "1"),
              HasSubstr("other.json is in another document, and none is fetched; copy it into "
                        "$defs (at #/not)"));
}

TEST(SchemaCheck, RefusesOrLeavesOutWhatIsMalformed) {
  for (const auto& [schema, error] :
       {std::pair{R"({"properties": {"a": {"required": true}}})",
                  "required must be a list of strings (at #/properties/a)"},
        {R"({"type": "dict"})", "type must be"},
        {R"({"multipleOf": 0})", "multipleOf must be greater than 0"},
        {R"({"pattern": "("})", "pattern is not a regular expression"},
        {R"({"patternProperties": {"(": {}}})", "patternProperties is not a regular expression"},
        {R"({"allOf": [1]})", "an object or a boolean (at #/allOf/0)"},
        {R"({"$ref": "#/none"})", "points to nothing"}}) {
    EXPECT_THAT(Verdict(schema, "1"), HasSubstr(error));
    EXPECT_EQ(Verdict(schema, "1", Faults::kLeaveOut), "");
  }
}

TEST(SchemaCheck, TakesNumbersAsTheyAreWritten) {
  Expect({
      {R"({"multipleOf": 0.01})", {"19.99", "0.07", "-3", "0", "1e300"}, {"0.001", "19.991"}},
      {R"({"multipleOf": 3})", {"9007199254740993", "3e20"}, {"9007199254740992", "1e20", "1.5"}},
      {R"({"maximum": 9007199254740992})", {"9007199254740992"}, {"9007199254740993"}},
      {R"({"uniqueItems": true})",
       {"[1, true, [1], \"1\"]"},
       {R"([{"a":1,"b":2}, 0, {"b":2,"a":1.0}])"}},
  });
}

TEST(SchemaCheck, ReadsPatternsAsEcmaScriptDoes) {
  Expect({
      {R"({"pattern": "^a$"})", {R"("a")"}, {R"("a\n")"}},
      {R"({"pattern": "^\\s.\\d$"})", {R"("\u00a0é1")"}, {R"(" \r1")", R"(" a٣")"}},
      {R"({"pattern": "^[\\w-.[]+[^\\S]$"})", {R"("a-.[ ")"}, {R"("a/ ")", R"("aa")"}},
      {R"({"pattern": "^(?!0)(\\p{L}|\\d)\\1$"})", {R"("éé")"}, {R"("00")", R"("ab")"}},
  });
}

TEST(SchemaCheck, KnowsTheFormats) {
  const std::vector<Verdicts> formats = {
      {"date", {"2024-02-29"}, {"2023-02-29", "2024-13-01", "2024-1-01"}},
      {"time", {"23:59:60Z", "00:59:60.5+01:00"}, {"12:00:60Z", "12:00:00"}},
      {"date-time", {"2024-01-01t00:00:00z"}, {"2024-01-01 00:00:00Z", "2024-01-01"}},
      {"duration", {"P1Y2MT3H", "P2W"}, {"P", "PT", "P1H"}},
      {"email", {"a.b+c@d.ef", R"("a b"@[IPv6:::1])"}, {"a..b@c.de", "a@", "é@a.bc"}},
      {"idn-email", {"é@ü.bc"}, {"é"}},
      {"hostname", {"a-b.c"}, {"-a", "a_b", std::string(64, 'a')}},
      {"ipv4", {"1.2.3.4"}, {"1.2.3.256", "1.2.3"}},
      {"ipv6", {"::1"}, {":::1", "1.2.3.4"}},
      {"uri", {"urn:a:b"}, {"/a", "a:b c"}},
      {"uri-reference", {"../a#b"}, {"a b"}},
      {"iri", {"a:é"}, {"é"}},
      {"uri-template", {"/a{?b,c:3}"}, {"/a{b"}},
      {"json-pointer", {"", "/a~0/"}, {"a", "/~"}},
      {"relative-json-pointer", {"0#", "12/a"}, {"01", "/a"}},
      {"regex", {"^[(?]a+$"}, {"(", "(?i)a"}},
      {"uuid", {"0123ABCD-0123-0123-0123-0123456789ab"}, {"0123abcd"}},
  };
  for (auto [format, valid, invalid] : formats) {
    for (std::string& text : valid) text = Json(text).dump();
    for (std::string& text : invalid) text = Json(text).dump();
    Expect({{Json{{"format", format}}.dump(), valid, invalid}});
  }
}

TEST(SchemaCheck, GivesUpOnWhatIsTooCostly) {
  std::string doubling = R"({"$ref": "#/$defs/0", "$defs": {"60": {})";
  for (int i = 0; i < 60; ++i) {
    const std::string next = absl::StrFormat(R"({"$ref": "#/$defs/%d"})", i + 1);
    absl::StrAppendFormat(&doubling, R"(, "%d": {"allOf": [%s, %s]})", i, next, next);
  }
  std::string properties;
  for (int i = 0; i < 5000; ++i) properties += "\\p{Nd}";
  const auto letters = [](int count) { return Json(std::string(count, 'a') + "!").dump(); };
  for (const auto& [schema, text] :
       {std::pair<std::string, std::string>{doubling + "}}", "1"},
        {R"({"not": {"$ref": "#"}})", "1"},
        {R"({"pattern": "^(a+)+$"})", letters(60)},
        // Running out under `not` must not read as a failure to match, and so as success.
        {R"({"not": {"pattern": "^(a+)+$"}})", letters(60)},
        {R"({"pattern": "[a-z]*[0-9]"})", letters(100'000)},
        {Json{{"pattern", "^[^" + properties + "]*$"}}.dump(), letters(100'000)},
        {R"({"pattern": "^(a|b)*!"})", letters(1'000'000)}}) {
    EXPECT_THAT(Verdict(schema, text), HasSubstr("too costly to check")) << schema;
  }
}

TEST(SchemaCheck, AffordsLongOutputsAndDeepChoices) {
  std::vector<std::string> rows;
  rows.reserve(10'000);
  for (int i = 0; i < 10'000; ++i) rows.push_back(absl::StrFormat(R"({"id": "row-%d"})", i));
  EXPECT_EQ(
      Verdict(
          R"({"uniqueItems": true, "items": {"properties": {"id": {"pattern": "^row-\\d+$"}}}})",
          absl::StrCat("[", absl::StrJoin(rows, ","), "]")),
      "");
  // Both branches descend before their last property tells them apart.
  std::string tree = R"({"z": 1})";
  for (int depth = 0; depth < 100; ++depth) tree = absl::StrCat(R"({"z": 1, "a": )", tree, "}");
  EXPECT_EQ(Verdict(R"({"oneOf": [{"properties": {"a": {"$ref": "#"}, "z": {"const": 1}}},
                                  {"properties": {"a": {"$ref": "#"}, "z": {"const": 2}}}]})",
                    tree),
            "");
}

}  // namespace
}  // namespace tandem
