#include "router/api/openai/openai_api.h"

#include <nlohmann/json.hpp>
#include <string>
#include <utility>

#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "router/api/http/errors.h"
#include "router/api/openai/completion_reply.h"
#include "router/api/openai/json_field.h"

namespace tandem {
namespace {

Json ModelEntry(const v1::GetModelResponse& model) {
  Json entry;
  entry["id"] = model.name();
  entry["object"] = "model";
  entry["created"] = 0;  // A checkpoint does not say, and clients require the field.
  entry["owned_by"] = "tandem";
  entry["max_model_len"] = model.context_length();
  return entry;
}

HttpReply ListModels(const v1::GetModelResponse& model) {
  Json list;
  list["object"] = "list";
  list["data"].push_back(ModelEntry(model));
  return {.json = ToText(list)};
}

HttpReply DescribeModel(std::string_view name, const v1::GetModelResponse& model) {
  if (name == model.name()) return {.json = ToText(ModelEntry(model))};
  return ErrorReply(absl::NotFoundError(
      absl::StrCat("model is \"", name, "\"; this server has \"", model.name(), "\"")));
}

HttpReply Health(const v1::GetModelResponse& model) {
  if (model.ready_replicas() == 0) return ErrorReply(503, "no replica is ready");
  Json health;
  health["status"] = "ok";
  health["ready_replicas"] = model.ready_replicas();
  return {.json = ToText(health)};
}

HttpReply WrongMethod(const HttpRequest& request, std::string_view path, std::string_view allow) {
  HttpReply reply = ErrorReply(405, absl::StrCat(path, " takes ", allow, ", not ", request.method));
  reply.allow = allow;
  return reply;
}

// The target without its query, and with %XX decoded.
std::string PathOf(std::string_view target) {
  target = target.substr(0, target.find('?'));
  std::string path;
  for (size_t i = 0; i < target.size(); ++i) {
    std::string byte;
    const bool escaped = target[i] == '%' && i + 2 < target.size() &&
                         absl::HexStringToBytes(target.substr(i + 1, 2), &byte);
    path += escaped ? byte[0] : target[i];
    if (escaped) i += 2;
  }
  return path;
}

// Answers every path but the two that generate.
HttpReply Look(const HttpRequest& request, std::string_view path, const Inference& inference) {
  std::string_view name = path;
  const bool names_model = absl::ConsumePrefix(&name, "/v1/models/");
  if (!names_model && path != "/v1/models" && path != "/health" && path != "/metrics") {
    return ErrorReply(404, absl::StrCat("there is no ", path, "; the paths are ",
                                        "/v1/chat/completions, /v1/completions, /v1/models, "
                                        "/metrics and /health"));
  }
  if (request.method != "GET") return WrongMethod(request, path, "GET, HEAD");
  if (path == "/metrics") {
    return {.json = inference.Metrics(), .content_type = "text/plain; version=0.0.4"};
  }
  if (path == "/health" && inference.GetStatus().draining()) {
    return ErrorReply(503, "the router is shutting down");
  }
  const v1::GetModelResponse model = inference.GetModel();
  if (names_model) return DescribeModel(name, model);
  return path == "/health" ? Health(model) : ListModels(model);
}

}  // namespace

std::shared_ptr<PendingReply> HandleRequest(HttpRequest request, Inference& inference,
                                            Exchange& exchange) {
  const std::string path = PathOf(request.target);
  const bool chat = path == "/v1/chat/completions";
  if (!request.caller.access.ok() && path != "/health") {
    exchange.Reply(ErrorReply(request.caller.access));
  } else if (!chat && path != "/v1/completions") {
    exchange.Reply(Look(request, path, inference));
  } else if (request.method != "POST") {
    exchange.Reply(WrongMethod(request, path, "POST"));
  } else {
    const Endpoint endpoint = chat ? Endpoint::kChat : Endpoint::kCompletions;
    return StartCompletion(endpoint, std::move(request), inference, exchange);
  }
  return nullptr;
}

}  // namespace tandem
