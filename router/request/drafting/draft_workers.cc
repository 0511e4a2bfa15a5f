#include "router/request/drafting/draft_workers.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"
#include "proto/wire.h"

namespace tandem {
namespace {

constexpr int kBlockTokens = 6;  // Drafted at a time.
// What a drafted token costs, as a share of what a token of the target model costs.
constexpr double kTokenCost = 0.1;
// Added to the balance for each committed token, so that drafts that did not pay are tried again.
constexpr double kAllowance = 0.0005;
constexpr double kMaxBalance = 16;
// A request drafts nothing for this many tokens after a draft worker has dropped or refused it.
constexpr int kPauseTokens = 64;

// The longest sequence that the worker would take now.
int MostTokens(const Replica& worker) {
  if (!worker.takes_new_work()) return 0;
  return std::min(worker.info->context_length(), worker.info->cache_tokens());
}

}  // namespace

class DraftWorkers::ModelDrafter : public Drafter {
 public:
  ModelDrafter(DraftWorkers& pool, std::span<const TokenId> prompt, std::string tenant, bool always,
               std::function<void()> on_tokens)
      : pool_(pool),
        prompt_(prompt),
        tenant_(std::move(tenant)),
        always_(always),
        on_tokens_(std::move(on_tokens)) {}
  ModelDrafter(const ModelDrafter&) = delete;
  ModelDrafter& operator=(const ModelDrafter&) = delete;
  ~ModelDrafter() override {
    const MutexLock lock(pool_.mutex_);
    Close();
  }

  Proposal Propose(const Sampler& sampler, int limit) override {
    const std::vector<TokenId>& output = sampler.state().output();
    const int length = output.size();
    const MutexLock lock(pool_.mutex_);
    Earn(kAllowance * (length - length_));
    length_ = length;
    // The next block is drafted while this one is verified, and kept if the guess holds.
    const bool drafts_ahead = sampler.supports_exact_optimistic_promotion();
    if (worker_ != nullptr && !IsInStep(output)) Close();
    if (worker_ != nullptr && !drafts_ahead && length >= credit_) Close();
    if (worker_ == nullptr && length >= paused_until_) Open(sampler.state(), limit);
    if (worker_ == nullptr) return {};
    if (drafts_ahead) GrantCredit(length + 2 * kBlockTokens);

    const int known = std::min<int>(length - first_, tokens_.size());
    Proposal proposal = {.tokens = {tokens_.begin() + known, tokens_.end()}, .matched = known};
    proposal.more_coming = first_ + std::ssize(tokens_) < std::min(credit_, length + kBlockTokens);
    return proposal;
  }

  void CountAccepted() override {
    const MutexLock lock(pool_.mutex_);
    Earn(1);
  }

  // The pool's mutex must be held for these two.
  void OnReport(const v1::Report& report) {
    pool_.mutex_.AssumeHeld();
    for (const v1::Row& row : report.rows()) {
      if (row.candidates().empty() || row.candidates(0).id() >= pool_.vocab_size_) continue;
      tokens_.push_back(static_cast<TokenId>(row.candidates(0).id()));
    }
    if (report.dropped() || report.has_failure()) {
      Close();
      paused_until_ = length_ + kPauseTokens;
    }
    on_tokens_();
  }

  void Close() {
    pool_.mutex_.AssumeHeld();
    if (worker_ == nullptr) return;
    std::exchange(worker_, nullptr)->Close(sequence_);
    pool_.drafters_.erase(sequence_);
  }

 private:
  // Whether the drafted tokens agree with the output, and are less than two blocks behind it.
  bool IsInStep(const std::vector<TokenId>& output) ABSL_EXCLUSIVE_LOCKS_REQUIRED(pool_.mutex_) {
    for (; checked_ < tokens_.size() && first_ + checked_ < output.size(); ++checked_) {
      if (tokens_[checked_] != output[first_ + checked_]) return false;
    }
    return first_ + checked_ + 2 * kBlockTokens > output.size();
  }

  void Earn(double tokens) ABSL_EXCLUSIVE_LOCKS_REQUIRED(pool_.mutex_) {
    if (!always_) pool_.balance_ = std::min(pool_.balance_ + tokens, kMaxBalance);
  }

  bool Spend(int tokens) ABSL_EXCLUSIVE_LOCKS_REQUIRED(pool_.mutex_) {
    if (!always_ && pool_.balance_ < 0) return false;
    Earn(-kTokenCost * tokens);
    return true;
  }

  // Prefers the worker that it last used, which has its prefix cached, and else the least busy.
  Replica* Choose(int length) ABSL_EXCLUSIVE_LOCKS_REQUIRED(pool_.mutex_) {
    Replica* best = nullptr;
    for (Replica& worker : pool_.workers_.all()) {
      if (MostTokens(worker) <= length) continue;
      if (worker.address == last_address_) return &worker;
      if (best == nullptr || worker.load() < best->load()) best = &worker;
    }
    return best;
  }

