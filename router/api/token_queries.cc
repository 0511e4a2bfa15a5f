#include "router/api/token_queries.h"

#include <ctime>
#include <nlohmann/json.hpp>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "router/api/anthropic/messages_reader.h"
#include "router/api/dialect/settings_reader.h"
#include "router/api/openai/logprobs_writer.h"
#include "router/api/openai/request_reader.h"
#include "router/request/memory_estimates.h"
#include "router/request/model_name.h"

namespace tandem {
namespace {

// The tokens of a request's one prompt, before any truncation.
absl::StatusOr<v1::TokenizeResponse> TokenizePrompt(CompletionRequest request, const Caller& caller,
                                                    const Inference& inference) {
  RETURN_IF_ERROR(CheckModelName(request.settings.model(), inference.GetModel()));
  v1::GenerateRequest& prompt = request.prompts.front();
  v1::TokenizeRequest query;
  if (prompt.has_chat()) {
    *query.mutable_chat() = std::move(*prompt.mutable_chat());
  } else {
    query.set_text(std::move(*prompt.mutable_text()));
  }
  if (request.settings.has_add_special_tokens()) {
    query.set_add_special_tokens(request.settings.add_special_tokens());
  }
  absl::StatusOr<v1::TokenizeResponse> tokens = inference.Tokenize(query, caller);
  if (!tokens.ok()) return RenameFields(tokens.status(), request.field_names);
  return tokens;
}

struct TokenizeOptions {
  bool is_chat = false;
  bool wants_strings = false;
};

absl::StatusOr<TokenizeOptions> ReadTokenizeOptions(std::string_view body) {
  ASSIGN_OR_RETURN(const Json json, ParseBody(body));
  absl::Status error;
  const JsonField root(json, error);
  const JsonField prompt = root["prompt"];
  const TokenizeOptions options = {.is_chat = root["messages"].present(),
                                   .wants_strings = root["return_token_strs"].Bool() == true};
  if (options.is_chat == prompt.present()) prompt.Fail("or messages must be given, and not both");
  prompt.String();
  root["truncate_prompt_tokens"].Unsupported("all of the tokens are given");
  RETURN_IF_ERROR(error);
  return options;
}

RequestDefaults DefaultsOfNow() { return {.unix_time = std::time(nullptr)}; }

// Holds a reply's memory until the reply has been sent.
struct PendingQuery final : PendingReply {
  MemoryLease reply_lease;
};

absl::StatusOr<std::string> RunQuery(TokenQuery query, const HttpRequest& request,
                                     const Inference& inference, MemoryLease& reply_lease) {
  MemoryLease body_lease(request.caller.memory);
  RETURN_IF_ERROR(body_lease.Resize(BytesToParseJson(request.body), "the parsed body"));
  ASSIGN_OR_RETURN(std::string json, query(request, inference));
  RETURN_IF_ERROR(reply_lease.Resize(json.capacity(), "the reply"));
  return json;
}

}  // namespace

absl::StatusOr<std::string> TokenizeQuery(const HttpRequest& request, const Inference& inference) {
  ASSIGN_OR_RETURN(const TokenizeOptions options, ReadTokenizeOptions(request.body));
  const auto read = options.is_chat ? ReadChatRequest : ReadTextRequest;
  ASSIGN_OR_RETURN(CompletionRequest prompt, read(request.body, DefaultsOfNow()));
  ASSIGN_OR_RETURN(const v1::TokenizeResponse tokens,
                   TokenizePrompt(std::move(prompt), request.caller, inference));

  constexpr size_t kBytesPerId = 32;    // As a number, and as text in a string that doubles.
  constexpr size_t kBytesPerByte = 12;  // Of a token's string, escaped, in that same string.
  size_t bytes = kBytesPerId * tokens.ids_size();
  if (options.wants_strings) {
    for (const uint32_t id : tokens.ids()) bytes += kBytesPerByte * inference.Piece(id).size();
  }
  MemoryLease lease(request.caller.memory);
  RETURN_IF_ERROR(lease.Resize(bytes, "the reply"));
  std::string json = absl::StrCat(R"({"count":)", tokens.ids_size(), R"(,"max_model_len":)",
                                  inference.GetModel().context_length(), R"(,"tokens":[)",
                                  absl::StrJoin(tokens.ids(), ","), R"(],"token_strs":)");
  if (!options.wants_strings) return std::move(json) + "null}";
  json += '[';
  const char* separator = "";
  for (const uint32_t id : tokens.ids()) {
    absl::StrAppend(&json, std::exchange(separator, ","), TokenJson(inference.Piece(id)));
  }
  return std::move(json) + "]}";
}

absl::StatusOr<std::string> DetokenizeQuery(const HttpRequest& request,
                                            const Inference& inference) {
  ASSIGN_OR_RETURN(const Json json, ParseBody(request.body));
  absl::Status error;
  const JsonField root(json, error);
  v1::DetokenizeRequest query;
  ReadTokenIds(root["tokens"].Required(), *query.mutable_ids());
  const std::string model = root["model"].String().value_or("");
  root["skip_special_tokens"].Unsupported("the text has all of the tokens", false);
  RETURN_IF_ERROR(error);
  RETURN_IF_ERROR(CheckModelName(model, inference.GetModel()));
  const absl::StatusOr<v1::DetokenizeResponse> text = inference.Detokenize(query, request.caller);
  if (!text.ok()) return RenameFields(text.status(), {{"ids", "tokens"}});
  return ToText({{"prompt", text->text()}});
}

absl::StatusOr<std::string> CountTokensQuery(const HttpRequest& request,
                                             const Inference& inference) {
  ASSIGN_OR_RETURN(CompletionRequest prompt, ReadMessagesRequest(request.body, DefaultsOfNow()));
  ASSIGN_OR_RETURN(const v1::TokenizeResponse tokens,
                   TokenizePrompt(std::move(prompt), request.caller, inference));
  return ToText({{"input_tokens", tokens.ids_size()}});
}

std::shared_ptr<PendingReply> StartTokenQuery(TokenQuery query, ErrorWriter write_error,
                                              HttpRequest request, Inference& inference,
                                              Exchange& exchange) {
  const auto pending = std::make_shared<PendingQuery>();
  const Caller caller = request.caller;
  request.caller.ticket = nullptr;  // Work for a client that has gone must not hold up a drain.
  // The exchange outlives `pending`, so it is there for as long as `weak` has not expired.
  inference.Offload(
      caller, [query, write_error, request = std::move(request), &inference, &exchange,
               mailbox = exchange.mailbox(), weak = std::weak_ptr(pending)] {
        if (weak.expired()) return;
        MemoryLease lease(request.caller.memory, MemoryUse::kReply);
        absl::StatusOr<std::string> json = RunQuery(query, request, inference, lease);
        mailbox->Post([write_error, &exchange, weak, lease = std::move(lease),
                       json = std::move(json)]() mutable {
          const std::shared_ptr<PendingQuery> owner = weak.lock();
          if (!owner) return;
          if (!json.ok())
            return exchange.Reply(write_error(HttpStatusOf(json.status()), json.status()));
          owner->reply_lease = std::move(lease);
          exchange.ReplyWithJson(absl::Cord(*std::move(json)));
        });
      });
  return pending;
}

}  // namespace tandem
