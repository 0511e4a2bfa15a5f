#include "router/api/openai/openai_api.h"

#include <nlohmann/json.hpp>
#include <string>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "router/api/openai/completion_reply.h"
#include "router/api/openai/errors.h"
#include "router/api/openai/json_field.h"
#include "router/api/page/page.h"

namespace tandem {
namespace {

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
  return entry;
}

HttpReply ListModels(const v1::GetModelResponse& model) {
  Json list;
  list["object"] = "list";
  list["data"].push_back(ModelEntry(model));
  return {.body = ToText(list)};
}

HttpReply DescribeModel(std::string_view name, const v1::GetModelResponse& model) {
  if (name == model.name()) return {.body = ToText(ModelEntry(model))};
  return ErrorReply(absl::NotFoundError(
      absl::StrCat("model is \"", name, "\"; this server has \"", model.name(), "\"")));
}

HttpReply Health(const v1::GetModelResponse& model) {
  if (model.ready_replicas() == 0) return ErrorReply(503, "no replica is ready");
  Json health;
  health["status"] = "ok";
  health["ready_replicas"] = model.ready_replicas();
  return {.body = ToText(health)};
}

HttpReply WrongMethod(const HttpRequest& request, std::string_view allow) {
  HttpReply reply =
      ErrorReply(405, absl::StrCat(request.path, " takes ", allow, ", not ", request.method));
  reply.allow = allow;
  return reply;
}

// Answers every path but the two that generate.
HttpReply AnswerQuery(const HttpRequest& request, const Inference& inference) {
  const std::string_view path = request.path;
  std::string_view name = path;
  const bool names_model = absl::ConsumePrefix(&name, "/v1/models/");
  if (!names_model && path != "/v1/models" && path != "/health" && path != "/metrics") {
    return ErrorReply(404, absl::StrCat("there is no ", path, "; the paths are ",
                                        "/v1/chat/completions, /v1/completions, /v1/models, "
                                        "/metrics and /health"));
  }
  if (request.method != "GET") return WrongMethod(request, "GET, HEAD");
  if (path == "/metrics") {
    return {.body = inference.Metrics(), .content_type = "text/plain; version=0.0.4"};
  }
  if (path == "/health" && inference.GetStatus().draining()) {
    return ErrorReply(503, "the router is shutting down");
  }
  const v1::GetModelResponse model = inference.GetModel();
  if (names_model) return DescribeModel(name, model);
  return path == "/health" ? Health(model) : ListModels(model);
}

}  // namespace

Caller OpenAiApi::Identify(std::string_view authorization, std::string_view request_id) const {
  return inference_.Identify(authorization, request_id);
}

std::shared_ptr<PendingReply> OpenAiApi::Handle(HttpRequest request, Exchange& exchange) {
  const bool chat = request.path == "/v1/chat/completions";
  if (const std::optional<HttpReply> page = AnswerPage(request, inference_)) {
    exchange.Reply(*page);
  } else if (!request.caller.access.ok() && request.path != "/health") {
    exchange.Reply(ErrorReply(request.caller.access));
  } else if (!chat && request.path != "/v1/completions") {
    exchange.Reply(AnswerQuery(request, inference_));
  } else if (request.method != "POST") {
    exchange.Reply(WrongMethod(request, "POST"));
  } else {
    const CompletionKind kind = chat ? CompletionKind::kChat : CompletionKind::kText;
    return StartCompletion(kind, std::move(request), inference_, exchange);
  }
  return nullptr;
}

HttpReply OpenAiApi::Refusal(int status, std::string_view message) const {
  return ErrorReply(status, message);
}

}  // namespace tandem
