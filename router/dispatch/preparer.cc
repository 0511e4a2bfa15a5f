#include "router/dispatch/preparer.h"

#include <algorithm>
#include <thread>
#include <utility>
#include <vector>

#include "absl/status/status_macros.h"
#include "proto/model_files/weight_hashes.h"
#include "proto/runtime/mutex.h"
#include "proto/sampling/prefix_marks.h"
#include "router/request/memory_budget.h"
#include "router/request/memory_estimates.h"
#include "router/text/invalid.h"

namespace tandem {
namespace {

// A request that holds less memory than this is prepared within milliseconds.
constexpr size_t kSmallWorkBytes = size_t{128} << 10;
constexpr int kLargeWorkNiceness = 10;

// For a call in the dispatcher, its sinks and its messages to a worker.
constexpr size_t kBytesPerCall = size_t{8} << 10;
// For a prompt's token in the order that opens it on a worker, and in a draft worker's.
constexpr size_t kBytesPerPromptToken = 16;

int PoolThreads(int cores_per_thread, int most) {
  return std::clamp<int>(std::thread::hardware_concurrency() / cores_per_thread, 2, most);
}

// How a job's memory grows with its output.
struct Growth {
  size_t BytesAfter(size_t tokens) const {
    constexpr size_t kIdTextAndPenalty = 96;
    constexpr size_t kNgramIndex = 200;
    // Bytes for each of the first tokens in a grammar matcher's history. The grammars' own part of
    // the budget counts the rest.
    constexpr size_t kHistory = 1024;
    constexpr size_t kTokensOfHistory = 1024;
    constexpr size_t kTextToCheck = 16;  // Kept for the check against a schema.
    return tokens * (kIdTextAndPenalty + (has_drafts ? kNgramIndex : 0)) +
           (has_grammar ? std::min(tokens, kTokensOfHistory) * kHistory + tokens * kTextToCheck
                        : 0);
  }

  bool has_drafts = false;
  bool has_grammar = false;
};

Growth GrowthOf(const Job& job) { return {!job.drafts.empty(), job.grammar != nullptr}; }

// What a job holds when it starts.
size_t BytesOfJob(const Job& job, int vocab_size) {
  constexpr size_t kMatcherBytes = size_t{64} << 10;
  constexpr size_t kMasks = 4;  // Copies of a mask: being made, kept, and being sent.
  size_t bytes = kBytesPerCall + job.bytes() + kBytesPerPromptToken * job.prompt.size();
  bytes += GrowthOf(job).BytesAfter(job.resume_tokens.size());
  const bool masked = job.grammar || job.constrained;
  if (masked) bytes += kMatcherBytes + kMasks * vocab_size / 8;
  return bytes + job.prediction.Bytes(masked, vocab_size);
}

absl::Status CheckResumable(const Job& job, const v1::GetModelResponse& served) {
  const uint32_t context = served.context_length();
  if (context > 0 && job.resume_tokens.size() > context) {  // Replaying millions would take long.
    return Invalid("resume_tokens has ", job.resume_tokens.size(), " tokens; the context is ",
                   context, " (see --context)");
  }
  if (!job.required_fingerprint.empty()) return absl::OkStatus();
  if (!served.weight_version().empty() || (job.adapter && job.adapter->id() != 0)) {
    return Invalid(
        "resume_tokens needs the fingerprint of the first response, since the weights or the "
        "adapter have been loaded while serving");
  }
  if (served.fingerprints_size() > 1 && !job.allow_other_class) {
    return Invalid(
        "resume_tokens needs the fingerprint of the first response, since the replicas "
        "are of several numeric classes; or set allow_other_class");
  }
  return absl::OkStatus();
}

// The leases of one choice. They are set before its job runs, and last as long as the job does.
struct ChoiceLeases {
  CallId id = 0;
  std::shared_ptr<const MemoryLease> prompt;
  MemoryLease job;
  Growth growth;
};

// Passes a completion on, and counts the memory by which its job grows.
class MeteredSink final : public ResponseSink {
 public:
  using EndCall = std::function<void(CallId, absl::Status)>;

  MeteredSink(std::shared_ptr<ResponseSink> sink, std::shared_ptr<const ChoiceLeases> leases,
              EndCall end_call)
      : ResponseSink(sink->caller()),
        sink_(std::move(sink)),
        leases_(std::move(leases)),
        end_call_(std::move(end_call)) {}

  void OnResponse(v1::GenerateResponse response) override {
    tokens_ += response.tokens_size();
    absl::Status room = output_.Resize(leases_->growth.BytesAfter(tokens_), "the output");
    if (!room.ok()) end_call_(leases_->id, std::move(room));
    sink_->OnResponse(std::move(response));
  }
  void OnDone(absl::Status status) override { sink_->OnDone(std::move(status)); }
  size_t backlog() const override { return sink_->backlog(); }

