// tokenizer.json or tiktoken.model, then after a form feed tokenizer_config.json, then a text.

#include "absl/strings/str_split.h"
#include "router/text/tokenizer/detokenizer.h"
#include "router/text/tokenizer/unicode.h"
#include "tests/fuzz/fuzz.h"

namespace tandem {

void Fuzz(std::string_view input) {
  std::vector<std::string_view> parts = absl::StrSplit(input, absl::MaxSplits('\f', 2));
  parts.resize(3, "{}");
  std::filesystem::remove(Scratch().path() / "tokenizer.json");
  Scratch().Write(parts[0].starts_with('{') ? "tokenizer.json" : "tiktoken.model", parts[0]);
  Scratch().Write("tokenizer_config.json", parts[1]);
  const auto tokenizer = Tokenizer::Load(Scratch().path());
  if (!tokenizer.ok()) return;
  const MarkedText prompt = {std::string(parts[2]), {{0, parts[2].size() / 2}}, {}};
  for (const auto& ids : {(*tokenizer)->EncodeText(parts[2]), (*tokenizer)->EncodePrompt(prompt)}) {
    Detokenizer detokenizer(**tokenizer, {.starts_text = true, .keep_special = true});
    for (const TokenId id : ids.value_or(std::vector<TokenId>())) {
      CHECK(id >= 0 && id < (*tokenizer)->size()) << id;
      CHECK(!FindInvalidUtf8(detokenizer.Add(id)));
    }
    CHECK(!FindInvalidUtf8(detokenizer.Finish()));
  }
}

}  // namespace tandem
