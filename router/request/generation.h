#pragma once

#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "router/request/inference.h"
#include "router/request/job.h"

namespace tandem {

// The authoritative state of one running choice. It checks a worker's rows, draws and commits each
// token, and can open the sequence anew on any replica at any point. One thread at a time, but for
// the methods that say otherwise.
class Generation {
 public:
  Generation(Job job, const ServedModel& model, ResponseSink& sink);

  // These are thread-safe.
  // Whether so much output waits for the client that the worker gets no more credit.
  bool client_is_behind() const;
  // Whether a grammar or token rules make each token need a mask.
  bool masked() const { return job_.constrained != nullptr; }
  const std::string& required_fingerprint() const { return job_.required_fingerprint; }
  bool allows_other_class() const { return job_.allow_other_class; }
  std::span<const uint64_t> prompt_marks() const { return job_.prompt_marks; }
  uint64_t seed() const { return seed_; }
  // Fails, naming the limit, if the replica has no room for the request with so much output.
  absl::Status CheckFits(const v1::ReplicaInfo& replica, int output_length) const;

  // The last response has been sent.
  bool finished() const { return finished_; }
  // Whether its worker has stopped, or soon will, unless NextStep is called.
  bool short_of_credit() const;
  v1::Usage usage() const;
  void set_migrations(int migrations) { migrations_ = migrations; }
  // The next response names it, unless an earlier one has.
  void set_weight_version(const std::string& version) {
    if (std::exchange(weight_version_, version) != version) response_.set_weight_version(version);
  }

  // Goes on from the committed tokens on a replica that fits. If nothing is left to compute, it
  // finishes instead.
  std::optional<v1::OpenOrder> Open(const v1::ReplicaInfo& replica, const std::string& fingerprint);

  // Returns whether the worker's sequence is still in step. If not, it must be opened again.
  absl::StatusOr<bool> Consume(const v1::Report& report);
  // Finds the tokens that are allowed next, unless that is known or all are. It may take long.
  absl::Status ComputeMask();
  // The credit, the mask and the draft that the worker does not have yet.
  std::optional<v1::StepOrder> NextStep();

 private:
  const std::vector<TokenId>& output() const { return job_.sampler->state().output(); }
  int output_length() const { return static_cast<int>(output().size()); }
  int prompt_length() const { return static_cast<int>(job_.prompt.size()); }
  // The sampling state that the worker must have used for the next output row.
  const PolicyState& next_state() const;
  // The position, in prompt and output together, that the next row must have.
  int NextRow() const;
  int WantedCredit() const;
  void EnterClass(const std::string& fingerprint);

  absl::StatusOr<ProcessedRow> Check(const v1::Row& wire) const;
  absl::Status ScorePrompt(const ProcessedRow& row, const v1::Row& wire);
  absl::Status Rescore(const ProcessedRow& row);
  // Returns whether the worker drew the same token, and so is still in step.
  absl::StatusOr<bool> Commit(const ProcessedRow& row, const v1::Row& wire);
  // Raises the number of candidates, for a row that had too few.
  absl::Status AskForMoreCandidates(bool for_mask);
  absl::Status TakeExperts(const v1::Row& wire);
  void Describe(const Candidate& candidate, const ProcessedRow& row, v1::Token& token) const;
  void FinishIfNothingIsLeft();
  void Emit();

  Job job_;
  const ServedModel& model_;
  ResponseSink& sink_;
  const uint64_t seed_ = job_.first_response.seed();
  v1::GenerateResponse response_;  // Being filled.
  std::string fingerprint_;
  std::string weight_version_;
  bool has_rows_in_class_ = false;
  std::vector<std::string> earlier_fingerprints_;
  int next_scored_;                      // The next prompt position to get a log probability.
  int limit_ = 0;                        // On the output's length, with the current replica.
  int credit_ = 0;                       // The output length up to which the worker may run ahead.
  int candidates_ = kDefaultCandidates;  // For each row. Raised if they prove too few to draw from.
  std::vector<uint32_t> mask_;           // For the next token, once it is known.
  bool mask_sent_ = false;
  std::optional<uint32_t> cached_tokens_;
  int drafted_ = 0;
  int accepted_ = 0;
  int migrations_ = 0;
  bool finished_ = false;
};

}  // namespace tandem
