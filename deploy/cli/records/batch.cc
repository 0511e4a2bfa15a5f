#include "deploy/cli/records/batch.h"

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
#include "deploy/cli/records/record_file.h"
#include "deploy/cli/records/sender.h"
#include "proto/fingerprint.h"

namespace tandem {
namespace {

OpenAiRequest RequestOf(const BatchItem& item, const std::string& fingerprint) {
  const Json line = *ParseJson(item.line.text, "");
  Json body = BodyToRecord(MemberOf(line, "body"), fingerprint);
  const bool in_our_class = MemberOf(body, "fingerprint") == fingerprint;
  return {item.id, MemberOf(line, "url"), std::move(body), in_our_class};
}

absl::StatusOr<std::vector<BatchItem>> ReadBatch(const std::string& path) {
  ASSIGN_OR_RETURN(std::vector<NumberedLine> lines, ReadJsonLines(path));
  if (lines.empty()) return absl::InvalidArgumentError(absl::StrCat(path, " has no requests"));
  BatchReader reader;
  std::vector<BatchItem> items;
  items.reserve(lines.size());
  for (NumberedLine& line : lines) items.push_back(reader.Read(std::move(line)));
  if (reader.saw_an_object()) return items;
  return absl::InvalidArgumentError(
      absl::StrCat(path, " must be UTF-8 with one JSON object on each line; in line ",
                   items[0].line.number, ", ", OneLine(items[0].problem)));
}

class Batch {
 public:
  Batch(const BatchOptions& options, std::vector<BatchItem> items)
      : options_(options), items_(std::move(items)) {
    for (const BatchItem& item : items_) has_record_[item.id] = false;
  }

  absl::Status Run() {
    ASSIGN_OR_RETURN(file_,
                     RecordFile::Open(options_.output, std::bind_front(&Batch::Recall, this)));
    if (done() > 0)
      std::cerr << absl::StrFormat("%d of %d lines were done before\n", done(), items_.size());
    std::vector<const BatchItem*> unsent;
    for (const BatchItem& item : items_) {
      if (has_record_[item.id]) continue;
      if (item.problem.empty()) {
        unsent.push_back(&item);
      } else {
        RETURN_IF_ERROR(Add(RecordOfProblem(item)));
      }
    }
    absl::Status status = unsent.empty() ? absl::OkStatus() : Send(unsent);
    status.Update(file_->Sync());
    Summarize();
    return status;
  }

 private:
  size_t done() const { return answers_ + errors_; }

  // Takes a record from an earlier run. The error of a line that has since been mended may stay.
  absl::Status Recall(const Json& record) {
    const auto found = has_record_.find(MemberOf(record, "id").get<std::string>());
    if (found == has_record_.end() && IsAnswer(record)) {
      return absl::FailedPreconditionError(
          absl::StrCat(options_.output, " answers a request, with the custom_id ",
                       OneLine(MemberOf(record, "custom_id")), ", that ", options_.input,
                       " does not have or has changed; give another --output"));
    }
    if (found == has_record_.end() || std::exchange(found->second, true)) return absl::OkStatus();
    const Json& asked = MemberOf(MemberOf(record, "request"), "body");
    if (fingerprint_.empty() && MemberOf(asked, "fingerprint").is_null())
      fingerprint_ = FingerprintWithoutAdapter(FingerprintOf(record));
    Count(record);
    return absl::OkStatus();
  }

  // A whole batch stays in one numeric class, over all its runs.
  absl::Status ChooseClass(ServerLink& link) {
    ASSIGN_OR_RETURN(const std::vector<std::string> served, AwaitFingerprints(link));
    if (fingerprint_.empty()) fingerprint_ = served[0];
    if (std::ranges::count(served, fingerprint_) > 0) return absl::OkStatus();
    return absl::FailedPreconditionError(absl::StrCat(
        options_.output, " was begun with another model or numeric class: this server has ",
        CompareFingerprints(fingerprint_, served[0]),
        "; use a server like the first, or another --output"));
  }

  absl::Status Send(const std::vector<const BatchItem*>& unsent) {
    ASSIGN_OR_RETURN(const auto link, ServerLink::Open(options_.server));
    RETURN_IF_ERROR(ChooseClass(*link));
    ProgressLine progress(done(), items_.size());
    const RequestList requests = {
        .count = unsent.size(),
        .make = [&](size_t index) { return RequestOf(*unsent[index], fingerprint_); },
        .on_reply =
            [&](size_t index, int status_code, Json body) {
              progress.Count(body);
              return Add(RecordOfReply(*unsent[index], status_code, std::move(body)));
            },
        .on_tick = [&] { progress.Tick(); }};
    return SendAll(*link, requests, options_.concurrency);
  }

  absl::Status Add(const Json& record) {
    RETURN_IF_ERROR(file_->Append(record));
    Count(record);
    return absl::OkStatus();
  }

  void Count(const Json& record) {
    if (IsAnswer(record)) {
      ++answers_;
    } else if (errors_++ == 0) {
      first_error_ = absl::StrCat("; line ", OneLine(MemberOf(record, "line")), " has ",
                                  OneLine(MemberOf(MemberOf(record, "error"), "message")));
    }
  }

  void Summarize() const {
    std::cerr << absl::StrFormat("%d answered, %d with an error%s\n", answers_, errors_,
                                 first_error_);
    if (done() < items_.size()) {
      std::cerr << absl::StrFormat("%d left; the same command goes on with them\n",
                                   items_.size() - done());
    }
  }

  const BatchOptions& options_;
  const std::vector<BatchItem> items_;
  std::map<std::string, bool> has_record_;  // From before this run, by id.
  std::unique_ptr<RecordFile> file_;
  std::string fingerprint_;
  size_t answers_ = 0;
  size_t errors_ = 0;
  std::string first_error_;
};

}  // namespace

absl::Status RunBatch(const BatchOptions& options) {
  ASSIGN_OR_RETURN(std::vector<BatchItem> items, ReadBatch(options.input));
  return Batch(options, std::move(items)).Run();
}

absl::Status PrintRecord(const ServerChoice& server, const Json& line) {
  const BatchItem item = BatchReader().Read({1, OneLine(line)});
  if (!item.problem.empty()) return absl::InvalidArgumentError(item.problem);
  const auto no_records = [](const Json& /*record*/) { return absl::OkStatus(); };
  ASSIGN_OR_RETURN(const auto out, RecordFile::Open("-", no_records));
  ASSIGN_OR_RETURN(const auto link, ServerLink::Open(server));
  ASSIGN_OR_RETURN(const std::vector<std::string> served, AwaitFingerprints(*link));
  const auto print = [&](size_t /*index*/, int status_code, Json body) -> absl::Status {
    const Json record = RecordOfReply(item, status_code, std::move(body));
    RETURN_IF_ERROR(out->Append(record));
    if (IsAnswer(record)) return absl::OkStatus();
    return absl::InvalidArgumentError(MemberOf(record, "error").value("message", ""));
  };
  return SendAll(*link, {1, [&](size_t /*index*/) { return RequestOf(item, served[0]); }, print},
                 /*concurrency=*/1);
}

}  // namespace tandem
