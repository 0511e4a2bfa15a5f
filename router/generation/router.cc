#include "router/generation/router.h"

#include <algorithm>
#include <utility>

#include "absl/random/random.h"
#include "absl/status/status_macros.h"
#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "proto/contract/prefix_marks.h"
#include "router/generation/chat_prompt.h"
#include "router/text/invalid.h"

namespace tandem {
namespace {

constexpr size_t kMaxRequestIdBytes = 128;

// The client's own, if that is safe in a header and in a log.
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

absl::StatusOr<v1::TokenizeResponse> TokenizeNow(const v1::TokenizeRequest& request,
                                                 const ServedModel& model) {
  std::vector<TokenId> ids;
  if (request.has_chat()) {
    ASSIGN_OR_RETURN(const ChatPrompt prompt, BuildChatPrompt(request.chat(), model));
    ASSIGN_OR_RETURN(ids, model.tokenizer->EncodePrompt(prompt.text));
  } else {
    ASSIGN_OR_RETURN(ids, model.tokenizer->EncodeText(request.text()));
  }
  v1::TokenizeResponse response;
  response.mutable_ids()->Add(ids.begin(), ids.end());
  return response;
}

absl::StatusOr<v1::DetokenizeResponse> DetokenizeNow(const v1::DetokenizeRequest& request,
                                                     const ServedModel& model) {
  ASSIGN_OR_RETURN(const std::vector<TokenId> ids, model.CheckIds(request.ids(), "ids"));
  Detokenizer detokenizer(*model.tokenizer, {.starts_text = true, .keep_special = true});
  v1::DetokenizeResponse response;
  for (const TokenId id : ids) response.mutable_text()->append(detokenizer.Add(id));
  response.mutable_text()->append(detokenizer.Finish());
  return response;
}

}  // namespace

// Even a small machine gets several threads, so that one huge prompt does not hold up the rest.
Router::Router(const ServedModel& model, Dispatcher& dispatcher, ApiKeys keys)
    : model_(model),
      dispatcher_(dispatcher),
      keys_(std::move(keys)),
      pool_(std::clamp<int>(std::thread::hardware_concurrency(), 4, 16)),
      grammars_(*model.tokenizer, model.vocab_size, model.end_tokens, GrammarLimits()) {}

Router::~Router() { pool_.Stop(); }

Caller Router::Identify(std::string_view authorization, std::string_view request_id) const {
  Caller caller = {.request_id = RequestId(request_id), .ticket = ticket_};
  if (std::optional<std::string> tenant = keys_.TenantOf(authorization)) {
    caller.tenant = *std::move(tenant);
  } else {
    caller.access = absl::UnauthenticatedError(
        authorization.empty() ? "an API key is needed: send \"Authorization: Bearer KEY\""
                              : "the API key is not known");
  }
  return caller;
}

CancelFunction Router::Generate(v1::GenerateRequest request, std::shared_ptr<ResponseSink> sink) {
  absl::Status refusal = sink->caller().access;
  std::string tenant = sink->caller().tenant;
  const Dispatcher::CallId id = dispatcher_.Register(std::move(sink));
  refusal.Update(dispatcher_.CheckRoom());
  if (refusal.ok()) {
    pool_.Post([this, id, request = std::move(request), tenant = std::move(tenant)] {
      Prepare(id, request, tenant);
    });
  } else {
    refusals_.Post([this, id, refusal] { dispatcher_.End(id, refusal); });
  }
  return [&dispatcher = dispatcher_, id] { dispatcher.End(id, absl::CancelledError()); };
}

void Router::Prepare(Dispatcher::CallId id, const v1::GenerateRequest& request,
                     const std::string& tenant) {
  if (!dispatcher_.IsLive(id)) return;
  const auto prepared =
      PreparedPrompt::Make(request, model_, dispatcher_.GetModel().context_length());
  if (!prepared.ok()) return dispatcher_.End(id, prepared.status());
  absl::StatusOr<Job> job = Job::Prepare(request, *prepared, request.choice(), model_);
  if (!job.ok()) return dispatcher_.End(id, job.status());
  job->prompt_marks = PrefixMarker(tenant).Extend(job->prompt);
  if (!job->grammar) return Launch(id, *std::move(job));

  const auto waiting = std::make_shared<Job>(*std::move(job));
  grammars_.Compile(*waiting->grammar, tenant,
                    [this, id, waiting](absl::StatusOr<std::unique_ptr<GrammarState>> grammar) {
                      if (!grammar.ok())
                        return dispatcher_.End(id, waiting->GrammarError(grammar.status()));
                      waiting->Constrain(*std::move(grammar));
                      pool_.Post([this, id, waiting] { Launch(id, std::move(*waiting)); });
                    });
}

void Router::Launch(Dispatcher::CallId id, Job job) {
  if (!job.resume_tokens.empty()) {  // Replaying millions would hold this thread for long.
    const uint32_t context = dispatcher_.GetModel().context_length();
    if (context > 0 && job.resume_tokens.size() > context) {
      return dispatcher_.End(id, Invalid("resume_tokens has ", job.resume_tokens.size(),
                                         " tokens; the context is ", context, " (see --context)"));
    }
  }
  if (const absl::Status resumed = job.Resume(); !resumed.ok()) return dispatcher_.End(id, resumed);
  dispatcher_.Run(id, std::move(job));
}

void Router::Tokenize(v1::TokenizeRequest request, const Caller& /*caller*/,
                      Callback<v1::TokenizeResponse> done) {
  pool_.Post([this, request = std::move(request), done = std::move(done)] {
    done(TokenizeNow(request, model_));
  });
}

void Router::Detokenize(v1::DetokenizeRequest request, const Caller& /*caller*/,
                        Callback<v1::DetokenizeResponse> done) {
  pool_.Post([this, request = std::move(request), done = std::move(done)] {
    done(DetokenizeNow(request, model_));
  });
}

}  // namespace tandem
