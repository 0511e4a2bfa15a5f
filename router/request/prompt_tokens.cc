#include "router/request/prompt_tokens.h"

#include <algorithm>
#include <optional>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "router/text/invalid.h"

namespace tandem {
namespace {

// A prompt that is a little too long is still counted to its end, so that the error can say by how
// much: up to twice the context, or this many tokens.
constexpr size_t kAlwaysCounted = 4096;
// A text's last tokens can only be found from its start, so truncation has a limit of its own.
constexpr size_t kMaxTokensToTruncate = 1 << 20;

// How many tokens truncate_prompt_tokens keeps, if it is set.
absl::StatusOr<std::optional<size_t>> TokensToKeep(const v1::GenerateRequest& request,
                                                   uint32_t context_length) {
  if (!request.has_truncate_prompt_tokens()) return std::nullopt;
  const int32_t wanted = request.truncate_prompt_tokens();
  if (wanted > 0) return wanted;
  if (wanted != -1) {
    return Invalid("truncate_prompt_tokens is ", wanted,
                   "; it must be 1 or more, or -1 for what fits the context");
  }
  if (context_length == 0) {
    return absl::UnavailableError(
        "truncate_prompt_tokens is -1, but no replica is ready to say what the context is; try "
        "again later");
  }
  const v1::Stopping& stopping = request.stopping();
  const uint32_t output = stopping.has_max_tokens() ? stopping.max_tokens() : 1;
  if (output >= context_length) {
    return Invalid("truncate_prompt_tokens is -1, but an output of ", output,
                   " tokens leaves no room for the prompt in a context of ", context_length,
                   "; lower max_tokens");
  }
  return context_length - output;
}

// The prompt's tokens, without the special ones that the tokenizer adds, such as BOS.
absl::StatusOr<std::vector<TokenId>> BareTokens(const v1::GenerateRequest& request,
                                                const MarkedText& chat, const ServedModel& model,
                                                uint32_t context_length) {
  if (request.has_tokens()) return model.CheckIds(request.tokens().ids(), "tokens.ids");
  if (!request.has_text() && !request.has_chat()) {
    return Invalid("the request has no prompt: set text, tokens or chat");
  }
  const bool truncates = request.has_truncate_prompt_tokens();
  const size_t context = context_length > 0 ? context_length : model.max_positions;
  const size_t limit = std::max(2 * context, truncates ? kMaxTokensToTruncate : kAlwaysCounted);
  absl::StatusOr<std::vector<TokenId>> tokens =
      request.has_chat() ? model.tokenizer->EncodePrompt(chat, limit)
                         : model.tokenizer->EncodeBareText(request.text(), limit);
  if (!absl::IsOutOfRange(tokens.status())) return tokens;

  const std::string fact = absl::StrCat("prompt has more than ", limit, " tokens");
  if (truncates) return Invalid(fact, ", which is too many to truncate; send less of it");
  if (context_length == 0) {
    return absl::UnavailableError(fact + ", and no replica is ready to say what the context is");
  }
  return Invalid(fact, "; the context is ", context_length, " (see --context)");
}

void KeepLast(size_t count, std::vector<TokenId>& tokens) {
  if (tokens.size() > count) tokens.erase(tokens.begin(), tokens.end() - count);
}

}  // namespace

absl::StatusOr<std::vector<TokenId>> PromptTokens(const v1::GenerateRequest& request,
                                                  const MarkedText& chat, const ServedModel& model,
                                                  uint32_t context_length) {
  ASSIGN_OR_RETURN(const std::optional<size_t> keep, TokensToKeep(request, context_length));
  ASSIGN_OR_RETURN(std::vector<TokenId> tokens, BareTokens(request, chat, model, context_length));
  // Token ids are taken as they are, as in vLLM.
  const bool adds_special =
      !request.has_tokens() &&
      (request.has_add_special_tokens() ? request.add_special_tokens() : request.has_text());
  if (keep) {
    // The tokenizer's own tokens count towards the limit, and are not what is cut.
    const size_t own = adds_special ? model.tokenizer->AddSpecialTokens({}).size() : 0;
    KeepLast(*keep - std::min(own, *keep), tokens);
  }
  if (adds_special) tokens = model.tokenizer->AddSpecialTokens(std::move(tokens));
  if (keep) KeepLast(*keep, tokens);

  if (tokens.empty()) return Invalid("prompt has no tokens");
  if (context_length > 0 && tokens.size() > context_length) {
    return Invalid("prompt has ", tokens.size(), " tokens; the context is ", context_length,
                   " (see --context)");
  }
  if (const TokenId highest = std::ranges::max(tokens); highest >= model.vocab_size) {
    return Invalid("prompt has token ", highest, ", which only the tokenizer knows; the model has ",
                   model.vocab_size, " tokens");
  }
  tokens.shrink_to_fit();
  return tokens;
}

}  // namespace tandem
