#pragma once

#include <chrono>
#include <cstddef>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "proto/sampling/token.h"
#include "router/sampling/grammar/grammar.h"
#include "router/text/tokenizer/tokenizer.h"

namespace tandem {

struct GrammarLimits {
  // The processor time of one compile.
  std::chrono::milliseconds cpu_time = std::chrono::seconds(20);
  // How long one compile may last on a machine that is too busy to give it that time.
  std::chrono::milliseconds wall_time = std::chrono::seconds(120);
  // For everything but the vocabulary's index: three quarters for the child processes together, up
  // to 4 GiB, and the rest for compiled grammars, their masks and what long outputs remember.
  size_t memory_bytes = size_t{6} << 30;
};

// Compiles and caches grammars for one model. Thread-safe. Each compile runs in a short-lived,
// low-priority child process, so that one which overruns its time or memory can be killed.
// The program's `main` must call RunIfCompileServer.
class GrammarCompiler {
 public:
  using Done = std::function<void(absl::StatusOr<std::unique_ptr<GrammarState>>)>;

  // Cheap: the vocabulary is indexed on first use, off the calling thread. `tokenizer` must outlive
  // the compiler; the states need neither. `vocab_size` is the model's, and may differ from the
  // tokenizer's.
  GrammarCompiler(const Tokenizer& tokenizer, int vocab_size, std::vector<TokenId> end_tokens,
                  GrammarLimits limits);

  // Stops the compiles in flight and answers their callers with Cancelled. Not from within `done`.
  ~GrammarCompiler();

  // Never blocks. `done` is called exactly once, with no lock held: from the calling thread if the
  // answer is at hand, else from one of the compiler's. A grammar that is malformed, unsupported or
  // too costly is InvalidArgument, naming the field. Having no room or time for it now is
  // ResourceExhausted. Tenants share nothing, so none can tell by timing what another has sent.
  void Compile(const GrammarSpec& spec, const std::string& tenant, Done done);

 private:
  class Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace tandem
