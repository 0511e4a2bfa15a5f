#include "router/sampling/grammar/grammar_compiler.h"

#include <algorithm>
#include <condition_variable>
#include <list>
#include <map>
#include <mutex>
#include <optional>
#include <thread>
#include <utility>

#include "absl/strings/str_cat.h"
#include "proto/runtime/mutex.h"
#include "router/sampling/grammar/compile_server.h"
#include "router/sampling/grammar/xgrammar_adapter.h"
#include "router/text/tokenizer/unicode.h"

namespace tandem {
namespace {

// The children's memory is divided into shares. A compile gets one and, if that proves too little,
// starts again with three, which leaves one for small grammars. One API key holds at most three.
constexpr int kShares = 4;
constexpr int kLargeShares = 3;
constexpr size_t kMaxChildBytes = size_t{1} << 30;
constexpr size_t kMaxCompiledBytes = 64 << 20;  // Of a serialized grammar.
constexpr size_t kMaxCacheBytes = 256 << 20;
constexpr size_t kMaxMaskBytes = 64 << 20;
constexpr size_t kCacheEntries = 1024;
constexpr size_t kMaxQueued = 256;         // For each tenant.
constexpr size_t kMaxMessageBytes = 1000;  // A status must fit in gRPC's trailers.

// The error as a client should see it.
absl::Status ForClient(GrammarSpec::Kind kind, const absl::Status& error) {
  const std::string_view field = kind == GrammarSpec::Kind::kJsonSchema ? "json_schema"
                                 : kind == GrammarSpec::Kind::kRegex    ? "regex"
                                 : kind == GrammarSpec::Kind::kEbnf     ? "grammar"
                                                                        : "tools";
  std::string_view message = error.message().substr(0, kMaxMessageBytes);
  message = message.substr(0, FindInvalidUtf8(message).value_or(message.size()));
  return {error.code(), absl::StrCat(field, ": ", message)};
}

absl::Status Overloaded(std::string_view why) {
  return absl::ResourceExhaustedError(
      absl::StrCat("the server is overloaded: ", why, "; try again later"));
}

// Tells a grammar that is too costly from a machine that is too busy.
absl::Status ExplainChildError(const absl::Status& error) {
  if (absl::IsInvalidArgument(error)) return error;
  const std::string what = absl::StrCat("compiling ", error.message());
  if (absl::IsUnavailable(error)) return Overloaded(what);
  if (absl::IsDeadlineExceeded(error) || absl::IsResourceExhausted(error) ||
      absl::IsOutOfRange(error)) {
    return absl::InvalidArgumentError(what + "; simplify it, or lower its repetition counts");
  }
  return {error.code(), what};
}

struct CacheKey {
  std::string tenant;
  GrammarSpec spec;

  auto operator<=>(const CacheKey&) const = default;
};

// How GrammarLimits::memory_bytes is divided.
struct MemoryParts {
  explicit MemoryParts(size_t total)
      : share(std::min(total / 4 * 3 / kShares, kMaxChildBytes)),
        masks(std::min(total / 32, kMaxMaskBytes)),
        account(total - kShares * share - masks),
        cache(std::min(account / 2, kMaxCacheBytes)) {}

  size_t share;    // For one child process.
  size_t masks;    // For the mask cache.
  size_t account;  // For compiled grammars, and for what the matchers of long outputs remember.
  size_t cache;    // The part of `account` for grammars which no request needs now.
};

}  // namespace

class GrammarCompiler::Impl {
 public:
  Impl(const Tokenizer& tokenizer, int vocab_size, std::vector<TokenId> end_tokens,
       GrammarLimits limits)
      : tokenizer_(tokenizer),
        vocab_size_(vocab_size),
        end_tokens_(std::move(end_tokens)),
        limits_(limits),
        memory_(limits.memory_bytes),
        account_(std::make_shared<MemoryAccount>(memory_.account)) {
    for (int i = 0; i < kShares; ++i) threads_.emplace_back([this] { Serve(); });
  }

  ~Impl() {
    {
      const MutexLock lock(mutex_);
      stopping_ = true;
    }
    server_.Stop();
    wake_.notify_all();
    for (std::thread& thread : threads_) thread.join();
  }

