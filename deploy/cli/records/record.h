#pragma once

// The record of one request, as docs/batch.md describes it. Users store records, so every later
// release must read those of this version.

#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "deploy/cli/records/batch_input.h"

namespace tandem {

inline constexpr int kRecordVersion = 1;
// Every record that is written begins so.
inline constexpr std::string_view kRecordStart = R"({"tandem_record":)";

// The record of a line that was not sent.
Json RecordOfProblem(const BatchItem& item);
// The record of a line that the server has answered, well or with an error.
Json RecordOfReply(const BatchItem& item, int status_code, Json body);

// Fails with Unimplemented for a record of a later version, and with InvalidArgument for anything
// else that is no record. Errors begin with `what`.
absl::StatusOr<Json> ParseRecord(std::string_view line, std::string_view what);

// Whether it holds an answer, and not an error.
bool IsAnswer(const Json& record);
const Json& ReplyOf(const Json& record);
// Empty unless it is an answer.
std::string FingerprintOf(const Json& record);

// What to send for a request's `body`: whole, with token ids, and in the given numeric class.
Json BodyToRecord(Json body, const std::string& fingerprint);
// What to send to get the answer in `record` again, with its tokens as the prediction.
Json BodyToRepeat(const Json& record);

}  // namespace tandem
