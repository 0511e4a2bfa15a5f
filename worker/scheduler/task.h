#pragma once

#include <cstdint>
#include <memory>
#include <optional>

#include "absl/status/status.h"
#include "engine/engine.h"
#include "worker/scheduler/inbox.h"
#include "worker/scheduler/prefix_cache.h"
#include "worker/scheduler/sequence.h"
#include "worker/scheduler/served_versions.h"

namespace tandem {

struct Tenant;

// A sequence and all that the scheduler keeps for it, from its router's order to open it until its
// last report has been sent.
struct Task {
  SessionId session = 0;
  uint64_t id = 0;
  std::unique_ptr<Sequence> sequence;    // Null if the order to open it was refused.
  Tenant* tenant = nullptr;              // Likewise.
  SharedAdapter adapter;                 // Null for the base model.
  std::unique_ptr<SequenceState> state;  // Null while it waits.
  // The length of the prefix that it shares with a cached prompt, if the cache could not resume
  // that far, and otherwise 0. Other requests are likely to share the same prefix. So a chunk ends
  // just past it, which makes the cache resumable there.
  int shared_prefix = 0;
  PrefixCache::Bookmark bookmark;

  // Rows of logits that have not been given to the backend to process. They lie in the engine's
  // buffer, or else in `parked_logits` if they must outlast the next pass.
  Tensor logits;
  std::unique_ptr<Buffer> parked_logits;
  int parked_capacity = 0;  // Rows.
  int rows_in_flight = 0;   // Given to the backend, and not collected yet. They come first.
  int last_job = 0;         // The place of the last of those among all that the backend was given.
  bool awaits_commit = false;  // The rows verify a draft.

  // Passes with its rows that have been started, and not finished: only with pipeline stages do any
  // outlast a step.
  int passes_in_flight = 0;
  bool awaits_logits = false;  // From the last of those.

  uint64_t planned_in = 0;           // The last step that gave it a chunk.
  bool said_in_passes = false;       // What its router was last told.
  std::optional<v1::Report> report;  // Not sent yet.
  bool ended = false;                // It is forgotten at the end of the step, or of its passes.

  // For one that runs: the rows that the next pass could compute.
  int rows_wanted() const {
    if (ended || awaits_logits || logits.rows > 0) return 0;
    return sequence->wanted_length() - state->length();
  }

  // For one that runs: whether it is past its prompt, and has credit for another token.
  bool decodes() const {
    if (ended || state->length() + 1 < sequence->tokens().size()) return false;
    return awaits_logits || logits.rows > 0 || rows_wanted() == 1;
  }

  v1::Report& Report() {
    if (!report) report.emplace().set_sequence(id);
    return *report;
  }

  // Its router may open it again.
  void Drop() {
    Report().set_dropped(true);
    ended = true;
  }

  void Fail(const absl::Status& status) {
    v1::Failure& failure = *Report().mutable_failure();
    failure.set_code(status.raw_code());
    failure.set_message(status.message());
    ended = true;
  }
};

}  // namespace tandem
