#include "router/sampling/grammar/grammar_compiler.h"

#include <condition_variable>
#include <deque>
#include <list>
#include <map>
#include <mutex>
#include <optional>
#include <thread>
#include <utility>

#include "absl/strings/str_cat.h"
#include "router/sampling/grammar/child_process.h"
#include "router/sampling/grammar/xgrammar_adapter.h"
#include "router/text/tokenizer/unicode.h"

namespace tandem {
namespace {

constexpr size_t kMaxSpecBytes = 256 << 10;
constexpr size_t kMaxCompiles = 4;  // At once.
constexpr size_t kMaxQueued = 256;
constexpr size_t kCompileMemoryBytes = 1 << 30;
constexpr size_t kMaxCompiledBytes = 64 << 20;  // In serial form.
constexpr size_t kCacheBytes = 256 << 20;
constexpr size_t kCacheEntries = 1024;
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

}  // namespace

class GrammarCompiler::Impl {
 public:
  Impl(const Tokenizer& tokenizer, int vocab_size, std::vector<TokenId> end_tokens,
       std::chrono::milliseconds time_limit)
      : tokenizer_(tokenizer),
        vocab_size_(vocab_size),
        end_tokens_(std::move(end_tokens)),
        time_limit_(time_limit) {
    for (size_t i = 0; i < kMaxCompiles; ++i) threads_.emplace_back([this] { Serve(); });
  }

  ~Impl() {
    {
      const std::lock_guard lock(mutex_);
      stop_.request_stop();
    }
    wake_.notify_all();
    for (std::thread& thread : threads_) thread.join();
  }

  void Compile(GrammarSpec spec, Done done) {
    const GrammarSpec::Kind kind = spec.kind;
    if (const size_t bytes = SpecBytes(spec); bytes > kMaxSpecBytes) {
      return done(ForClient(kind, absl::InvalidArgumentError(absl::StrCat(
                                      "has ", bytes, " bytes; the limit is ", kMaxSpecBytes))));
    }
    std::unique_lock lock(mutex_);
    auto entry = entries_.find(spec);
    if (entry != entries_.end() && entry->second.start) {
      recent_.splice(recent_.end(), recent_, entry->second.place);
      const std::shared_ptr<const GrammarState> start = entry->second.start;
      lock.unlock();
      return done(start->Clone());
    }
    if (stop_.stop_requested()) {
      lock.unlock();
      return done(ForClient(kind, absl::CancelledError("compiling was cancelled by shutdown")));
    }
    if (entry == entries_.end()) {
      if (queue_.size() >= kMaxQueued) {
        lock.unlock();
        return done(
            ForClient(kind, absl::ResourceExhaustedError(absl::StrCat(
                                kMaxQueued, " grammars are waiting to compile; try again later"))));
      }
      entry = entries_.try_emplace(std::move(spec)).first;
      queue_.push_back(entry);
      wake_.notify_one();
    }
    entry->second.waiters.push_back(std::move(done));
  }

 private:
  struct Entry {
    std::vector<Done> waiters;                  // Until it is compiled.
    std::shared_ptr<const GrammarState> start;  // From then on, like the rest.
    size_t bytes = 0;
    std::list<const GrammarSpec*>::iterator place;  // In recent_.
  };
  using Entries = std::map<GrammarSpec, Entry>;

  static size_t SpecBytes(const GrammarSpec& spec) {
    return spec.text.size() + (spec.after ? spec.after->size() : 0);
  }

