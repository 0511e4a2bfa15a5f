#include "deploy/cli/records/batch_input.h"

#include <nlohmann/json.hpp>
#include <utility>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "proto/model_files/weight_hashes.h"

namespace tandem {
namespace {

constexpr size_t kIdDigits = 32;
// A router takes messages of 32 MiB, and `verify` adds the answer's tokens.
constexpr size_t kMaxLineBytes = size_t{24} << 20;

std::string Spelt(const Json& value) {
  return value.is_null() ? "missing" : OneLine(value).substr(0, 200);
}

// Empty if there is none. The body's own fields are the server's to check.
std::string FindProblem(const Json& request) {
  if (!request.is_object()) return "the line must be a JSON object";
  const Json& custom_id = MemberOf(request, "custom_id");
  if (!custom_id.is_string() && !custom_id.is_number_integer()) {
    return absl::StrCat("custom_id is ", Spelt(custom_id), "; it must be a string");
  }
  const Json& method = MemberOf(request, "method");
  const bool is_post =
      method.is_string() && absl::EqualsIgnoreCase(method.get<std::string>(), "POST");
  if (!is_post && !method.is_null()) {
    return absl::StrCat("method is ", Spelt(method), "; it must be POST");
  }
  const Json& url = MemberOf(request, "url");
  if (url != "/v1/chat/completions" && url != "/v1/completions") {
    return absl::StrCat("url is ", Spelt(url),
                        "; it must be /v1/chat/completions or /v1/completions");
  }
  const Json& body = MemberOf(request, "body");
  if (!body.is_object()) return absl::StrCat("body is ", Spelt(body), "; it must be an object");
  return "";
}

}  // namespace

BatchItem BatchReader::Read(NumberedLine line) {
  BatchItem item;
  const absl::StatusOr<Json> request = ParseJson(line.text, "the line");
  item.problem = request.ok() ? FindProblem(*request) : request.status().message();
  saw_an_object_ |= request.ok() && request->is_object();
  const std::string content = request.ok() ? OneLine(*request) : line.text;
  if (item.problem.empty() && content.size() > kMaxLineBytes) {
    item.problem =
        absl::StrCat("the line has ", content.size(), " bytes; the limit is ", kMaxLineBytes);
  }

  const bool has_custom_id = request.ok() && request->contains("custom_id");
  const std::string name = has_custom_id ? OneLine(request->at("custom_id")) : content;
  Uses& uses = uses_.try_emplace(name, line.number).first->second;
  if (item.problem.empty() && uses.count > 0) {
    item.problem = absl::StrCat("line ", uses.first_line, " already has this custom_id");
  }
  // Records are found again by this id, so its making is part of their format.
  item.id = "batch_req_" + Sha256(absl::StrCat(uses.count++, " ", content)).substr(0, kIdDigits);
  item.line = std::move(line);
  return item;
}

}  // namespace tandem
