#include "router/text/tokenizer/tokenizer.h"

#include <algorithm>
#include <charconv>
#include <span>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "router/text/tokenizer/tiktoken.h"
#include "router/text/tokenizer/tokenizer_files.h"

namespace tandem {
namespace {

// BPE indexes a word with 32 bits, after normalization has perhaps grown it.
constexpr size_t kMaxTextBytes = 30 << 20;

absl::Status CheckText(std::string_view text) {
  if (text.size() > kMaxTextBytes) {
    return absl::InvalidArgumentError(
        absl::StrCat("the text has ", text.size(), " bytes; the limit is ", kMaxTextBytes));
  }
  if (const std::optional<size_t> offset = FindInvalidUtf8(text)) {
    return absl::InvalidArgumentError(
        absl::StrCat("the text is not valid UTF-8 at byte ", *offset));
  }
  return absl::OkStatus();
}

std::string DecodeToken(const DecoderSpec& decoder, std::string token) {
  for (const auto& [from, to] : decoder.replacements) absl::StrReplaceAll({{from, to}}, &token);
  if (decoder.byte_level) return UnspellBytes(token).value_or(token);
  if (decoder.decoding.byte_fallback && token.size() == 6 && token.starts_with("<0x") &&
      token.back() == '>') {
    uint8_t byte = 0;
    if (std::from_chars(&token[3], &token[5], byte, 16).ptr == &token[5]) token.assign(1, byte);
  }
  return token;
}

// DeepSeek's files do not call <｜User｜> and its like special, but no message may forge them.
bool IsDeepSeekMarkup(std::string_view token) {
  constexpr std::string_view kBar = "｜";
  return token.find(kBar) != token.rfind(kBar);
}

// Copies `range` of `text` with the literal spans that reach into it.
MarkedText Slice(std::string_view text, std::span<const TextSpan> spans, TextSpan range) {
  MarkedText slice{std::string(text.substr(range.begin, range.end - range.begin))};
  for (auto span = std::ranges::upper_bound(spans, range.begin, {}, &TextSpan::end);
       span != spans.end() && span->begin < range.end; ++span) {
    slice.literal_spans.push_back({std::max(span->begin, range.begin) - range.begin,
                                   std::min(span->end, range.end) - range.begin});
  }
  return slice;
}

}  // namespace

struct Tokenizer::Encoder {
  Bpe bpe;
  std::vector<NormalizerStep> normalizer;
  std::vector<PreTokenizerStep> pre_tokenizer;
  std::vector<TokenId> prefix;
  std::vector<TokenId> suffix;
  AddedTokenFinder raw_tokens;
  AddedTokenFinder normalized_tokens;
  Vocabulary added_ids;

