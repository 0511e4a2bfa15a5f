#include "deploy/cli/records/record.h"

#include <nlohmann/json.hpp>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"

namespace tandem {
namespace {

Json NewRecord(const BatchItem& item, const Json& request) {
  return {{"tandem_record", kRecordVersion},
          {"id", item.id},
          {"custom_id", MemberOf(request, "custom_id")},
          {"line", item.line.number},
          {"response", nullptr},
          {"error", nullptr}};
}

}  // namespace

Json RecordOfProblem(const BatchItem& item) {
  Json record = NewRecord(item, ParseJson(item.line.text, "").value_or(Json()));
  record["error"] = {{"code", "invalid_line"}, {"message", item.problem}};
  return record;
}

Json RecordOfReply(const BatchItem& item, int status_code, Json body) {
  const Json request = *ParseJson(item.line.text, "");
  Json record = NewRecord(item, request);
  const Json& asked = MemberOf(request, "body");
  record["request"] = {{"method", "POST"}, {"url", MemberOf(request, "url")}, {"body", asked}};
  if (status_code == 200) {
    const Json& given_time = MemberOf(asked, "unix_time");
    record["seed"] = MemberOf(body, "seed");
    record["unix_time"] = given_time.is_null() ? MemberOf(body, "created") : given_time;
    record["fingerprint"] = MemberOf(body, "system_fingerprint");
  } else {
    const Json& error = MemberOf(body, "error");
    const Json& code = MemberOf(error, "code");
    record["error"] = {{"code", code.is_null() ? MemberOf(error, "type") : code},
                       {"message", MemberOf(error, "message")}};
  }
  record["response"] = {{"status_code", status_code}, {"request_id", item.id}};
  record["response"]["body"] = std::move(body);
  return record;
}

absl::StatusOr<Json> ParseRecord(std::string_view line, std::string_view what) {
  // A record holds its request two levels deeper than the request's own line did.
  ASSIGN_OR_RETURN(Json record, ParseJson(line, what, kMaxJsonDepth + 2));
  const Json& version = MemberOf(record, "tandem_record");
  if (version.is_number() && version > kRecordVersion) {
    return absl::UnimplementedError(absl::StrCat(what, " is a record of version ", OneLine(version),
                                                 "; this release reads up to ", kRecordVersion,
                                                 ", so use a later one"));
  }
  if (version != kRecordVersion || !MemberOf(record, "id").is_string()) {
    return absl::InvalidArgumentError(absl::StrCat(what, " is not a record of `tandem batch`"));
  }
  const Json& request = MemberOf(record, "request");
  const bool is_whole = MemberOf(request, "url").is_string() &&
                        MemberOf(request, "body").is_object() &&
                        MemberOf(record, "fingerprint").is_string() &&
                        MemberOf(ReplyOf(record), "choices").is_array();
  if (IsAnswer(record) && !is_whole) {
    return absl::InvalidArgumentError(absl::StrCat(
        what, " lacks its request.url, request.body, fingerprint or response.body.choices"));
  }
  return record;
}

// Anything that a reader might take for an answer counts as one.
bool IsAnswer(const Json& record) {
  return MemberOf(record, "error").is_null() || ReplyOf(record).contains("choices");
}

const Json& ReplyOf(const Json& record) { return MemberOf(MemberOf(record, "response"), "body"); }

std::string FingerprintOf(const Json& record) {
  return IsAnswer(record) ? MemberOf(record, "fingerprint").get<std::string>() : "";
}

Json BodyToRecord(Json body, const std::string& fingerprint) {
  for (const char* name : {"stream", "stream_options", "allow_other_class"}) body.erase(name);
  body["return_token_ids"] = true;
  const Json& own = MemberOf(body, "fingerprint");
  if (own.is_null() || (own.is_string() && own.get<std::string>().empty())) {
    body["fingerprint"] = fingerprint;
  }
  return body;
}

Json BodyToRepeat(const Json& record) {
  Json body = MemberOf(MemberOf(record, "request"), "body");
  // The record's fingerprint names the model, which another server may call otherwise.
  body.erase("model");
  body.erase("fingerprint");
  const Json& seed = MemberOf(body, "seed");
  if (seed.is_null() || (seed.is_number() && seed.get<double>() == -1)) {
    body["seed"] = MemberOf(record, "seed");
  }
  if (body.contains("messages") && MemberOf(body, "unix_time").is_null()) {
    body["unix_time"] = MemberOf(record, "unix_time");
  }
  Json predicted = Json::array();
  for (const Json& choice : MemberOf(ReplyOf(record), "choices")) {
    predicted.push_back(MemberOf(choice, "token_ids"));
  }
  body["predicted_token_ids"] = std::move(predicted);
  return BodyToRecord(std::move(body), FingerprintOf(record));
}

}  // namespace tandem
