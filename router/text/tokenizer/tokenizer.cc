#include "router/text/tokenizer/tokenizer.h"

#include <algorithm>
#include <charconv>
#include <span>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "router/text/tokenizer/tekken.h"
#include "router/text/tokenizer/tiktoken.h"
#include "router/text/tokenizer/tokenizer_files.h"

namespace tandem {
namespace {

constexpr size_t kMaxTextBytes = 30 << 20;
// Merging takes about 40 bytes of memory for each byte of a word. Llama 2's kind of tokenizer takes
// a whole text as one word, and this is about half a million of its tokens.
constexpr size_t kMaxWordBytes = 3 << 20;
// Unicode's normal forms leave a text at least a quarter of its bytes.
constexpr size_t kMaxShrinking = 4;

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

std::string DecodeToken(const DetokenizerSpec& decoder, std::string token) {
  for (const auto& [from, to] : decoder.replacements) absl::StrReplaceAll({{from, to}}, &token);
  if (decoder.byte_level) return UnspellBytes(token).value_or(token);
  if (decoder.decoding.byte_fallback && token.size() == 6 && token.starts_with("<0x") &&
      token.back() == '>') {
    uint8_t byte = 0;
    if (std::from_chars(&token[3], &token[5], byte, 16).ptr == &token[5]) token.assign(1, byte);
  }
  return token;
}

// Files may not call these special, but no message may forge them: DeepSeek's <｜User｜> and its
// like, and the tags around MiniMax's calls.
bool IsChatMarkup(std::string_view token) {
  constexpr std::string_view kBar = "｜";
  return token.find(kBar) != token.rfind(kBar) || token.ends_with("minimax:tool_call>");
}

absl::StatusOr<TokenizerSpec> ReadAnyTokenizer(const std::filesystem::path& model_folder) {
  if (ReadsTekken(model_folder)) return ReadTekkenFile(model_folder);
  std::error_code ignored;
  const bool tiktoken = !std::filesystem::exists(model_folder / "tokenizer.json", ignored) &&
                        std::filesystem::exists(model_folder / "tiktoken.model", ignored);
  return tiktoken ? ReadTiktokenFiles(model_folder) : ReadTokenizerFiles(model_folder);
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
  size_t longest_token = 1;  // In bytes, as the vocabulary spells it. No text of a token is longer.

  // Appends to `ids`. Fails with OutOfRange as soon as it is certain that they will number more
  // than `max_tokens`.
  absl::Status Encode(std::string_view text, std::span<const TextSpan> literal_spans,
                      size_t max_tokens, std::vector<TokenId>& ids) const;
};

absl::Status Tokenizer::Encoder::Encode(std::string_view text,
                                        std::span<const TextSpan> literal_spans, size_t max_tokens,
                                        std::vector<TokenId>& ids) const {
  const auto check_count = [&](size_t count) {
    if (count <= max_tokens) return absl::OkStatus();
    return absl::OutOfRangeError(absl::StrCat("the text has more than ", max_tokens, " tokens"));
  };
  RETURN_IF_ERROR(check_count(text.size() / (kMaxShrinking * longest_token)));
  RETURN_IF_ERROR(CheckText(text));
  Bpe::Scratch scratch;
  const auto encode_word = [&](std::string_view word) -> absl::Status {
    RETURN_IF_ERROR(check_count(word.size() / longest_token));
    if (word.size() > kMaxWordBytes) {
      return absl::InvalidArgumentError(absl::StrCat(
          "the text has a run of ", word.size(),
          " bytes that the tokenizer takes as one word; the limit is ", kMaxWordBytes));
    }
    bpe.Encode(word, scratch, ids);
    return check_count(ids.size());
  };
  const auto add_token = [&](const AddedToken* token) {
    if (token != nullptr) ids.push_back(token->id);
    return check_count(ids.size());
  };
  for (const auto& [range, raw_token] : raw_tokens.Cut(text, literal_spans, max_tokens)) {
    MarkedText part = Slice(text, literal_spans, range);
    RETURN_IF_ERROR(Normalize(normalizer, part));
    const std::string_view normalized = part.text;
    for (const auto& [words, token] :
         normalized_tokens.Cut(normalized, part.literal_spans, max_tokens)) {
      RETURN_IF_ERROR(PreTokenize(pre_tokenizer,
                                  normalized.substr(words.begin, words.end - words.begin),
                                  range.begin == 0 && words.begin == 0, encode_word));
      RETURN_IF_ERROR(add_token(token));
    }
    RETURN_IF_ERROR(add_token(raw_token));
  }
  return absl::OkStatus();
}

Tokenizer::Tokenizer() = default;
Tokenizer::~Tokenizer() = default;

absl::StatusOr<std::unique_ptr<Tokenizer>> Tokenizer::Load(
    const std::filesystem::path& model_folder) {
  ASSIGN_OR_RETURN(TokenizerSpec spec, ReadAnyTokenizer(model_folder));
  const auto invalid = [&](std::string_view message) {
    return absl::InvalidArgumentError(
        absl::StrCat((model_folder / "tokenizer.json").string(), ": ", message));
  };
  std::unique_ptr<Tokenizer> tokenizer(new Tokenizer);
  tokenizer->decoding_ = spec.decoder.decoding;
  tokenizer->pieces_.resize(spec.size);
  tokenizer->special_.resize(spec.size);
  size_t longest_token = 1;
  for (const auto& [token, id] : spec.bpe.vocabulary) {
    longest_token = std::max(longest_token, token.size());
    if (!tokenizer->pieces_[id].empty()) {
      return invalid(absl::StrCat("model.vocab gives the id ", id, " to two tokens"));
    }
    tokenizer->pieces_[id] = DecodeToken(spec.decoder, token);
  }
  absl::flat_hash_set<TokenId> special;
  for (const AddedToken& token : spec.added_tokens) {
    if (token.special) special.insert(token.id);
    longest_token = std::max(longest_token, token.content.size());
  }
  absl::StatusOr<Bpe> bpe = Bpe::Create(std::move(spec.bpe), std::move(special));
  if (!bpe.ok()) return invalid(bpe.status().message());
  tokenizer->encoder_ = std::make_unique<Encoder>(
      Encoder{*std::move(bpe), std::move(spec.normalizer), std::move(spec.pre_tokenizer),
              std::move(spec.prefix), std::move(spec.suffix)});

  Encoder& encoder = *tokenizer->encoder_;
  encoder.longest_token = longest_token;
  for (AddedToken& token : spec.added_tokens) {
    encoder.added_ids[token.content] = token.id;
    MarkedText sought{token.content};
    if (token.normalized) {
      RETURN_IF_ERROR(Normalize(encoder.normalizer, sought));
    }
    tokenizer->special_[token.id] = token.special;
    tokenizer->pieces_[token.id] =
        token.special || token.is_markup ? token.content : DecodeToken(spec.decoder, sought.text);
    token.content = std::move(sought.text);
    token.special = token.special || token.is_markup || IsChatMarkup(token.content);
    AddedTokenFinder& finder = token.normalized ? encoder.normalized_tokens : encoder.raw_tokens;
    finder.Add(std::move(token));
  }
  return tokenizer;
}

absl::StatusOr<std::vector<TokenId>> Tokenizer::EncodeText(std::string_view text) const {
  ASSIGN_OR_RETURN(std::vector<TokenId> ids, EncodeBareText(text));
  return AddSpecialTokens(std::move(ids));
}

absl::StatusOr<std::vector<TokenId>> Tokenizer::EncodeBareText(std::string_view text,
                                                               size_t max_tokens) const {
  std::vector<TokenId> ids;
  RETURN_IF_ERROR(encoder_->Encode(text, {}, max_tokens, ids));
  return ids;
}

std::vector<TokenId> Tokenizer::AddSpecialTokens(std::vector<TokenId> ids) const {
  const std::vector<TokenId>& prefix = encoder_->prefix;
  if (std::ranges::mismatch(prefix, ids).in1 != prefix.end()) {
    ids.insert(ids.begin(), prefix.begin(), prefix.end());
  }
  ids.insert(ids.end(), encoder_->suffix.begin(), encoder_->suffix.end());
  return ids;
}

absl::StatusOr<std::vector<TokenId>> Tokenizer::EncodePrompt(const MarkedText& prompt,
                                                             size_t max_tokens) const {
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
  std::vector<TokenId> ids;
  if (prompt.breaks.empty()) {
    RETURN_IF_ERROR(encoder_->Encode(prompt.text, spans, max_tokens, ids));
    return ids;
  }
  RETURN_IF_ERROR(CheckText(prompt.text));
  TextSpan range;
  for (size_t i = 0; i <= prompt.breaks.size(); ++i) {
    range = {range.end, i < prompt.breaks.size() ? prompt.breaks[i] : prompt.text.size()};
    if (range.end < range.begin || range.end > prompt.text.size()) {
      return absl::InternalError(
          absl::StrCat("the break at ", range.end, " is out of order or outside the prompt"));
    }
    const MarkedText part = Slice(prompt.text, spans, range);
    RETURN_IF_ERROR(encoder_->Encode(part.text, part.literal_spans, max_tokens, ids));
  }
  return ids;
}

std::optional<TokenId> Tokenizer::Find(std::string_view token) const {
  const auto added = encoder_->added_ids.find(token);
  return added == encoder_->added_ids.end() ? encoder_->bpe.Find(token) : added->second;
}

}  // namespace tandem
