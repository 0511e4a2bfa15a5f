// A model's output in every family's format. How it is cut must not change what is read from it.

#include <nlohmann/json.hpp>

#include "router/text/output/output_parser.h"
#include "router/text/tokenizer/unicode.h"
#include "tests/fuzz/fuzz.h"

namespace tandem {
namespace {

// The joined pieces of `text`, which is cut between characters after each `stride` bytes.
OutputPiece Read(const OutputPlan& plan, std::string_view text, size_t stride) {
  OutputParser parser(plan, /*call_id_seed=*/1);
  OutputPiece whole;
  const auto join = [&](const OutputPiece& piece) {
    CHECK(!FindInvalidUtf8(piece.text) && !FindInvalidUtf8(piece.reasoning));
    whole.text += piece.text;
    whole.reasoning += piece.reasoning;
    for (const CallPiece& call : piece.calls) {
      CHECK(!FindInvalidUtf8(call.arguments));
      if (call.index == whole.calls.size()) whole.calls.push_back({call.index, call.id, call.name});
      whole.calls.at(call.index).arguments += call.arguments;
    }
  };
  while (!text.empty()) {
    size_t size = std::min(stride, text.size());
    while (size < text.size() && (text[size] & 0xC0) == 0x80) ++size;
    join(parser.Add(text.substr(0, size)));
    text.remove_prefix(size);
  }
  join(parser.Finish());
  if (parser.has_whole_calls()) {
    for (const CallPiece& call : whole.calls) CHECK(Json::accept(call.arguments)) << call.arguments;
  }
  return whole;
}

const Framing& FramingOf(const ToolFormat* format) {
  if (format == &KimiK3Format()) return kKimiK3Framing;
  if (format == &HarmonyFormat()) return kHarmonyFraming;
  if (format == &Gemma4Format()) return kGemma4Framing;
  return format == &MistralFormat() ? kMistralFraming : kThinkTags;
}

}  // namespace

void Fuzz(std::string_view input) {
  if (FindInvalidUtf8(input)) return;  // The detokenizer gives none.
  for (const ToolFormat* format :
       {&HermesFormat(), &Llama3Format(), &QwenXmlFormat(), &GlmFormat(), &DeepSeekV3Format(),
        &DeepSeekV31Format(), &DeepSeekV32Format(), &DeepSeekV4Format(), &KimiK2Format(),
        &KimiK3Format(), &MiniMaxM2Format(), &MistralFormat(), &MistralListFormat(),
        &Gemma4Format(), &HarmonyFormat(), &GeneralFormat()}) {
    const OutputPlan plan = {
        .reasoning = input.size() % 4 == 0 ? Reasoning::kOpened : Reasoning::kPossible,
        .calls = format,
        .tools = {{"f", R"({"properties": {"s": {"type": "string"}, "n": {"type": "integer"}}})"}},
        .single_call = input.size() % 3 == 0,
        .framing = &FramingOf(format)};
    CHECK(Read(plan, input, input.size()) == Read(plan, input, 1 + input.size() % 5))
        << format->name();
  }
}

}  // namespace tandem
