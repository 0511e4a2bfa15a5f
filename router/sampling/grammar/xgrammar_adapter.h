#pragma once

#include <cstddef>
#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "router/sampling/grammar/grammar.h"
#include "router/sampling/grammar/grammar_vocabulary.h"
#include "router/sampling/grammar/memory_account.h"

namespace tandem {

// XGrammar, set up for one vocabulary. Thread-safe.
class XGrammarAdapter {
 public:
  struct Loaded {
    std::shared_ptr<const GrammarState> start;  // To be cloned for each output.
    size_t bytes = 0;
  };

  // Sorts the vocabulary, which takes a while. Up to `mask_bytes` of masks are cached. Loaded
  // grammars and their long outputs count in `account`.
  XGrammarAdapter(GrammarVocabulary vocabulary, size_t mask_bytes,
                  std::shared_ptr<MemoryAccount> account);
  ~XGrammarAdapter();

  // Gives the compiled grammar, serialized for Load. A bad spec may take any time and memory,
  // overflow the stack or throw std::bad_alloc: the router calls this through a CompileServer.
  absl::StatusOr<std::string> Compile(const GrammarSpec& spec) const;

  absl::StatusOr<Loaded> Load(const std::string& compiled) const;

 private:
  struct Vocabulary;
  class State;

  std::shared_ptr<const Vocabulary> vocabulary_;
};

}  // namespace tandem
