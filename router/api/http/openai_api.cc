#include "router/api/http/openai_api.h"

#include <ctime>
#include <nlohmann/json.hpp>
#include <string>
#include <utility>
#include <vector>

#include "absl/random/random.h"
#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "router/api/http/errors.h"
#include "router/api/http/json_field.h"
#include "router/api/http/reply_writer.h"
#include "router/api/http/request_reader.h"

namespace tandem {
namespace {

// JavaScript rounds larger integers, and its clients must be able to send a seed back.
constexpr uint64_t kRandomSeedLimit = uint64_t{1} << 53;

uint64_t RandomBits() {
  thread_local absl::BitGen generator;
  return absl::Uniform<uint64_t>(generator);
}

// Runs every choice of one request and sends the reply. Works only in its connection's turn.
class Completion final : public PendingReply, public std::enable_shared_from_this<Completion> {
 public:
  Completion(CompletionRequest& request, Inference& inference, Exchange& exchange)
      : inference_(inference),
        exchange_(exchange),
        options_(request.reply),
        field_names_(std::move(request.field_names)),
        writer_(options_, request.prompts.size(),
                absl::StrCat(options_.endpoint == Endpoint::kChat ? "chatcmpl-" : "cmpl-",
                             absl::Hex(RandomBits(), absl::kZeroPad16)),
                inference.GetModel().name()),
        unsent_(request.prompts.size() * options_.choices_per_prompt),
        prompt_answered_(request.prompts.size()),
        awaited_(request.prompts.size()),
        running_(unsent_.size()) {}

  ~Completion() override { CancelAll(); }

  void Start(std::vector<v1::GenerateRequest> prompts, Caller caller) {
    caller.class_pin = std::make_shared<ClassPin>();
    for (int prompt = 0; prompt < std::ssize(prompts); ++prompt) {
      if (options_.echo) PrepareEcho(prompt, prompts[prompt]);
      for (int i = 0; i < options_.choices_per_prompt; ++i) {
        prompts[prompt].set_choice(i);
        cancels_.push_back(inference_.Generate(
            prompts[prompt], std::make_shared<Sink>(caller, Remote(*this), cancels_.size())));
      }
    }
  }

 private:
  // Reaches a completion from the router's threads, if it still wants to hear.
  class Remote {
   public:
    explicit Remote(Completion& completion)
        : completion_(completion.weak_from_this()), mailbox_(completion.exchange_.mailbox()) {}

    template <class Task>
    void Post(Task task) const {
      mailbox_->Post([weak = completion_, task = std::move(task)]() mutable {
        const std::shared_ptr<Completion> completion = weak.lock();
        if (completion && !completion->failed_) task(*completion);
      });
    }
    size_t backlog() const { return mailbox_->backlog(); }

   private:
    std::weak_ptr<Completion> completion_;
    std::shared_ptr<Mailbox> mailbox_;
  };

  class Sink final : public ResponseSink {
   public:
    Sink(Caller caller, Remote remote, int choice)
        : ResponseSink(std::move(caller)), remote_(std::move(remote)), choice_(choice) {}

    void OnResponse(v1::GenerateResponse response) override {
      remote_.Post([choice = choice_, piece = std::move(response)](Completion& self) mutable {
        self.OnPiece(choice, std::move(piece));
      });
    }
    void OnDone(absl::Status status) override {
      remote_.Post([status](Completion& self) { self.OnChoiceDone(status); });
    }
    size_t backlog() const override { return remote_.backlog(); }

   private:
    Remote remote_;
    int choice_;
  };

  // Whether a token or the end has come, and so everything about the prompt before it.
  static bool HasOutput(const v1::GenerateResponse& response) {
    return !response.tokens().empty() || response.finish_reason() != v1::FINISH_REASON_UNSPECIFIED;
  }

  std::vector<std::string_view> Spell(const google::protobuf::RepeatedField<uint32_t>& ids) const {
    std::vector<std::string_view> pieces;
    pieces.reserve(ids.size());
    for (const uint32_t id : ids) pieces.push_back(inference_.Piece(static_cast<TokenId>(id)));
    return pieces;
  }