 private:
  const std::shared_ptr<ResponseSink> sink_;
  const std::shared_ptr<const ChoiceLeases> leases_;
  const EndCall end_call_;
  MemoryLease output_{caller().memory, MemoryUse::kReply};
  size_t tokens_ = 0;
};

}  // namespace

struct Preparer::PendingChoice {
  CallId id = 0;
  uint32_t index = 0;
  Caller caller;  // Without its ticket, so that work for a cancelled call holds up no drain.
  std::shared_ptr<ChoiceLeases> leases = std::make_shared<ChoiceLeases>();
};

// One prompt and its choices. The first choice starts the prompt's preparation, and those that come
// before it is done wait for it too.
class Preparer::Source final : public ChoiceSource, public std::enable_shared_from_this<Source> {
 public:
  Source(Preparer& preparer, Inference::SharedRequest prompt, Inference::SharedRequest settings)
      : preparer_(preparer), prompt_(std::move(prompt)), settings_(std::move(settings)) {}

  CancelFunction Generate(uint32_t index, std::shared_ptr<ResponseSink> sink) override {
    const auto end_soon = [refusals = preparer_.refusals_, &dispatcher = dispatcher_](
                              CallId id, absl::Status status) {
      refusals->Post([&dispatcher, id, status = std::move(status)] { dispatcher.End(id, status); });
    };
    PendingChoice choice = {.index = index, .caller = sink->caller()};
    choice.caller.ticket = nullptr;
    const CallId id = dispatcher_.Register(
        std::make_shared<MeteredSink>(std::move(sink), choice.leases, end_soon));
    choice.id = choice.leases->id = id;
    if (const absl::Status refusal = CheckAdmission(choice.caller); refusal.ok()) {
      Enqueue(std::move(choice));
    } else {
      end_soon(id, refusal);
    }
    return [&dispatcher = dispatcher_, id] { dispatcher.End(id, absl::CancelledError()); };
  }

  std::span<const TokenId> tokens() const override { return prepared_->tokens; }

 private:
  absl::Status CheckAdmission(const Caller& caller) const {
    RETURN_IF_ERROR(caller.access);
    const absl::Status room = dispatcher_.CheckRoom(caller.tenant);
    // A draining router still takes the later calls of a request that has begun.
    return caller.is_follow_up && absl::IsUnavailable(room) ? absl::OkStatus() : room;
  }

  void Enqueue(PendingChoice choice) {
    const MutexLock lock(mutex_);
    if (is_prepared_) return StartSoon(choice);
    waiting_.push_back(std::move(choice));
    if (waiting_.size() > 1) return;
    const Caller& caller = waiting_.front().caller;
    preparer_.Offload(caller, [self = shared_from_this(), caller] { self->Prepare(caller); });
  }

  void Prepare(const Caller& caller) {
    if (DropIfUnwanted()) return;
    const absl::Status status = MakePrepared(caller);
    std::vector<PendingChoice> choices;
    {
      const MutexLock lock(mutex_);
      choices.swap(waiting_);
      is_prepared_ = status.ok();
    }
    for (const PendingChoice& choice : choices) {
      if (!status.ok()) {
        dispatcher_.End(choice.id, status);
      } else if (choices.size() == 1) {
        Start(choice);
      } else {
        StartSoon(choice);
      }
    }
  }

  // If every choice that waits has been cancelled, forgets them and returns true.
  bool DropIfUnwanted() {
    const MutexLock lock(mutex_);
    const auto is_live = [&](const PendingChoice& choice) { return dispatcher_.IsLive(choice.id); };
    if (std::ranges::none_of(waiting_, is_live)) waiting_.clear();
    return waiting_.empty();
  }

  absl::Status MakePrepared(const Caller& caller) {
    MemoryLease merged_lease(caller.memory);
    Inference::SharedRequest request = prompt_;
    if (settings_) {
      const size_t bytes = BytesHeldBy(*prompt_) + BytesHeldBy(*settings_);
      RETURN_IF_ERROR(merged_lease.Resize(bytes, "the prompt"));
      const auto merged = std::make_shared<v1::GenerateRequest>(*prompt_);
      merged->MergeFrom(*settings_);
      request = merged;
    }
    const auto lease = std::make_shared<MemoryLease>(caller.memory);
    RETURN_IF_ERROR(lease->Resize(BytesToPrepare(*request), "the prompt"));
    ASSIGN_OR_RETURN(adapter_, dispatcher_.FindAdapter(*request, caller.class_pin.get()));
    const uint32_t context = dispatcher_.GetModel().context_length();
    ASSIGN_OR_RETURN(auto prepared, PreparedPrompt::Make(*request, preparer_.model_, context));
    RETURN_IF_ERROR(lease->Resize(prepared->bytes(), "the prompt"));

    if (!request->cache_salt().empty()) cache_salt_ = Sha256(request->cache_salt());
    const std::string scope =
        CacheScope(caller.tenant, adapter_ ? adapter_->hash() : "", cache_salt_);
    marks_ = PrefixMarker(scope).Extend(prepared->tokens);
    request_ = std::move(request);
    merged_lease_ = std::move(merged_lease);
    prepared_ = std::move(prepared);
    prepared_lease_ = lease;
    return absl::OkStatus();
  }

