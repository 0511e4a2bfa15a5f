#include "deploy/cli/records/verify.h"

#include <algorithm>
#include <iostream>
#include <map>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "deploy/cli/records/difference.h"
#include "deploy/cli/records/progress_line.h"
#include "deploy/cli/records/record.h"
#include "deploy/cli/records/sender.h"

namespace tandem {
namespace {

using Lines = std::vector<const NumberedLine*>;

class Verification {
 public:
  explicit Verification(const VerifyOptions& options) : options_(options) {}

  absl::StatusOr<Verdict> Run() {
    ASSIGN_OR_RETURN(const std::vector<NumberedLine> lines, ReadJsonLines(options_.records));
    RETURN_IF_ERROR(SortByClass(lines));
    ASSIGN_OR_RETURN(const auto link, ServerLink::Open(options_.server));
    ASSIGN_OR_RETURN(const std::vector<std::string> served, AwaitFingerprints(*link));
    Lines answers;
    for (const auto& [fingerprint, of_class] : by_class_) {
      if (std::ranges::count(served, fingerprint) > 0) {
        answers.insert(answers.end(), of_class.begin(), of_class.end());
        continue;
      }
      of_other_class_ += of_class.size();
      std::cout << absl::StrFormat(
          "%d answers are of another model or numeric class: the server has %s\n", of_class.size(),
          CompareFingerprints(fingerprint, served[0]));
    }
    RETURN_IF_ERROR(Repeat(*link, answers));
    std::cout << absl::StrFormat(
                     "%d equal, %d different, %d of another class, %d recorded errors\n", equal_,
                     different_, of_other_class_, errors_)
              << std::flush;
    if (different_ > 0) return Verdict::kSomeDiffer;
    return of_other_class_ > 0 ? Verdict::kOtherClass : Verdict::kAllEqual;
  }

 private:
  // A damaged line among records counts as a difference.
  absl::Status SortByClass(const std::vector<NumberedLine>& lines) {
    std::vector<std::string> damage;
    for (const NumberedLine& line : lines) {
      const absl::StatusOr<Json> record =
          ParseRecord(line.text, absl::StrCat("line ", line.number));
      if (absl::IsUnimplemented(record.status())) return record.status();
      if (!record.ok()) {
        damage.push_back(OneLine(record.status().message()));
      } else if (IsAnswer(*record)) {
        by_class_[FingerprintOf(*record)].push_back(&line);
      } else {
        ++errors_;
      }
    }
    if (by_class_.empty()) {
      return absl::InvalidArgumentError(absl::StrCat(options_.records, " has no answer to verify",
                                                     damage.empty() ? "" : ": " + damage[0]));
    }
    for (const std::string& message : damage) std::cout << "damaged: " << message << '\n';
    different_ += damage.size();
    return absl::OkStatus();
  }

  absl::Status Repeat(ServerLink& link, const Lines& answers) {
    ProgressLine progress(0, answers.size());
    const auto record_at = [&](size_t index) { return *ParseRecord(answers[index]->text, ""); };
    const auto make = [&](size_t index) -> OpenAiRequest {
      const Json record = record_at(index);
      return {absl::StrCat("verify_", answers[index]->number),
              MemberOf(MemberOf(record, "request"), "url"), BodyToRepeat(record)};
    };
    const auto compare = [&](size_t index, int status_code, const Json& reply) {
      progress.Count(reply);
      const Json record = record_at(index);
      const Json& refusal = MemberOf(MemberOf(reply, "error"), "message");
      const std::optional<std::string> difference =
          status_code == 200 ? FindDifference(record, reply)
                             : "the server refuses it: " + OneLine(refusal);
      ++(difference ? different_ : equal_);
      if (difference) {
        progress.Erase();
        std::cout << absl::StrFormat("%s (line %d) differs: %s\n",
                                     OneLine(MemberOf(record, "custom_id")), answers[index]->number,
                                     *difference)
                  << std::flush;
      }
      return absl::OkStatus();
    };
    return SendAll(link, {answers.size(), make, compare, [&] { progress.Tick(); }},
                   options_.concurrency);
  }

  const VerifyOptions& options_;
  std::map<std::string, Lines> by_class_;  // The answers, by fingerprint.
  size_t equal_ = 0;
  size_t different_ = 0;
  size_t of_other_class_ = 0;
  size_t errors_ = 0;
};

}  // namespace

absl::StatusOr<Verdict> Verify(const VerifyOptions& options) { return Verification(options).Run(); }

}  // namespace tandem
