#include "router/router.h"

#include <algorithm>
#include <utility>

#include "absl/random/random.h"
#include "absl/status/status_macros.h"
#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "proto/runtime/metrics.h"
#include "router/request/chat_prompt.h"
#include "router/request/memory_estimates.h"

namespace tandem {
namespace {

constexpr size_t kMaxRequestIdBytes = 128;
constexpr int kMaxChoicesPerReplica = 256;  // Of one request. They keep any worker busy.
constexpr int kUpdateThreads = 8;  // So that a pause can pass an update that waits for requests.

// The id that the client gave, if it is safe in a header and in a log, and else a random one.
std::string RequestId(std::string_view given) {
  const auto plain = [](char c) {
    return absl::ascii_isalnum(c) || c == '-' || c == '_' || c == '.';
  };
  if (!given.empty() && given.size() <= kMaxRequestIdBytes && std::ranges::all_of(given, plain)) {
    return std::string(given);
  }
  thread_local absl::BitGen generator;
  return absl::StrCat(absl::Hex(absl::Uniform<uint64_t>(generator), absl::kZeroPad16));
}

}  // namespace

Router::Router(const ServedModel& model, Dispatcher& dispatcher, RouterOptions options)
    : model_(model),
      dispatcher_(dispatcher),
      options_(std::move(options)),
      budget_(std::make_shared<MemoryBudget>(options_.memory_bytes / 2)),
      preparer_(model, dispatcher, /*grammar_bytes=*/options_.memory_bytes / 2),
      updater_(dispatcher, options_.updates_dir) {
  if (!options_.updates_dir.empty()) update_threads_.emplace(kUpdateThreads);
}

Caller Router::Identify(std::string_view authorization, std::string_view request_id) const {
  Caller caller = {.request_id = RequestId(request_id), .ticket = ticket_};
  std::optional<std::string> tenant = options_.keys.TenantOf(authorization);
  caller.is_admin = !options_.keys.required();
  if (options_.admin_keys.required()) {
    const std::optional<std::string> admin = options_.admin_keys.TenantOf(authorization);
    caller.is_admin = admin.has_value();
    if (!tenant) tenant = admin;
  }
  if (tenant) {
    caller.tenant = *std::move(tenant);
  } else {
    caller.access = absl::UnauthenticatedError(
        authorization.empty() ? "an API key is needed: send \"Authorization: Bearer KEY\""
                              : "the API key is not known");
  }
  caller.memory = budget_->Open(caller.tenant);
  return caller;
}

void Router::Offload(const Caller& caller, absl::AnyInvocable<void()> task) {
  preparer_.Offload(caller, std::move(task));
}

std::shared_ptr<ChoiceSource> Router::Share(SharedRequest prompt, SharedRequest settings) {
  return preparer_.Share(std::move(prompt), std::move(settings));
}

// Half of each queue is left to other requests.
size_t Router::ChoicesAtOnce() const {
  const size_t per_replica = std::clamp(options_.max_queue / 2, 1, kMaxChoicesPerReplica);
  return per_replica * std::max(GetModel().ready_replicas(), 1U);
}

absl::StatusOr<v1::TokenizeResponse> Router::Tokenize(const v1::TokenizeRequest& request,
                                                      const Caller& caller) const {
  MemoryLease lease(caller.memory);
  std::vector<TokenId> ids;
  if (request.has_chat()) {
    RETURN_IF_ERROR(lease.Resize(BytesToRender(request.chat()), "the prompt"));
    ASSIGN_OR_RETURN(const ChatPrompt prompt, BuildChatPrompt(request.chat(), model_));
    RETURN_IF_ERROR(lease.Resize(BytesToTokenize(prompt.text.text.size()), "the tokens"));
    ASSIGN_OR_RETURN(ids, model_.tokenizer->EncodePrompt(prompt.text));
  } else {
    RETURN_IF_ERROR(lease.Resize(BytesToTokenize(request.text().size()), "the tokens"));
    ASSIGN_OR_RETURN(ids, model_.tokenizer->EncodeBareText(request.text()));
  }
  if (request.has_add_special_tokens() ? request.add_special_tokens() : !request.has_chat()) {
    ids = model_.tokenizer->AddSpecialTokens(std::move(ids));
  }
  v1::TokenizeResponse response;
  response.mutable_ids()->Add(ids.begin(), ids.end());
  return response;
}

absl::StatusOr<v1::DetokenizeResponse> Router::Detokenize(const v1::DetokenizeRequest& request,
                                                          const Caller& caller) const {
  constexpr size_t kTextCopies = 6;  // A byte may become three, in a string that doubles.
  size_t bytes = 0;
  for (const uint32_t id : request.ids()) {
    bytes += sizeof(TokenId) + kTextCopies * Piece(static_cast<TokenId>(id)).size();
  }
  MemoryLease lease(caller.memory);
  RETURN_IF_ERROR(lease.Resize(bytes, "the text"));
  ASSIGN_OR_RETURN(const std::vector<TokenId> ids, model_.CheckIds(request.ids(), "ids"));
  Detokenizer detokenizer(*model_.tokenizer, {.starts_text = true, .keep_special = true});
  v1::DetokenizeResponse response;
  for (const TokenId id : ids) response.mutable_text()->append(detokenizer.Add(id));
  response.mutable_text()->append(detokenizer.Finish());
  return response;
}

v1::GetModelResponse Router::GetModel() const {
  v1::GetModelResponse model = dispatcher_.GetModel();
  model.set_takes_updates(update_threads_.has_value());
  model.set_max_adapters(update_threads_ ? Updater::kMaxAdapters : 0);
  return model;
}

absl::Status Router::CheckMayUpdate(const Caller& caller) const {
  RETURN_IF_ERROR(caller.access);
  if (!update_threads_) {
    return absl::FailedPreconditionError(
        "this server takes no updates; start it with --updates-dir, the folder that they may read");
  }
  if (caller.is_admin) return absl::OkStatus();
  return absl::PermissionDeniedError("this needs an administrator's key (see --admin-keys-file)");
}

void Router::Update(const Caller& caller, const UpdateRequest& request, OnUpdated done) {
  if (const absl::Status allowed = CheckMayUpdate(caller); !allowed.ok()) return done(allowed);
  update_threads_->Post(
      [this, request, done = std::move(done)]() mutable { done(updater_.Apply(request)); });
}

std::string Router::Metrics() const {
  MetricsPage page;
  page.Gauge("tandem_memory_budget_bytes", "The memory that requests may hold, grammars aside",
             static_cast<double>(budget_->capacity()));
  page.Gauge("tandem_memory_held_bytes", "What they hold of it",
             static_cast<double>(budget_->used()));
  page.Counter("tandem_memory_refusals_total", "Times that a request was refused memory",
               static_cast<double>(budget_->refusals()));
  return dispatcher_.Metrics() + page.text();
}

}  // namespace tandem
