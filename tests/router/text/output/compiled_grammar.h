#pragma once

#include <algorithm>
#include <memory>
#include <string>
#include <string_view>

#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "router/sampling/grammar/xgrammar_adapter.h"
#include "router/text/output/output_grammar.h"
#include "tests/temporary_folder.h"

namespace tandem {

inline constexpr TokenId kEnd = 256;  // Lower ids are bytes.

inline absl::StatusOr<std::shared_ptr<const GrammarState>> Compile(const OutputPlan& plan) {
  static const XGrammarAdapter adapter = [] {
    const TemporaryFolder folder;
    std::string ranks;
    for (int i = 0; i < 256; ++i)
      absl::StrAppend(&ranks, absl::Base64Escape(std::string(1, i)), " ", i, "\n");
    folder.Write("tiktoken.model", ranks);
    folder.Write("tokenizer_config.json",
                 R"({"tokenizer_class": "TikTokenTokenizer", "added_tokens_decoder": {}})");
    return XGrammarAdapter(
        GrammarVocabulary::Of(*Tokenizer::Load(folder.path()).value(), kEnd + 1, {kEnd}),
        /*mask_bytes=*/1 << 20, std::make_shared<MemoryAccount>(SIZE_MAX));
  }();
  const absl::StatusOr<std::string> compiled =
      adapter.Compile(OutputGrammar(plan, std::nullopt).value().value());
  if (!compiled.ok()) return compiled.status();
  return adapter.Load(*compiled).value().start;
}

inline bool Feed(GrammarState& state, std::string_view text) {
  return std::ranges::all_of(text, [&](uint8_t byte) { return state.Accept(byte); });
}

inline bool Matches(const GrammarState& start, std::string_view text) {
  const std::unique_ptr<GrammarState> state = start.Clone();
  return Feed(*state, text) && state->Accept(kEnd);
}

}  // namespace tandem