  void Compile(CacheKey key, Done done) {
    const GrammarSpec::Kind kind = key.spec.kind;
    const auto refuse = [&](const absl::Status& error) { done(ForClient(kind, error)); };
    const size_t limit = kind == GrammarSpec::Kind::kStructuralTag ? GrammarSpec::kMaxTagBytes
                                                                   : GrammarSpec::kMaxBytes;
    if (const size_t bytes = SpecBytes(key.spec); bytes > limit) {
      return refuse(
          absl::InvalidArgumentError(absl::StrCat("has ", bytes, " bytes; the limit is ", limit)));
    }
    const absl::StatusOr<std::shared_ptr<const GrammarState>> start =
        FindOrQueue(std::move(key), done);
    if (!start.ok()) return refuse(start.status());
    if (*start != nullptr) done((*start)->Clone());
  }

 private:
  // A grammar that waits to be compiled, is being compiled, or is cached.
  struct Entry {
    // Until it is compiled:
    std::vector<Done> waiters;
    int shares = 1;
    // Once it is compiled:
    std::shared_ptr<const GrammarState> start;
    size_t bytes = 0;
    std::list<const CacheKey*>::iterator place;  // In recent_.
  };
  using Entries = std::map<CacheKey, Entry>;
  using Queue = std::list<Entries::iterator>;

  static size_t SpecBytes(const GrammarSpec& spec) {
    return spec.text.size() + (spec.after ? spec.after->size() : 0);
  }

  // Returns the cached grammar's start. If there is none, it takes `done` for when the grammar is
  // compiled, and returns null.
  absl::StatusOr<std::shared_ptr<const GrammarState>> FindOrQueue(CacheKey key, Done& done)
      ABSL_LOCKS_EXCLUDED(mutex_) {
    const MutexLock lock(mutex_);
    auto entry = entries_.find(key);
    if (entry != entries_.end() && entry->second.start) {
      recent_.splice(recent_.end(), recent_, entry->second.place);
      return entry->second.start;
    }
    if (stopping_) return absl::CancelledError("compiling was cancelled by shutdown");
    if (entry == entries_.end()) {
      const auto is_own = [&](Entries::iterator other) {
        return other->first.tenant == key.tenant;
      };
      if (std::ranges::count_if(queue_, is_own) >= kMaxQueued) {
        return Overloaded(absl::StrCat(kMaxQueued, " grammars are waiting to compile"));
      }
      entry = entries_.try_emplace(std::move(key)).first;
      queue_.push_back(entry);
      wake_.notify_one();
    }
    entry->second.waiters.push_back(std::move(done));
    return nullptr;
  }

  // Of the compiles that may start now, the oldest of the tenant that holds the fewest shares.
  Queue::iterator NextToStart() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    auto next = queue_.end();
    int fewest = kShares + 1;
    for (auto queued = queue_.begin(); queued != queue_.end(); ++queued) {
      const auto& [key, entry] = **queued;
      const int held = shares_by_tenant_[key.tenant];
      // Without API keys there is one tenant, whose name is empty.
      const int allowed = key.tenant.empty() ? kShares : kLargeShares;
      if (entry.shares > free_shares_ || held + entry.shares > allowed || held >= fewest) continue;
      next = queued;
      fewest = held;
    }
    return next;
  }

  void Serve() ABSL_LOCKS_EXCLUDED(mutex_) {
    const MutexLock lock(mutex_);
    while (!queue_.empty() || !stopping_) {
      const auto next = NextToStart();
      if (next == queue_.end()) {
        wake_.wait(mutex_);
        continue;
      }
      const Entries::iterator entry = *next;
      queue_.erase(next);
      Run(entry);
    }
  }

  // Releases the lock while it compiles, and while it answers.
  void Run(Entries::iterator entry) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    const CacheKey& key = entry->first;
    const int shares = entry->second.shares;
    free_shares_ -= shares;
    shares_by_tenant_[key.tenant] += shares;
    mutex_.unlock();
    absl::StatusOr<XGrammarAdapter::Loaded> result = Build(key.spec, shares);
    mutex_.lock();
    free_shares_ += shares;
    shares_by_tenant_[key.tenant] -= shares;
    wake_.notify_all();
    if (absl::IsResourceExhausted(result.status()) &&
        ChildBytes(shares) < ChildBytes(kLargeShares)) {
      entry->second.shares = kLargeShares;
      queue_.push_front(entry);
      return;
    }

