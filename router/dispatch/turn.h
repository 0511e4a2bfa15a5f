#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "router/dispatch/clock.h"
#include "router/request/generation.h"

namespace tandem {

// A turn is one run of a call's own work: committing rows, making text, computing a mask, writing
// orders. The request chooses what that costs, so it runs on a pool's thread with no lock held. The
// dispatcher gathers a turn's input and applies its result, and gives a call one turn at a time.

// The dispatcher's part of the order that opens a sequence. The generation adds the rest.
struct NewSequence {
  uint64_t id = 0;
  v1::ReplicaInfo replica;
  std::string fingerprint;  // With the adapter's part.
  std::string weight_version;
  std::string adapter_hash;
  std::string cache_salt;
  uint64_t suspect_group = 0;
  int alone_until = 0;
};

struct TurnInput {
  std::vector<v1::Report> reports;  // All are older than `new_sequence`.
  std::optional<NewSequence> new_sequence;
  int migrations = 0;  // The call's total so far.
};

// What the dispatcher may know of a generation between its turns.
struct Progress {
  int output_length() const { return static_cast<int>(usage.completion_tokens()); }
  int length() const { return static_cast<int>(usage.prompt_tokens()) + output_length(); }

  v1::Usage usage;
  bool short_of_credit = false;
  bool slow = false;  // Its last few turns took much CPU time.
};

struct TurnResult {
  std::optional<absl::Status> end;
  uint64_t lost_sequence = 0;      // Unless 0, it was dropped or fell out of step.
  std::optional<v1::Order> order;  // Not to be sent if its sequence was closed meanwhile.
  bool wants_turn = false;
  Progress progress;
};

// Runs the turns of one call's generation. One thread at a time.
class TurnRunner {
 public:
  TurnRunner(Job job, const ServedModel& model, ResponseSink& sink, const DispatchClock& clock,
             DispatchTime arrival)
      : generation_(std::move(job), model, sink),
        tenant_(sink.caller().tenant),
        clock_(clock),
        arrival_(arrival) {}

  // During a turn, others may call only the methods that are marked thread-safe.
  const Generation& generation() const { return generation_; }
  Progress progress() const;

  TurnResult Run(const TurnInput& input);

 private:
  absl::Status Advance(const TurnInput& input, TurnResult& result);
  void Open(const NewSequence& sequence, TurnResult& result);

  Generation generation_;
  const std::string& tenant_;
  const DispatchClock& clock_;
  const DispatchTime arrival_;
  uint64_t sequence_ = 0;        // The one whose reports count; 0 is none.
  double mean_cpu_seconds_ = 0;  // Of the last few turns, if it has masks.
};

}  // namespace tandem
