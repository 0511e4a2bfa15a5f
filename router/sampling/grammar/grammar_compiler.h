#pragma once

#include <chrono>
#include <functional>
#include <memory>
#include <vector>

#include "absl/status/statusor.h"
#include "proto/contract/token.h"
#include "router/sampling/grammar/grammar.h"
#include "router/text/tokenizer/tokenizer.h"

namespace tandem {

// Compiles and caches grammars for one model. Thread-safe. Each compile runs in a short-lived,
// low-priority child process, so that one which overruns its time or memory can be killed.
class GrammarCompiler {
 public:
  using Done = std::function<void(absl::StatusOr<std::unique_ptr<GrammarState>>)>;

  // Cheap: the vocabulary is indexed on first use, off the calling thread. `tokenizer` must outlive
  // the compiler; the states need neither. `vocab_size` is the model's, and may differ from the
  // tokenizer's. `time_limit` is wall time, counted from when a compile starts.
  GrammarCompiler(const Tokenizer& tokenizer, int vocab_size, std::vector<TokenId> end_tokens,
                  std::chrono::milliseconds time_limit);

  // Stops the compiles in flight and answers their callers with Cancelled. Not from within `done`.
  ~GrammarCompiler();

  // Never blocks. `done` is called exactly once, with no lock held: from the calling thread if the
  // answer is at hand, else from one of the compiler's. A grammar that is malformed, unsupported or
  // too costly is InvalidArgument, naming the field. A full queue is ResourceExhausted.
  void Compile(GrammarSpec spec, Done done);

 private:
  class Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace tandem