  // The order is as large as the prompt, so the mutex is released while it is written.
  void Open(const PolicyState& state, int limit) ABSL_EXCLUSIVE_LOCKS_REQUIRED(pool_.mutex_) {
    first_ = state.output().size();
    if (first_ + 1 >= limit) return;
    Replica* chosen = Choose(first_ + std::ssize(prompt_));
    if (chosen == nullptr || !Spend(kBlockTokens)) return;
    worker_ = chosen;
    last_address_ = chosen->address;
    tokens_.clear();
    checked_ = 0;
    limit_ = std::min<int>(limit, MostTokens(*worker_) - prompt_.size());
    credit_ = std::min(limit_, first_ + kBlockTokens);
    sequence_ = ++pool_.last_sequence_;
    worker_->owners[sequence_] = sequence_;
    pool_.drafters_[sequence_] = this;
    v1::Order order;
    v1::OpenOrder& open = *order.mutable_open();
    pool_.mutex_.unlock();
    open = Opening(prompt_, state.output(), state);
    pool_.mutex_.lock();
    if (worker_ == nullptr) return;  // It was lost meanwhile.
    open.set_tenant(tenant_);
    open.set_max_tokens(limit_);
    open.mutable_step()->set_credit(credit_);
    worker_->Send(sequence_, std::move(order));
  }

  void GrantCredit(int credit) ABSL_EXCLUSIVE_LOCKS_REQUIRED(pool_.mutex_) {
    credit = std::min(credit, limit_);
    if (credit <= credit_ || !Spend(credit - credit_)) return;
    credit_ = credit;
    v1::Order order;
    order.mutable_step()->set_credit(credit_);
    worker_->Send(sequence_, std::move(order));
  }

  DraftWorkers& pool_;
  const std::span<const TokenId> prompt_;
  const std::string tenant_;
  const bool always_;
  const std::function<void()> on_tokens_;
  Replica* worker_ ABSL_GUARDED_BY(pool_.mutex_) = nullptr;  // Null while it has no sequence.
  std::string last_address_ ABSL_GUARDED_BY(pool_.mutex_);
  uint64_t sequence_ ABSL_GUARDED_BY(pool_.mutex_) = 0;
  std::vector<TokenId> tokens_ ABSL_GUARDED_BY(pool_.mutex_);  // What that sequence has drafted.
  int first_ ABSL_GUARDED_BY(pool_.mutex_) = 0;    // The output index of the first of them.
  int checked_ ABSL_GUARDED_BY(pool_.mutex_) = 0;  // How many of them are known to be right.
  // These four are lengths of the output.
  int credit_ ABSL_GUARDED_BY(pool_.mutex_) = 0;  // The worker may draft up to here.
  int limit_ ABSL_GUARDED_BY(pool_.mutex_) = 0;
  int length_ ABSL_GUARDED_BY(pool_.mutex_) = 0;  // At the last call of Propose.
  int paused_until_ ABSL_GUARDED_BY(pool_.mutex_) = 0;
};

DraftWorkers::DraftWorkers(const std::vector<std::string>& targets, LinkFactory new_link,
                           std::chrono::seconds timeout, int vocab_size)
    : vocab_size_(vocab_size),
      balance_(kMaxBalance),
      workers_(targets, std::move(new_link), timeout, mutex_,
               {.admit = std::bind_front(&DraftWorkers::Admit, this),
                .on_change = std::bind_front(&DraftWorkers::CloseAllOn, this),
                .on_report = std::bind_front(&DraftWorkers::OnReport, this),
                .on_lost = [this](Replica& worker, bool /*died*/) {
                  mutex_.AssumeHeld();
                  CloseAllOn(worker);
                }}) {}

std::shared_ptr<Drafter> DraftWorkers::NewDrafter(std::span<const TokenId> prompt,
                                                  std::string tenant, bool always,
                                                  std::function<void()> on_tokens) {
  return std::make_shared<ModelDrafter>(*this, prompt, std::move(tenant), always,
                                        std::move(on_tokens));
}

absl::Status DraftWorkers::Admit(const v1::ReplicaInfo& info) {
  if (info.vocab_size() != vocab_size_) {
    return absl::FailedPreconditionError(absl::StrCat("as a draft worker, its vocab_size is ",
                                                      info.vocab_size(), "; the target's is ",
                                                      vocab_size_));
  }
  return gate_.Admit(info);
}

void DraftWorkers::OnReport(uint64_t sequence, const v1::Report& report) {
  drafters_.at(sequence)->OnReport(report);
}

void DraftWorkers::CloseAllOn(Replica& worker) {
  for (const uint64_t sequence : worker.SortedOwners()) drafters_.at(sequence)->Close();
}

}  // namespace tandem
