#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "router/request/generation.h"

namespace tandem {

// A turn is one run of a call's own work: committing rows, making text, computing a mask, writing
// orders. The request chooses what that costs, so it runs on a pool's thread with no lock held. The
// dispatcher gathers a turn's input and applies its result, and gives a call one turn at a time.

// The order to open a sequence, less what only the generation knows.
struct NewSequence {
  uint64_t id = 0;
  v1::ReplicaInfo replica;
  std::string fingerprint;
  uint64_t suspect_group = 0;
  int alone_until = 0;
};

struct TurnInput {
  std::vector<v1::Report> reports;  // All are older than `new_sequence`.
  std::optional<NewSequence> new_sequence;
  int migrations = 0;  // So far.
};

// What the dispatcher may know of a generation between its turns.
struct Progress {
  int output_length() const { return static_cast<int>(usage.completion_tokens()); }
  int length() const { return static_cast<int>(usage.prompt_tokens()) + output_length(); }

  v1::Usage usage;
  bool short_of_credit = false;
  bool slow = false;  // Its last turns took much time.
};

struct TurnResult {
  std::optional<absl::Status> end;
  uint64_t lost_sequence = 0;      // It fell out of step, and must be opened again.
  std::optional<v1::Order> order;  // It is void if its sequence was closed meanwhile.
  bool wants_turn = false;
  Progress progress;
};

// A generation, and what one turn leaves for the next. One thread at a time.
class TurnRunner {
 public:
  TurnRunner(Job job, const ServedModel& model, ResponseSink& sink,
             Generation::Clock::time_point arrival)
      : generation_(std::move(job), model, sink, arrival), tenant_(sink.caller().tenant) {}

  // During a turn, others may call only the methods that are marked thread-safe.
  const Generation& generation() const { return generation_; }
  Progress progress() const;

  TurnResult Run(const TurnInput& input);

 private:
  absl::Status Advance(const TurnInput& input, TurnResult& result);
  void Open(const NewSequence& sequence, TurnResult& result);

  Generation generation_;
  const std::string& tenant_;
  uint64_t sequence_ = 0;        // The one whose reports count; 0 is none.
  double mean_cpu_seconds_ = 0;  // Of the last few turns, if it has masks.
};

}  // namespace tandem
