#include "router/api/update_routes.h"

#include <algorithm>
#include <boost/url/params_view.hpp>
#include <boost/url/parse_query.hpp>
#include <nlohmann/json.hpp>
#include <string>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "router/api/dialect/field_errors.h"
#include "router/api/dialect/json_field.h"
#include "router/api/http/status_code.h"
#include "router/api/openai/errors.h"

namespace tandem {
namespace {

// The body is parsed on the thread that brings it.
constexpr size_t kMaxUpdateBodyBytes = size_t{16} << 10;

// A request as gRPC would bring it, and the reply to it once it has succeeded.
struct HttpUpdate {
  UpdateRequest request;
  FieldNames field_names;
  std::string success;
};

HttpUpdate ReadLoadAdapter(const JsonField& body, std::string_view /*query*/) {
  v1::LoadAdapterRequest request;
  request.set_name(body["lora_name"].Required().String().value_or(""));
  request.set_path(body["lora_path"].Required().String().value_or(""));
  request.set_replace(body["load_inplace"].Bool().value_or(false));
  return {request,
          {{"name", "lora_name"}, {"path", "lora_path"}},
          absl::StrCat("loaded the adapter ", request.name(), "\n")};
}

HttpUpdate ReadUnloadAdapter(const JsonField& body, std::string_view /*query*/) {
  v1::UnloadAdapterRequest request;
  request.set_name(body["lora_name"].Required().String().value_or(""));
  return {request,
          {{"name", "lora_name"}},
          absl::StrCat("unloaded the adapter ", request.name(), "\n")};
}

HttpUpdate ReadUpdateWeights(const JsonField& body, std::string_view /*query*/) {
  v1::UpdateWeightsRequest request;
  request.set_path(body["model_path"].Required().String().value_or(""));
  request.set_weight_version(body["weight_version"].String().value_or(""));
  request.set_abort_requests(body["abort_all_requests"].Bool().value_or(false));
  body["keep_pause"].Unsupported("call /pause first; an update does not end a pause", false);
  const JsonField format = body["load_format"];
  if (format.String() != "safetensors") format.Unsupported("only safetensors are read", "auto");
  return {request, {{"path", "model_path"}}};
}

// clear_cache and flush_cache are accepted and change nothing: no cached block outlives its
// version.
HttpUpdate ReadPause(const JsonField& body, std::string_view query) {
  Json parameters = Json::object();
  if (const auto parsed = boost::urls::parse_query(query)) {
    for (const auto& parameter : boost::urls::params_view(*parsed)) {
      parameters[parameter.key] = parameter.value;
    }
  } else {
    parameters["mode"] = query;
  }
  // Taking a mode in the body for none at all would end every request.
  const Json& in_body = body["mode"].present() ? body["mode"].json() : Json("abort");
  const Json mode = parameters.value("mode", in_body);
  v1::PauseRequest request;
  if (mode == "wait") {
    request.set_mode(v1::PAUSE_MODE_WAIT);
  } else if (mode == "keep") {
    request.set_mode(v1::PAUSE_MODE_KEEP);
  } else if (mode != "abort") {
    body["mode"].Fail(absl::StrCat("is ", ToText(mode), "; it must be abort, wait or keep"));
  }
  return {request, {}, R"({"status":"paused"})"};
}

HttpUpdate ReadResume(const JsonField& /*body*/, std::string_view /*query*/) {
  return {v1::ResumeRequest(), {}, R"({"status":"resumed"})"};
}

struct UpdateRoute {
  std::string_view path;
  HttpUpdate (*read)(const JsonField& body, std::string_view query);
  enum class Form { kText, kJson, kSglang } reply_form;
};

constexpr UpdateRoute kUpdateRoutes[] = {
    {"/v1/load_lora_adapter", ReadLoadAdapter, UpdateRoute::Form::kText},
    {"/v1/unload_lora_adapter", ReadUnloadAdapter, UpdateRoute::Form::kText},
    {"/update_weights_from_disk", ReadUpdateWeights, UpdateRoute::Form::kSglang},
    {"/pause", ReadPause, UpdateRoute::Form::kJson},
    {"/resume", ReadResume, UpdateRoute::Form::kJson},
};

absl::StatusOr<HttpUpdate> ReadUpdate(const UpdateRoute& route, const HttpRequest& request) {
  if (request.body.size() > kMaxUpdateBodyBytes) {
    return absl::InvalidArgumentError(absl::StrCat(
        "the body has ", request.body.size(), " bytes; the limit here is ", kMaxUpdateBodyBytes));
  }
  ASSIGN_OR_RETURN(const Json json, ParseBody(request.body.empty() ? "{}" : request.body));
  absl::Status error;
  HttpUpdate update = route.read(JsonField(json, error), request.query);
  RETURN_IF_ERROR(error);
  return update;
}

HttpReply UpdateError(const UpdateRoute& route, const absl::Status& error) {
  int status = HttpStatusOf(error);
  if (absl::IsDataLoss(error)) status = 400;
  if (absl::IsAborted(error)) status = 409;
  HttpReply reply = OpenAiError(status, error);
  if (route.reply_form != UpdateRoute::Form::kSglang) return reply;
  Json body = Json::parse(reply.body);
  body["success"] = false;
  body["message"] = error.message();
  reply.body = ToText(body);
  return reply;
}

HttpReply UpdateReply(const UpdateRoute& route, const HttpUpdate& update,
                      const absl::StatusOr<v1::UpdateResponse>& response) {
  if (!response.ok()) {
    return UpdateError(route, RenameFields(response.status(), update.field_names));
  }
  if (route.reply_form == UpdateRoute::Form::kJson) return {.body = update.success};
  if (route.reply_form == UpdateRoute::Form::kText) {
    return {.body = update.success, .content_type = "text/plain; charset=utf-8"};
  }
  return {.body = ToText({{"success", true},
                          {"message", "updated the weights"},
                          {"num_paused_requests", 0},
                          {"weights_hash", response->hash()}})};
}

}  // namespace

bool IsUpdatePath(std::string_view path) {
  return std::ranges::count(kUpdateRoutes, path, &UpdateRoute::path) > 0;
}

std::shared_ptr<PendingReply> StartUpdate(const HttpRequest& request, Inference& inference,
                                          Exchange& exchange) {
  const UpdateRoute& route = *std::ranges::find(kUpdateRoutes, request.path, &UpdateRoute::path);
  if (const absl::Status allowed = inference.CheckMayUpdate(request.caller); !allowed.ok()) {
    HttpReply refusal = UpdateError(route, allowed);
    if (absl::IsFailedPrecondition(allowed)) refusal.status = 404;  // Updates are off.
    exchange.Reply(refusal);
    return nullptr;
  }
  const absl::StatusOr<HttpUpdate> update = ReadUpdate(route, request);
  if (!update.ok()) {
    exchange.Reply(UpdateError(route, update.status()));
    return nullptr;
  }
  auto pending = std::make_shared<PendingReply>();
  // The exchange outlives `pending`, so it is there for as long as `weak` has not expired.
  auto answer = [&route, update = *update, &exchange, mailbox = exchange.mailbox(),
                 weak =
                     std::weak_ptr(pending)](const absl::StatusOr<v1::UpdateResponse>& response) {
    mailbox->Post([&exchange, weak, reply = UpdateReply(route, update, response)] {
      if (!weak.expired()) exchange.Reply(reply);
    });
  };
  inference.Update(request.caller, update->request, std::move(answer));
  return pending;
}

}  // namespace tandem
