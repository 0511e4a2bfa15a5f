#pragma once

#include <chrono>
#include <memory>
#include <optional>
#include <vector>

#include "router/request/drafting/drafter.h"
#include "router/sampling/constrained_sampler.h"
#include "tandem/v1/worker.pb.h"

namespace tandem {

// Keeps a worker supplied with the best of a request's drafts. The worker never asks: it runs on,
// and uses whatever part of its last draft is still ahead of it and right so far.
class DraftFeed {
 public:
  bool empty() const { return drafters_.empty(); }
  void Add(std::shared_ptr<Drafter> drafter) { drafters_.push_back(std::move(drafter)); }
  // For a new sequence, which has no draft.
  void Restart() { sent_.Clear(); }
  void CountAccepted() {
    if (source_ != nullptr) source_->CountAccepted();
  }

  // A draft that the worker should have, unless its last one is as good. `constrained` is the
  // sampler, if that has a grammar.
  std::optional<v1::Draft> Next(const Sampler& sampler, const ConstrainedSampler* constrained,
                                int limit);
  // Whether, at the last Next, a drafter had more tokens coming, and none has been slow before.
  bool worth_waiting() const { return waiting_since_ && !slow_; }

 private:
  using Clock = std::chrono::steady_clock;

  bool AddsNothing(const Proposal& proposal, const std::vector<TokenId>& output) const;
  void NoteWait(bool waiting);

  std::vector<std::shared_ptr<Drafter>> drafters_;
  v1::Draft sent_;             // The last draft, before the grammar shortened it.
  Drafter* source_ = nullptr;  // Who proposed it.
  std::optional<Clock::time_point> waiting_since_;
  bool slow_ = false;
};

}  // namespace tandem
