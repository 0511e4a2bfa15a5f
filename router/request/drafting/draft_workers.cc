#include "router/request/drafting/draft_workers.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"
#include "proto/wire.h"

namespace tandem {
namespace {

constexpr int kBlockTokens = 6;
constexpr double kTokenCost = 0.1;
// For each committed token, to find out now and then whether drafts pay by now.
constexpr double kAllowance = 0.0005;
constexpr double kMostCredit = 16;
// After a worker has dropped or refused its sequence.
constexpr int kRestTokens = 64;

// In one sequence.
int MostTokens(const Replica& worker) {
  if (!worker.info || worker.leaving()) return 0;
  return std::min(worker.info->context_length(), worker.info->cache_tokens());
}

}  // namespace

class DraftWorkers::ModelDrafter : public Drafter {
 public:
  ModelDrafter(DraftWorkers& pool, std::span<const TokenId> prompt, std::string tenant,
               bool insists, std::function<void()> on_tokens)
      : pool_(pool),
        prompt_(prompt),
        tenant_(std::move(tenant)),
        insists_(insists),
        on_tokens_(std::move(on_tokens)) {}
  ModelDrafter(const ModelDrafter&) = delete;
  ModelDrafter& operator=(const ModelDrafter&) = delete;
  ~ModelDrafter() override {
    const std::lock_guard lock(pool_.mutex_);
    Close();
  }

  Proposal Propose(const Sampler& sampler, int limit) override {
    const std::vector<TokenId>& output = sampler.state().output();
    const int length = output.size();
    std::unique_lock lock(pool_.mutex_);
    Earn(kAllowance * (length - std::exchange(length_, length)));
    // The next block is drafted while this one is verified, and kept if the guess holds.
    const bool promotes = sampler.supports_exact_optimistic_promotion();
    if (worker_ != nullptr && !Follows(output)) Close();
    if (worker_ != nullptr && !promotes && length >= credit_) Close();
    if (worker_ == nullptr && length >= rest_until_) Open(sampler.state(), limit, lock);
    if (worker_ == nullptr) return {};
    if (promotes) Grant(length + 2 * kBlockTokens);

    const int known = std::min<int>(length - first_, tokens_.size());
    Proposal proposal = {.tokens = {tokens_.begin() + known, tokens_.end()}, .matched = known};
    proposal.more_coming = first_ + std::ssize(tokens_) < std::min(credit_, length + kBlockTokens);
    return proposal;
  }

  void CountAccepted() override {
    const std::lock_guard lock(pool_.mutex_);
    Earn(1);
  }

  // The pool's mutex must be held for this and all that follows.
  void Take(const v1::Report& report) {
    for (const v1::Row& row : report.rows()) {
      if (row.candidates().empty() || row.candidates(0).id() >= pool_.vocab_size_) continue;
      tokens_.push_back(static_cast<TokenId>(row.candidates(0).id()));
    }
    if (report.dropped() || report.has_failure()) {
      Close();
      rest_until_ = length_ + kRestTokens;
    }
    on_tokens_();
  }

  void Close() {
    if (worker_ == nullptr) return;
    std::exchange(worker_, nullptr)->Close(sequence_);
    pool_.drafters_.erase(sequence_);
  }

 private:
  // Whether its tokens agree with the output, and it has not been left a block behind.
  bool Follows(const std::vector<TokenId>& output) {
    for (; checked_ < tokens_.size() && first_ + checked_ < output.size(); ++checked_) {
      if (tokens_[checked_] != output[first_ + checked_]) return false;
    }
    return first_ + checked_ + 2 * kBlockTokens > output.size();
  }

  void Earn(double tokens) {
    if (!insists_) pool_.balance_ = std::min(pool_.balance_ + tokens, kMostCredit);
  }

  bool Spend(int tokens) {
    if (!insists_ && pool_.balance_ < 0) return false;
    Earn(-kTokenCost * tokens);
    return true;
  }

  // The worker that it last used has its prefix cached.
  Replica* Choose(int length) {
    Replica* best = nullptr;
    for (Replica& worker : pool_.workers_.all()) {
      if (MostTokens(worker) <= length) continue;
      if (worker.address == last_address_) return &worker;
      if (best == nullptr || worker.load() < best->load()) best = &worker;
    }
    return best;
  }

  // The order is as large as the request likes, so `lock` is released while it is written.
  void Open(const PolicyState& state, int limit, std::unique_lock<std::mutex>& lock) {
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
    pool_.drafters_[worker_->owners[sequence_] = sequence_] = this;
    v1::Order order;
    lock.unlock();
    v1::OpenOrder& open = *order.mutable_open() = Opening(prompt_, state.output(), state);
    lock.lock();
    if (worker_ == nullptr) return;
    open.set_tenant(tenant_);
    open.set_max_tokens(limit_);
    open.mutable_step()->set_credit(credit_);
    worker_->Send(sequence_, std::move(order));
  }

  void Grant(int credit) {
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
  const bool insists_;
  const std::function<void()> on_tokens_;
  Replica* worker_ = nullptr;  // Null while it has no sequence.
  std::string last_address_;
  uint64_t sequence_ = 0;
  int first_ = 0;  // The output index of its first token.
  std::vector<TokenId> tokens_;
  int checked_ = 0;  // Of those, how many are known to be right.
  int credit_ = 0;
  int limit_ = 0;
  int length_ = 0;  // Of the output.
  int rest_until_ = 0;
};

DraftWorkers::DraftWorkers(const std::vector<std::string>& targets, const LinkOptions& link,
                           std::chrono::seconds silence_limit, int vocab_size)
    : vocab_size_(vocab_size),
      balance_(kMostCredit),
      workers_(
          targets, link, silence_limit, mutex_,
          {.admit = std::bind_front(&DraftWorkers::Admit, this),
           .on_change = std::bind_front(&DraftWorkers::Abandon, this),
           .on_report = [this](uint64_t sequence,
                               const v1::Report& report) { drafters_.at(sequence)->Take(report); },
           .on_lost = [this](Replica& worker, bool /*died*/) { Abandon(worker); }}) {}

std::shared_ptr<Drafter> DraftWorkers::NewDrafter(std::span<const TokenId> prompt,
                                                  std::string tenant, bool insists,
                                                  std::function<void()> on_tokens) {
  return std::make_shared<ModelDrafter>(*this, prompt, std::move(tenant), insists,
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

void DraftWorkers::Abandon(Replica& worker) {
  for (const uint64_t sequence : worker.SortedOwners()) drafters_.at(sequence)->Close();
}

}  // namespace tandem
