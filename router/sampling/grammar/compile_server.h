#pragma once

// A client's grammar can take any time and memory to compile, so each compile gets a process that
// can be killed. Forking the router for it would be unsafe, since the copy may need a lock that
// another thread held. Starting a program for each would index the vocabulary each time. So the
// router starts its own program once more, as a fork server with one thread and its own index:
//
//   router --vocabulary, then a socket for each compile--> compile server
//      ^                                                      | fork
//      +---------- the grammar and its result ----------> monitor --RunInChild--> compile
//
// Each of these processes is killed when its parent ends.

#include <memory>
#include <optional>
#include <string>

#include "absl/functional/any_invocable.h"
#include "absl/status/statusor.h"
#include "proto/runtime/mutex.h"
#include "proto/runtime/process.h"
#include "router/sampling/grammar/child_process.h"
#include "router/sampling/grammar/grammar.h"
#include "router/sampling/grammar/grammar_vocabulary.h"
#include "router/sampling/grammar/message_socket.h"

namespace tandem {

// A program that compiles grammars must call this first in `main`. If the process was started as a
// compile server, this serves and never returns.
void RunIfCompileServer(int argc, char** argv);

// The router's handle on its compile server, which it starts whenever none runs. The server dies
// with the thread that started it, so call this from threads that last. Thread-safe.
class CompileServer {
 public:
  // `vocabulary` is called for each start.
  explicit CompileServer(absl::AnyInvocable<GrammarVocabulary() const> vocabulary)
      : vocabulary_(std::move(vocabulary)) {}

  // Starts the server ahead of the first compile. It indexes the vocabulary after this returns.
  absl::Status Start() ABSL_LOCKS_EXCLUDED(mutex_);

  // Waits for what XGrammarAdapter::Compile gives. Fails as RunInChild does, and with Cancelled
  // after Stop.
  absl::StatusOr<std::string> Compile(const GrammarSpec& spec, const ChildLimits& limits)
      ABSL_LOCKS_EXCLUDED(mutex_);

  // Ends the compiles in flight, and refuses later ones.
  void Stop() ABSL_LOCKS_EXCLUDED(mutex_);

 private:
  absl::Status StartUnlessRunning() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // Returns a socket to a new monitor.
  absl::StatusOr<MessageSocket> Connect() ABSL_LOCKS_EXCLUDED(mutex_);

  const absl::AnyInvocable<GrammarVocabulary() const> vocabulary_;
  Mutex mutex_;
  std::unique_ptr<ChildProcess> process_ ABSL_GUARDED_BY(mutex_);
  std::optional<MessageSocket> control_ ABSL_GUARDED_BY(mutex_);  // The server's standard input.
  bool stopped_ ABSL_GUARDED_BY(mutex_) = false;
};

}  // namespace tandem