  absl::StatusOr<std::vector<TokenId>> Encode(std::string_view text,
                                              std::span<const TextSpan> literal_spans) const;
};

absl::StatusOr<std::vector<TokenId>> Tokenizer::Encoder::Encode(
    std::string_view text, std::span<const TextSpan> literal_spans) const {
  RETURN_IF_ERROR(CheckText(text));
  std::vector<TokenId> ids;
  Bpe::Scratch scratch;
  const auto encode_word = [&](std::string_view word) { bpe.Encode(word, scratch, ids); };
  for (const auto& [range, raw_token] : raw_tokens.Cut(text, literal_spans)) {
    MarkedText part = Slice(text, literal_spans, range);
    RETURN_IF_ERROR(Normalize(normalizer, part));
    const std::string_view normalized = part.text;
    for (const auto& [words, token] : normalized_tokens.Cut(normalized, part.literal_spans)) {
      RETURN_IF_ERROR(PreTokenize(pre_tokenizer,
                                  normalized.substr(words.begin, words.end - words.begin),
                                  range.begin == 0 && words.begin == 0, encode_word));
      if (token != nullptr) ids.push_back(token->id);
    }
    if (raw_token != nullptr) ids.push_back(raw_token->id);
  }
  return ids;
}

Tokenizer::Tokenizer() = default;
Tokenizer::~Tokenizer() = default;

absl::StatusOr<std::unique_ptr<Tokenizer>> Tokenizer::Load(
    const std::filesystem::path& model_folder) {
  std::error_code ignored;
  const bool tiktoken = !std::filesystem::exists(model_folder / "tokenizer.json", ignored) &&
                        std::filesystem::exists(model_folder / "tiktoken.model", ignored);
  ASSIGN_OR_RETURN(TokenizerSpec spec,
                   tiktoken ? ReadTiktokenFiles(model_folder) : ReadTokenizerFiles(model_folder));
  const auto invalid = [&](std::string_view message) {
    return absl::InvalidArgumentError(
        absl::StrCat((model_folder / "tokenizer.json").string(), ": ", message));
  };
  std::unique_ptr<Tokenizer> tokenizer(new Tokenizer);
  tokenizer->decoding_ = spec.decoder.decoding;
  tokenizer->pieces_.resize(spec.size);
  tokenizer->special_.resize(spec.size);
  for (const auto& [token, id] : spec.bpe.vocabulary) {
    if (!tokenizer->pieces_[id].empty()) {
      return invalid(absl::StrCat("model.vocab gives the id ", id, " to two tokens"));
    }
    tokenizer->pieces_[id] = DecodeToken(spec.decoder, token);
  }
  absl::flat_hash_set<TokenId> special;
  for (const AddedToken& token : spec.added_tokens) {
    if (token.special) special.insert(token.id);
  }
  absl::StatusOr<Bpe> bpe = Bpe::Create(std::move(spec.bpe), std::move(special));
  if (!bpe.ok()) return invalid(bpe.status().message());
  tokenizer->encoder_ = std::make_unique<Encoder>(
      Encoder{*std::move(bpe), std::move(spec.normalizer), std::move(spec.pre_tokenizer),
              std::move(spec.prefix), std::move(spec.suffix)});

  Encoder& encoder = *tokenizer->encoder_;
  for (AddedToken& token : spec.added_tokens) {
    encoder.added_ids[token.content] = token.id;
    MarkedText sought{token.content};
    if (token.normalized) {
      RETURN_IF_ERROR(Normalize(encoder.normalizer, sought));
    }
    tokenizer->special_[token.id] = token.special;
    tokenizer->pieces_[token.id] =
        token.special ? token.content : DecodeToken(spec.decoder, sought.text);
    token.content = std::move(sought.text);
    token.special = token.special || IsDeepSeekMarkup(token.content);
    AddedTokenFinder& finder = token.normalized ? encoder.normalized_tokens : encoder.raw_tokens;
    finder.Add(std::move(token));
  }
  return tokenizer;
}

absl::StatusOr<std::vector<TokenId>> Tokenizer::EncodeText(std::string_view text) const {
  ASSIGN_OR_RETURN(std::vector<TokenId> ids, encoder_->Encode(text, {}));
  const std::vector<TokenId>& prefix = encoder_->prefix;
  if (std::ranges::mismatch(prefix, ids).in1 != prefix.end()) {
    ids.insert(ids.begin(), prefix.begin(), prefix.end());
  }
  ids.insert(ids.end(), encoder_->suffix.begin(), encoder_->suffix.end());
  return ids;
}

absl::StatusOr<std::vector<TokenId>> Tokenizer::EncodePrompt(const MarkedText& prompt) const {
  std::vector<TextSpan> spans;
  size_t previous_end = 0;
  for (const TextSpan& span : prompt.literal_spans) {
    if (span.begin < previous_end || span.end < span.begin || span.end > prompt.text.size()) {
      return absl::InternalError(absl::StrCat("the literal span [", span.begin, ", ", span.end,
                                              ") is out of order or outside the prompt"));
    }
    previous_end = span.end;
    if (span.begin < span.end) spans.push_back(span);
  }
  if (prompt.breaks.empty()) return encoder_->Encode(prompt.text, spans);
  RETURN_IF_ERROR(CheckText(prompt.text));
  std::vector<TokenId> ids;
  TextSpan range;
  for (size_t i = 0; i <= prompt.breaks.size(); ++i) {
    range = {range.end, i < prompt.breaks.size() ? prompt.breaks[i] : prompt.text.size()};
    if (range.end < range.begin || range.end > prompt.text.size()) {
      return absl::InternalError(
          absl::StrCat("the break at ", range.end, " is out of order or outside the prompt"));
    }
    const MarkedText part = Slice(prompt.text, spans, range);
    ASSIGN_OR_RETURN(const std::vector<TokenId> more,
                     encoder_->Encode(part.text, part.literal_spans));
    ids.insert(ids.end(), more.begin(), more.end());
  }
  return ids;
}

std::optional<TokenId> Tokenizer::Find(std::string_view token) const {
  const auto added = encoder_->added_ids.find(token);
  return added == encoder_->added_ids.end() ? encoder_->bpe.Find(token) : added->second;
}

}  // namespace tandem