    const GrammarSpec::Kind kind = key.spec.kind;
    std::vector<Done> waiters = std::exchange(entry->second.waiters, {});
    std::vector<Entries::node_type> evicted;  // Freed outside the lock.
    if (result.ok()) {
      evicted = Remember(entry, *result);
    } else {
      entries_.erase(entry);  // Not cached: a busy machine may be the cause.
      result = ExplainChildError(result.status());
    }
    mutex_.unlock();
    evicted.clear();
    if (result.ok() && account_->overdrawn()) {
      Forget(result->start.get());
      result = Overloaded("the grammars in use hold all the memory that they may");
    }
    for (const Done& done : waiters) {
      if (result.ok()) {
        done(result->start->Clone());
      } else {
        done(ForClient(kind, result.status()));
      }
    }
    waiters.clear();
    result = absl::CancelledError();  // Frees a grammar that nothing else holds.
    mutex_.lock();
  }

  size_t ChildBytes(int shares) const { return std::min(shares * memory_.share, kMaxChildBytes); }

  GrammarVocabulary Vocabulary() const {
    return GrammarVocabulary::Of(tokenizer_, vocab_size_, end_tokens_);
  }

  // Fails as CompileServer::Compile does. Loading takes no more memory than the child had to
  // serialize the grammar.
  absl::StatusOr<XGrammarAdapter::Loaded> Build(const GrammarSpec& spec, int shares) {
    std::call_once(indexed_, [&] {
      // The server indexes the vocabulary while this process does. Compile reports any failure.
      server_.Start().IgnoreError();
      adapter_.emplace(Vocabulary(), memory_.masks, account_);
    });
    const ChildLimits limits = {limits_.cpu_time, limits_.wall_time, ChildBytes(shares),
                                std::min(kMaxCompiledBytes, memory_.cache)};
    const absl::StatusOr<std::string> compiled = server_.Compile(spec, limits);
    if (!compiled.ok()) return compiled.status();
    return adapter_->Load(*compiled);
  }

  // Caches a compiled grammar. Returns the least recently used entries, which it evicted for room.
  std::vector<Entries::node_type> Remember(Entries::iterator entry,
                                           const XGrammarAdapter::Loaded& loaded)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    entry->second.start = loaded.start;
    entry->second.bytes = loaded.bytes + SpecBytes(entry->first.spec);
    entry->second.place = recent_.insert(recent_.end(), &entry->first);
    cached_bytes_ += entry->second.bytes;
    std::vector<Entries::node_type> evicted;
    while (cached_bytes_ > memory_.cache || recent_.size() > kCacheEntries) {
      evicted.push_back(Evict(*recent_.front()));
    }
    return evicted;
  }

  Entries::node_type Evict(const CacheKey& key) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    const auto entry = entries_.find(key);
    cached_bytes_ -= entry->second.bytes;
    recent_.erase(entry->second.place);
    return entries_.extract(entry);
  }

  // Takes a grammar out of the cache, if it is still there.
  void Forget(const GrammarState* start) ABSL_LOCKS_EXCLUDED(mutex_) {
    const MutexLock lock(mutex_);
    for (const CacheKey* key : recent_) {
      if (entries_.at(*key).start.get() != start) continue;
      Evict(*key);
      return;
    }
  }

  const Tokenizer& tokenizer_;
  const int vocab_size_;
  const std::vector<TokenId> end_tokens_;
  const GrammarLimits limits_;
  const MemoryParts memory_;
  const std::shared_ptr<MemoryAccount> account_;
  std::once_flag indexed_;
  std::optional<XGrammarAdapter> adapter_;
  CompileServer server_{[this] { return Vocabulary(); }};

  Mutex mutex_;
  std::condition_variable_any wake_;
  bool stopping_ ABSL_GUARDED_BY(mutex_) = false;
  Entries entries_ ABSL_GUARDED_BY(mutex_);
  Queue queue_ ABSL_GUARDED_BY(mutex_);
  int free_shares_ ABSL_GUARDED_BY(mutex_) = kShares;
  std::map<std::string, int> shares_by_tenant_ ABSL_GUARDED_BY(mutex_);
  // The compiled entries, least recently used first.
  std::list<const CacheKey*> recent_ ABSL_GUARDED_BY(mutex_);
  size_t cached_bytes_ ABSL_GUARDED_BY(mutex_) = 0;
  std::vector<std::thread> threads_;
};

GrammarCompiler::GrammarCompiler(const Tokenizer& tokenizer, int vocab_size,
                                 std::vector<TokenId> end_tokens, GrammarLimits limits)
    : impl_(std::make_unique<Impl>(tokenizer, vocab_size, std::move(end_tokens), limits)) {}

GrammarCompiler::~GrammarCompiler() = default;

void GrammarCompiler::Compile(const GrammarSpec& spec, const std::string& tenant, Done done) {
  impl_->Compile({tenant, spec}, std::move(done));
}

}  // namespace tandem
