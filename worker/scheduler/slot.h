#pragma once

#include <cstdint>
#include <memory>
#include <optional>

#include "absl/status/status.h"
#include "engine/engine.h"
#include "worker/scheduler/inbox.h"
#include "worker/scheduler/prefix_cache.h"
#include "worker/scheduler/sequence.h"

namespace tandem {

struct Tenant;

// A sequence's place in the scheduler.
struct Slot {
  SessionId session;
  uint64_t id;
  std::unique_ptr<Sequence> sequence;
  Tenant* tenant = nullptr;              // Null if it has no sequence.
  std::unique_ptr<SequenceState> state;  // Null while it waits.
  // Where the prompt leaves the cached ones. Others may well leave them there too, so if it has to
  // be computed again, a chunk ends just past it, which saves that boundary.
  int fork = 0;
  PrefixCache::Bookmark bookmark;
  // Rows of logits from sequence->next_row() on. They outlast their pass only while a mask is late.
  Tensor logits;
  std::unique_ptr<Buffer> parked_logits;
  int parked_capacity = 0;           // Rows.
  bool awaits_commit = false;        // Those rows verify a draft.
  uint64_t planned_in = 0;           // The last step that gave it a chunk.
  bool said_in_passes = false;       // What its router was last told.
  std::optional<v1::Report> report;  // Not sent yet.
  bool ended = false;                // It is forgotten at the end of the step.

  // For one that runs: the rows that the next pass could compute.
  int rows_wanted() const {
    return ended || logits.rows > 0 ? 0 : sequence->wanted_length() - state->length();
  }

  v1::Report& Report() {
    if (!report) report.emplace().set_sequence(id);
    return *report;
  }

  void Fail(const absl::Status& status) {
    v1::Failure& failure = *Report().mutable_failure();
    failure.set_code(status.raw_code());
    failure.set_message(status.message());
    ended = true;
  }
};

}  // namespace tandem
