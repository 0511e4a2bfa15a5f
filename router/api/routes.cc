#include "router/api/routes.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <string>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "proto/fingerprint.h"
#include "router/api/anthropic/errors.h"
#include "router/api/anthropic/messages_reader.h"
#include "router/api/anthropic/messages_writer.h"
#include "router/api/dialect/completion_reply.h"
#include "router/api/dialect/json_field.h"
#include "router/api/openai/choices_writer.h"
#include "router/api/openai/errors.h"
#include "router/api/openai/request_reader.h"
#include "router/api/openai/responses_reader.h"
#include "router/api/openai/responses_writer.h"
#include "router/api/page/page.h"
#include "router/api/token_queries.h"
#include "router/api/update_routes.h"
#include "router/api/vllm_probes.h"
#include "router/request/model_name.h"

namespace tandem {
namespace {

struct DialectRoute {
  std::string_view path;
  Dialect dialect;
};

constexpr DialectRoute kDialectRoutes[] = {
    {"/v1/chat/completions", {ReadChatRequest, NewChatWriter, OpenAiError}},
    {"/v1/completions", {ReadTextRequest, NewTextWriter, OpenAiError}},
    {"/inference/v1/generate", {ReadTokensRequest, NewTokensWriter, OpenAiError}},
    {"/v1/responses", {ReadResponsesRequest, NewResponsesWriter, OpenAiError}},
    {"/v1/messages", {ReadMessagesRequest, NewMessagesWriter, AnthropicError}},
};

struct QueryRoute {
  std::string_view path;
  TokenQuery query;
};

constexpr QueryRoute kQueryRoutes[] = {
    {"/v1/messages/count_tokens", CountTokensQuery},
    {"/tokenize", TokenizeQuery},
    {"/detokenize", DetokenizeQuery},
};

ErrorWriter ErrorWriterOf(std::string_view path) {
  return path.starts_with("/v1/messages") ? AnthropicError : OpenAiError;
}

// An error that has only its HTTP status and a message.
HttpReply PlainError(std::string_view path, int status, std::string_view message) {
  return ErrorWriterOf(path)(status, absl::UnknownError(message));
}

Json ModelEntry(const v1::GetModelResponse& model) {
  Json entry;
  entry["id"] = model.name();
  entry["object"] = "model";
  entry["created"] = 0;  // A checkpoint does not say, and clients require the field.
  entry["owned_by"] = "tandem";
  entry["max_model_len"] = model.context_length();
  entry["fingerprints"] = Json::array_t(model.fingerprints().begin(), model.fingerprints().end());
  entry["tandem_version"] = model.tandem_version();
  entry["hub_commit"] = model.hub_commit().empty() ? Json() : Json(model.hub_commit());
  if (!model.weight_version().empty()) entry["weight_version"] = model.weight_version();
  return entry;
}

Json AdapterEntry(const v1::Adapter& adapter, const v1::GetModelResponse& model) {
  Json entry = ModelEntry(model);
  entry["id"] = adapter.name();
  entry["parent"] = model.name();
  entry["adapter_hash"] = adapter.hash();
  for (Json& fingerprint : entry["fingerprints"]) {
    fingerprint = FingerprintWithAdapter(fingerprint.get<std::string>(), adapter.hash());
  }
  return entry;
}

HttpReply ListModels(const v1::GetModelResponse& model) {
  Json list;
  list["object"] = "list";
  Json& entries = list["data"];
  entries.push_back(ModelEntry(model));
  for (const v1::Adapter& adapter : model.adapters()) {
    // Many clients take the first entry.
    const bool is_default = adapter.name() == model.default_adapter();
    entries.insert(is_default ? entries.begin() : entries.end(), AdapterEntry(adapter, model));
  }
  return {.body = ToText(list)};
}

HttpReply DescribeModel(std::string_view name, const v1::GetModelResponse& model) {
  if (const v1::Adapter* adapter = AdapterNamed(name, model)) {
    return {.body = ToText(AdapterEntry(*adapter, model))};
  }
  const absl::Status served = CheckModelName(name, model);
  return served.ok() ? HttpReply{.body = ToText(ModelEntry(model))} : OpenAiError(404, served);
}

HttpReply Health(const Inference& inference) {
  if (inference.GetStatus().draining()) {
    return PlainError("/health", 503, "the router is shutting down");
  }
  const uint32_t ready_replicas = inference.GetModel().ready_replicas();
  if (ready_replicas == 0) return PlainError("/health", 503, "no replica is ready");
  Json health;
  health["status"] = "ok";
  health["ready_replicas"] = ready_replicas;
  return {.body = ToText(health)};
}

HttpReply WrongMethod(const HttpRequest& request, std::string_view allow) {
  HttpReply reply = PlainError(
      request.path, 405, absl::StrCat(request.path, " takes ", allow, ", not ", request.method));
  reply.allow = allow;
  return reply;
}

HttpReply NoSuchPath(std::string_view path) {
  std::string message = absl::StrCat("there is no ", path, "; the paths are ");
  for (const DialectRoute& route : kDialectRoutes) absl::StrAppend(&message, route.path, ", ");
  for (const QueryRoute& route : kQueryRoutes) absl::StrAppend(&message, route.path, ", ");
  return PlainError(path, 404,
                    message + "/v1/models, /version, /server_info, /status, /metrics and /health");
}

// Answers every path that takes no body.
HttpReply AnswerGet(const HttpRequest& request, const Inference& inference) {
  const std::string_view path = request.path;
  std::string_view name = path;
  const bool names_model = absl::ConsumePrefix(&name, "/v1/models/") && !name.empty();
  if (!names_model && path != "/v1/models" && path != "/version" && path != "/health" &&
      path != "/metrics" && path != "/server_info" && path != "/is_paused") {
    return NoSuchPath(path);
  }
  if (request.method != "GET") return WrongMethod(request, "GET, HEAD");
  if (path == "/metrics") {
    return {.body = inference.Metrics(), .content_type = "text/plain; version=0.0.4"};
  }
  if (path == "/health") return Health(inference);
  const v1::GetModelResponse model = inference.GetModel();
  if (path == "/version") return VersionReply(model, inference.trainer_defaults());
  if (path == "/server_info") {
    if (model.fingerprints().empty()) return PlainError(path, 503, "no replica is ready");
    return ServerInfoReply(model, inference.trainer_defaults());
  }
  if (path == "/is_paused") return {.body = ToText({{"is_paused", model.paused()}})};
  return names_model ? DescribeModel(name, model) : ListModels(model);
}

}  // namespace

Caller Routes::Identify(std::string_view authorization, std::string_view request_id) const {
  return inference_.Identify(authorization, request_id);
}

std::shared_ptr<PendingReply> Routes::Handle(HttpRequest request, Exchange& exchange) {
  const ErrorWriter write_error = ErrorWriterOf(request.path);
  const auto* dialect = std::ranges::find(kDialectRoutes, request.path, &DialectRoute::path);
  const auto* query = std::ranges::find(kQueryRoutes, request.path, &QueryRoute::path);
  const bool generates = dialect != std::end(kDialectRoutes);
  const absl::Status& access = request.caller.access;
  if (const std::optional<HttpReply> page = AnswerPage(request, inference_)) {
    exchange.Reply(*page);
  } else if (!access.ok() && request.path != "/health") {
    exchange.Reply(write_error(HttpStatusOf(access), access));
  } else if (!generates && query == std::end(kQueryRoutes) && !IsUpdatePath(request.path)) {
    exchange.Reply(AnswerGet(request, inference_));
  } else if (request.method != "POST") {
    exchange.Reply(WrongMethod(request, "POST"));
  } else if (IsUpdatePath(request.path)) {
    return StartUpdate(request, inference_, exchange);
  } else if (generates) {
    return StartCompletion(dialect->dialect, std::move(request), inference_, exchange);
  } else {
    return StartTokenQuery(query->query, write_error, std::move(request), inference_, exchange);
  }
  return nullptr;
}

HttpReply Routes::Refusal(std::string_view path, int status, std::string_view message) const {
  return PlainError(path, status, message);
}

}  // namespace tandem