  void StartSoon(const PendingChoice& choice) {
    preparer_.Offload(choice.caller, [self = shared_from_this(), choice] { self->Start(choice); });
  }

  void Start(const PendingChoice& choice) {
    if (!dispatcher_.IsLive(choice.id)) return;
    absl::StatusOr<Job> job = MakeJob(choice);
    if (!job.ok()) return dispatcher_.End(choice.id, job.status());
    preparer_.CompileAndLaunch(choice, *std::move(job));
  }

  absl::StatusOr<Job> MakeJob(const PendingChoice& choice) const {
    const ServedModel& model = preparer_.model_;
    ASSIGN_OR_RETURN(Job job, Job::Prepare(*request_, prepared_, choice.index, model));
    job.prompt_marks = marks_;
    job.adapter = adapter_;
    job.cache_salt = cache_salt_;
    ChoiceLeases& leases = *choice.leases;
    leases.prompt = prepared_lease_;
    leases.growth = GrowthOf(job);
    leases.job = MemoryLease(choice.caller.memory);
    RETURN_IF_ERROR(leases.job.Resize(BytesOfJob(job, model.vocab_size), "the generation"));
    return job;
  }

  Preparer& preparer_;
  Dispatcher& dispatcher_ = preparer_.dispatcher_;
  const Inference::SharedRequest prompt_;
  const Inference::SharedRequest settings_;

  Mutex mutex_;
  // Not empty while Prepare is queued or running.
  std::vector<PendingChoice> waiting_ ABSL_GUARDED_BY(mutex_);
  bool is_prepared_ ABSL_GUARDED_BY(mutex_) = false;

  // These never change once is_prepared_ is set.
  MemoryLease merged_lease_;
  Inference::SharedRequest request_;
  std::shared_ptr<const MemoryLease> prepared_lease_;
  std::shared_ptr<const PreparedPrompt> prepared_;
  SharedVersion adapter_;
  std::string cache_salt_;
  std::vector<uint64_t> marks_;
};

Preparer::Preparer(const ServedModel& model, Dispatcher& dispatcher, size_t grammar_bytes)
    : model_(model),
      dispatcher_(dispatcher),
      small_work_(PoolThreads(/*cores_per_thread=*/1, /*most=*/16)),
      large_work_(PoolThreads(/*cores_per_thread=*/2, /*most=*/8), kLargeWorkNiceness),
      grammars_(*model.tokenizer, model.vocab_size, model.end_tokens,
                {.memory_bytes = grammar_bytes}) {}

Preparer::~Preparer() {
  small_work_.Stop();
  large_work_.Stop();
  refusals_->Stop();
}

void Preparer::Offload(const Caller& caller, TaskPool::Task task) {
  const bool is_large = caller.memory && caller.memory->held() > kSmallWorkBytes;
  TaskPool& pool = is_large ? large_work_ : small_work_;
  pool.Post(caller.tenant, std::move(task), caller.memory.get());
}

std::shared_ptr<ChoiceSource> Preparer::Share(Inference::SharedRequest prompt,
                                              Inference::SharedRequest settings) {
  return std::make_shared<Source>(*this, std::move(prompt), std::move(settings));
}

void Preparer::CompileAndLaunch(const PendingChoice& choice, Job job) {
  if (!job.grammar) return Launch(choice, std::move(job));
  const auto waiting = std::make_shared<Job>(std::move(job));
  const auto on_compiled = [this, choice,
                            waiting](absl::StatusOr<std::unique_ptr<GrammarState>> grammar) {
    if (!grammar.ok()) return dispatcher_.End(choice.id, waiting->GrammarError(grammar.status()));
    waiting->Constrain(*std::move(grammar));
    const auto launch = [this, choice, waiting] { Launch(choice, std::move(*waiting)); };
    if (waiting->resume_tokens.empty()) return Offload(choice.caller, launch);
    // Even a few tokens can be slow to replay through a grammar.
    large_work_.Post(choice.caller.tenant, launch, choice.caller.memory.get());
  };
  grammars_.Compile(*waiting->grammar, choice.caller.tenant, on_compiled);
}

void Preparer::Launch(const PendingChoice& choice, Job job) {
  absl::Status resumed;
  if (!job.resume_tokens.empty()) resumed = CheckResumable(job, dispatcher_.GetModel());
  if (resumed.ok()) resumed = job.Resume();
  if (!resumed.ok()) return dispatcher_.End(choice.id, resumed);
  dispatcher_.Run(choice.id, std::move(job));
}

}  // namespace tandem
