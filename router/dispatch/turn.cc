#include "router/dispatch/turn.h"

#include <ctime>
#include <utility>

#include "absl/status/status_macros.h"

namespace tandem {
namespace {

// An ordinary grammar takes well under a millisecond for a token.
constexpr double kSlowTurnSeconds = 0.004;
constexpr double kWeightOfLastTurn = 0.25;  // In the moving average.

// Unlike wall time, this does not grow because the machine is busy with other work.
double ThreadCpuSeconds() {
  timespec time = {};
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
  return static_cast<double>(time.tv_sec) + 1e-9 * static_cast<double>(time.tv_nsec);
}

}  // namespace

Progress TurnRunner::progress() const {
  return {.usage = generation_.usage(),
          .short_of_credit = generation_.short_of_credit(),
          .slow = mean_cpu_seconds_ > kSlowTurnSeconds};
}

TurnResult TurnRunner::Run(const TurnInput& input) {
  const double start = generation_.masked() ? ThreadCpuSeconds() : 0;
  TurnResult result;
  generation_.set_migrations(input.migrations);
  const absl::Status status = Advance(input, result);
  if (!status.ok() || generation_.finished()) result.end = status;
  if (generation_.masked()) {
    const double seconds = ThreadCpuSeconds() - start;
    mean_cpu_seconds_ += kWeightOfLastTurn * (seconds - mean_cpu_seconds_);
  }
  result.progress = progress();
  return result;
}

absl::Status TurnRunner::Advance(const TurnInput& input, TurnResult& result) {
  for (const v1::Report& report : input.reports) {
    if (report.sequence() != sequence_) continue;
    ASSIGN_OR_RETURN(const bool in_step, generation_.Consume(report));
    if (generation_.finished()) return absl::OkStatus();
    if (!in_step) result.lost_sequence = std::exchange(sequence_, 0);
  }
  if (input.new_sequence) {
    Open(*input.new_sequence, result);
  } else if (sequence_ != 0) {
    RETURN_IF_ERROR(generation_.ComputeMask());
    if (std::optional<v1::StepOrder> step = generation_.NextStep()) {
      result.order.emplace().set_sequence(sequence_);
      *result.order->mutable_step() = *std::move(step);
    }
  }
  return absl::OkStatus();
}

void TurnRunner::Open(const NewSequence& sequence, TurnResult& result) {
  generation_.set_weight_version(sequence.weight_version);
  std::optional<v1::OpenOrder> open = generation_.Open(sequence.replica, sequence.fingerprint);
  if (!open) return;
  sequence_ = sequence.id;
  open->set_age_micros((clock_() - arrival_) / std::chrono::microseconds(1));
  open->set_tenant(tenant_);
  open->set_cache_salt(sequence.cache_salt);
  open->set_weights_hash(sequence.replica.weights_hash());
  open->set_adapter_hash(sequence.adapter_hash);
  open->set_suspect_group(sequence.suspect_group);
  open->set_alone_until(sequence.alone_until);
  result.order.emplace().set_sequence(sequence_);
  *result.order->mutable_open() = *std::move(open);
  // The first mask is computed while the worker reads the prompt.
  result.wants_turn = generation_.masked();
}

}  // namespace tandem