  void Serve() {
    std::unique_lock lock(mutex_);
    while (true) {
      wake_.wait(lock, [&] { return !queue_.empty() || stop_.stop_requested(); });
      if (queue_.empty()) return;
      const Entries::iterator entry = queue_.front();
      queue_.pop_front();
      const GrammarSpec::Kind kind = entry->first.kind;
      lock.unlock();
      const absl::StatusOr<XGrammarAdapter::Loaded> result = Build(entry->first);
      lock.lock();
      std::vector<Done> waiters = std::exchange(entry->second.waiters, {});
      std::vector<Entries::node_type> evicted;  // Freed outside the lock.
      if (result.ok()) {
        evicted = Remember(entry, *result);
      } else {
        entries_.erase(entry);  // Not cached: a time limit may pass on a quieter machine.
      }
      lock.unlock();
      for (const Done& done : waiters) {
        result.ok() ? done(result->start->Clone()) : done(ForClient(kind, result.status()));
      }
      waiters.clear();
      evicted.clear();
      lock.lock();
    }
  }

  absl::StatusOr<XGrammarAdapter::Loaded> Build(const GrammarSpec& spec) {
    if (stop_.stop_requested()) return absl::CancelledError("compiling was cancelled by shutdown");
    std::call_once(indexed_, [&] {
      adapter_.emplace(tokenizer_, vocab_size_, end_tokens_);
      // A child forked while another thread initialises a static variable would wait for it for
      // ever, so loading and matching run once before any fork.
      const auto trivial =
          adapter_->Compile({.kind = GrammarSpec::Kind::kEbnf, .text = "root ::= [^a]?"});
      if (trivial.ok()) adapter_->Load(*trivial).IgnoreError();
    });
    const absl::StatusOr<std::string> compiled =
        RunInChild([&] { return adapter_->Compile(spec); },
                   {time_limit_, kCompileMemoryBytes, kMaxCompiledBytes}, stop_.get_token());
    if (compiled.ok()) return adapter_->Load(*compiled);
    const absl::Status& error = compiled.status();
    if (absl::IsInvalidArgument(error)) return error;
    if (absl::IsDeadlineExceeded(error) || absl::IsResourceExhausted(error)) {
      return absl::InvalidArgumentError(absl::StrCat(
          "compiling ", error.message(), "; simplify it, or lower its repetition counts"));
    }
    return absl::Status(error.code(), absl::StrCat("compiling ", error.message()));
  }

  // Returns the least recently used entries, which made room.
  std::vector<Entries::node_type> Remember(Entries::iterator entry,
                                           const XGrammarAdapter::Loaded& loaded) {
    entry->second.start = loaded.start;
    entry->second.bytes = loaded.bytes + SpecBytes(entry->first);
    entry->second.place = recent_.insert(recent_.end(), &entry->first);
    cached_bytes_ += entry->second.bytes;
    std::vector<Entries::node_type> evicted;
    while (cached_bytes_ > kCacheBytes || recent_.size() > kCacheEntries) {
      evicted.push_back(entries_.extract(*recent_.front()));
      recent_.pop_front();
      cached_bytes_ -= evicted.back().mapped().bytes;
    }
    return evicted;
  }

  const Tokenizer& tokenizer_;
  const int vocab_size_;
  const std::vector<TokenId> end_tokens_;
  const std::chrono::milliseconds time_limit_;
  std::once_flag indexed_;
  std::optional<XGrammarAdapter> adapter_;

  std::mutex mutex_;  // Guards all below.
  std::condition_variable wake_;
  std::stop_source stop_;  // Set under the mutex, read anywhere.
  Entries entries_;
  std::deque<Entries::iterator> queue_;
  std::list<const GrammarSpec*> recent_;  // The compiled entries, least recently used first.
  size_t cached_bytes_ = 0;
  std::vector<std::thread> threads_;
};

GrammarCompiler::GrammarCompiler(const Tokenizer& tokenizer, int vocab_size,
                                 std::vector<TokenId> end_tokens, GrammarLimits limits)
    : impl_(std::make_unique<Impl>(tokenizer, vocab_size, std::move(end_tokens), limits.cpu_time)) {
}

GrammarCompiler::~GrammarCompiler() = default;

void GrammarCompiler::Compile(const GrammarSpec& spec, const std::string& /*tenant*/, Done done) {
  impl_->Compile(spec, std::move(done));
}

}  // namespace tandem
