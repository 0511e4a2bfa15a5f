#include "router/generation/drafting/draft_workers.h"

#include <algorithm>
#include <utility>

#include "absl/log/log.h"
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

}  // namespace

class DraftWorkers::ModelDrafter : public Drafter {
 public:
  ModelDrafter(DraftWorkers& pool, std::span<const TokenId> prompt, bool insists,
               std::function<void()> on_tokens)
      : pool_(pool),
        prompt_(prompt.begin(), prompt.end()),
        insists_(insists),
        on_tokens_(std::move(on_tokens)) {}
  ModelDrafter(const ModelDrafter&) = delete;
  ModelDrafter& operator=(const ModelDrafter&) = delete;
  ~ModelDrafter() override { Close(); }

  Proposal Propose(const Sampler& sampler, int limit) override {
    const std::vector<TokenId>& output = sampler.state().output();
    const int length = output.size();
    Earn(kAllowance * (length - std::exchange(length_, length)));
    // The next block is drafted while this one is verified, and kept if the guess holds.
    const bool promotes = sampler.supports_exact_optimistic_promotion();
    if (worker_ != nullptr && !Follows(output)) Close();
    if (worker_ != nullptr && !promotes && length >= credit_) Close();
    if (worker_ == nullptr && (length < rest_until_ || !Open(sampler.state(), limit))) return {};
    if (promotes) Grant(length + 2 * kBlockTokens);

    const int known = std::min<int>(length - first_, tokens_.size());
    Proposal proposal = {.tokens = {tokens_.begin() + known, tokens_.end()}, .matched = known};
    proposal.more_coming = first_ + std::ssize(tokens_) < std::min(credit_, length + kBlockTokens);
    return proposal;
  }

  void CountAccepted() override { Earn(1); }

  // The last thing that it does may destroy it.
  void Take(const v1::Report& report) {
    for (const v1::Row& row : report.rows()) {
      if (row.candidates().empty() || row.candidates(0).id() >= pool_.vocab_size_) continue;
      tokens_.push_back(static_cast<TokenId>(row.candidates(0).id()));
    }
    if (report.dropped() || report.has_failure()) {
      Close();
      rest_until_ = length_ + kRestTokens;
    }
    std::function<void()>{on_tokens_}();
  }

  void Close() {
    Worker* worker = std::exchange(worker_, nullptr);
    if (worker == nullptr) return;
    worker->drafters.erase(sequence_);
    v1::Order order;
    order.set_sequence(sequence_);
    order.mutable_close();
    worker->link->Send(std::move(order));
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
  Worker* Choose(int length) {
    const auto fits = [&](const Worker& worker) { return worker.most_tokens > length; };
    if (last_worker_ != nullptr && fits(*last_worker_)) return last_worker_;
    Worker* best = nullptr;
    for (Worker& worker : pool_.workers_) {
      if (fits(worker) && (best == nullptr || worker.drafters.size() < best->drafters.size())) {
        best = &worker;
      }
    }
    return best;
  }

  bool Open(const PolicyState& state, int limit) {
    first_ = state.output().size();
    if (first_ + 1 >= limit) return false;
    Worker* chosen = Choose(first_ + std::ssize(prompt_));
    if (chosen == nullptr || !Spend(kBlockTokens)) return false;
    worker_ = last_worker_ = chosen;
    tokens_.clear();
    checked_ = 0;
    limit_ = std::min<int>(limit, worker_->most_tokens - prompt_.size());
    credit_ = std::min(limit_, first_ + kBlockTokens);
    sequence_ = ++pool_.last_sequence_;
    worker_->drafters[sequence_] = this;
    v1::Order order;
    order.set_sequence(sequence_);
    v1::OpenOrder& open = *order.mutable_open() = Opening(prompt_, state.output(), state);
    open.set_max_tokens(limit_);
    open.mutable_step()->set_credit(credit_);
    worker_->link->Send(std::move(order));
    return true;
  }

  void Grant(int credit) {
    credit = std::min(credit, limit_);
    if (credit <= credit_ || !Spend(credit - credit_)) return;
    credit_ = credit;
    v1::Order order;
    order.set_sequence(sequence_);
    order.mutable_step()->set_credit(credit_);
    worker_->link->Send(std::move(order));
  }

  DraftWorkers& pool_;
  const std::vector<TokenId> prompt_;
  const bool insists_;
  const std::function<void()> on_tokens_;
  Worker* worker_ = nullptr;  // Null while it has no sequence.
  Worker* last_worker_ = nullptr;
  uint64_t sequence_ = 0;
  int first_ = 0;  // The output index of its first token.
  std::vector<TokenId> tokens_;
  int checked_ = 0;  // Of those, how many are known to be right.
  int credit_ = 0;
  int limit_ = 0;
  int length_ = 0;  // Of the output.
  int rest_until_ = 0;
};

DraftWorkers::DraftWorkers(const std::vector<std::string>& addresses, int vocab_size,
                           std::chrono::seconds timeout, std::mutex& mutex)
    : vocab_size_(vocab_size), mutex_(mutex), workers_(addresses.size()), balance_(kMostCredit) {
  for (size_t i = 0; i < workers_.size(); ++i) {
    Worker& worker = workers_[i];
    worker.address = addresses[i];
    worker.link = std::make_unique<ReplicaLink>(
        worker.address, timeout,
        ReplicaLink::Handlers{std::bind_front(&DraftWorkers::OnResponse, this, std::ref(worker)),
                              [this, &worker](const absl::Status& /*why*/) { OnLost(worker); }});
  }
}

DraftWorkers::~DraftWorkers() {
  for (Worker& worker : workers_) worker.link = nullptr;
}

void DraftWorkers::Connect() {
  for (const Worker& worker : workers_) worker.link->Connect();
}

std::shared_ptr<Drafter> DraftWorkers::NewDrafter(std::span<const TokenId> prompt, bool insists,
                                                  std::function<void()> on_tokens) {
  return std::make_shared<ModelDrafter>(*this, prompt, insists, std::move(on_tokens));
}

void DraftWorkers::OnResponse(Worker& worker, const v1::SessionResponse& response) {
  const std::lock_guard lock(mutex_);
  if (const v1::ReplicaInfo& info = response.replica(); info.vocab_size() == vocab_size_) {
    worker.most_tokens = std::min(info.context_length(), info.cache_tokens());
    LOG(INFO) << "the worker at " << worker.address << " drafts";
  } else if (response.has_replica()) {
    LOG(ERROR) << "refused the draft worker at " << worker.address << ": vocab_size is "
               << info.vocab_size() << "; the target's is " << vocab_size_;
  }
  for (const v1::Report& report : response.reports()) {
    const auto found = worker.drafters.find(report.sequence());
    if (found != worker.drafters.end()) found->second->Take(report);
  }
}

void DraftWorkers::OnLost(Worker& worker) {
  const std::lock_guard lock(mutex_);
  worker.most_tokens = 0;
  while (!worker.drafters.empty()) worker.drafters.begin()->second->Close();
}

}  // namespace tandem