  void PrepareEcho(int prompt, const v1::GenerateRequest& request) {
    if (request.has_tokens()) {
      std::vector<std::string_view> pieces = Spell(request.tokens().ids());
      return writer_.SetEcho(prompt, {JoinAsUtf8(pieces), std::move(pieces)});
    }
    if (!options_.logprobs) return writer_.SetEcho(prompt, {request.text()});
    ++awaited_;
    v1::TokenizeRequest tokenize;
    tokenize.set_text(request.text());
    inference_.Tokenize(std::move(tokenize), {},
                        [remote = Remote(*this), prompt,
                         text = request.text()](absl::StatusOr<v1::TokenizeResponse> tokens) {
                          remote.Post([prompt, text, tokens = std::move(tokens)](Completion& self) {
                            if (!tokens.ok()) return self.Fail(tokens.status());
                            self.writer_.SetEcho(prompt, {text, self.Spell(tokens->ids())});
                            self.OnAwaited();
                            self.FinishIfDone();
                          });
                        });
  }

  void OnPiece(int choice, v1::GenerateResponse piece) {
    if (streaming_ && begun_[choice]) return Send(choice, piece);
    AppendResponse(std::move(piece), unsent_[choice]);
    if (!HasOutput(unsent_[choice])) return;
    if (streaming_) return SendFirst(choice);
    const int prompt = choice / options_.choices_per_prompt;
    if (prompt_answered_[prompt]) return;
    prompt_answered_[prompt] = true;
    OnAwaited();
  }

  // A stream begins once no prompt can be refused any more, so that a refusal has its own status.
  void OnAwaited() {
    if (--awaited_ > 0 || !options_.stream) return;
    streaming_ = true;
    for (int choice = 0; choice < std::ssize(unsent_); ++choice) {
      if (HasOutput(unsent_[choice])) SendFirst(choice);
    }
  }

  void SendFirst(int choice) {
    begun_[choice] = true;
    Send(choice, std::exchange(unsent_[choice], {}));
  }

  void Send(int choice, const v1::GenerateResponse& piece) {
    if (const auto chunk = writer_.Chunk(choice, piece)) exchange_.SendEvent(*chunk);
  }

  void OnChoiceDone(const absl::Status& status) {
    if (!status.ok()) return Fail(status);
    --running_;
    FinishIfDone();
  }

  void FinishIfDone() {
    if (running_ > 0 || awaited_ > 0) return;
    cancels_.clear();
    if (!streaming_) return exchange_.Reply({.json = writer_.Whole(unsent_)});
    if (options_.stream_usage) exchange_.SendEvent(writer_.UsageChunk());
    exchange_.SendEvent("[DONE]");
    exchange_.EndEvents();
  }

  void Fail(const absl::Status& error) {
    failed_ = true;
    CancelAll();
    const HttpReply reply = ErrorReply(RenameFields(error, field_names_));
    if (!streaming_) return exchange_.Reply(reply);
    exchange_.SendEvent(reply.json);
    exchange_.EndEvents();
  }

  void CancelAll() {
    for (const CancelFunction& cancel : std::exchange(cancels_, {})) cancel();
  }

  Inference& inference_;
  Exchange& exchange_;
  const ReplyOptions options_;
  const FieldNames field_names_;
  ReplyWriter writer_;
  std::vector<CancelFunction> cancels_;
  std::vector<v1::GenerateResponse> unsent_;  // By choice.
  std::vector<bool> begun_ = std::vector<bool>(unsent_.size());
  std::vector<bool> prompt_answered_;
  size_t awaited_;  // Prompts without output yet, plus echoes without tokens yet.
  size_t running_;  // Choices.
  bool streaming_ = false;
  bool failed_ = false;
};

std::shared_ptr<PendingReply> Complete(Endpoint endpoint, const HttpRequest& http,
                                       Inference& inference, Exchange& exchange) {
  absl::StatusOr<CompletionRequest> request = ReadCompletionRequest(
      endpoint, http.body, std::time(nullptr), RandomBits() % kRandomSeedLimit);
  if (!request.ok()) {
    exchange.Reply(ErrorReply(request.status()));
    return nullptr;
  }
  auto completion = std::make_shared<Completion>(*request, inference, exchange);
  completion->Start(std::move(request->prompts), http.caller);
  return completion;
}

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

std::shared_ptr<PendingReply> HandleRequest(const HttpRequest& request, Inference& inference,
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
    return Complete(chat ? Endpoint::kChat : Endpoint::kCompletions, request, inference, exchange);
  }
  return nullptr;
}

}  // namespace tandem
