#include "router/api/dialect/completion_reply.h"

#include <algorithm>
#include <atomic>
#include <ctime>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/random/random.h"
#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "router/api/dialect/choice_window.h"
#include "router/api/dialect/field_errors.h"
#include "router/request/memory_budget.h"
#include "router/request/memory_estimates.h"

namespace tandem {
namespace {

// JavaScript rounds larger integers, and its clients must be able to send a seed back.
constexpr uint64_t kRandomSeedLimit = uint64_t{1} << 53;
// A body up to this size is parsed on the thread that brings it.
constexpr size_t kMaxInlineParseBytes = size_t{16} << 10;
// A streamed reply begins once every prompt has been accepted, or once this much of it is ready.
constexpr size_t kMaxBytesBeforeStream = size_t{4} << 20;
// Pieces in the mailbox count as backlog only beyond this size, which is more than one step of all
// running choices brings.
constexpr size_t kUsualMailboxBytes = size_t{2} << 20;
// The memory that is counted for each request (its connection), and for
// each choice.
constexpr size_t kBytesPerRequest = size_t{12} << 10;
constexpr size_t kBytesPerChoice = 1024;
constexpr size_t kBytesPerName = 256;  // Of a message or a tool that has an entry in a map.

uint64_t RandomBits() {
  thread_local absl::BitGen generator;
  return absl::Uniform<uint64_t>(generator);
}

struct ParsedRequest : CompletionRequest {
  MemoryLease lease;
};

absl::StatusOr<std::shared_ptr<const ParsedRequest>> Parse(const Dialect& dialect, HttpRequest http,
                                                           TrainerDefaults trainer) {
  MemoryLease lease(http.caller.memory);
  RETURN_IF_ERROR(lease.Resize(BytesToParseJson(http.body), "the parsed body"));
  const RequestDefaults defaults = {
      .unix_time = std::time(nullptr), .seed = RandomBits() % kRandomSeedLimit, .trainer = trainer};
  ASSIGN_OR_RETURN(CompletionRequest request, dialect.read(http.body, defaults));
  size_t bytes = kBytesPerRequest + BytesHeldBy(request.settings);
  bytes += kBytesPerName * (request.field_names.size() + request.reply.tool_aliases.size());
  bytes += request.reply.repeated_json.size() + request.reply.request_id.size();
  for (const v1::GenerateRequest& prompt : request.prompts) {
    bytes += BytesHeldBy(prompt) + kBytesPerChoice * request.reply.choices_per_prompt;
  }
  RETURN_IF_ERROR(lease.Resize(bytes, "the prompts"));
  return std::make_shared<const ParsedRequest>(std::move(request), std::move(lease));
}

// Runs the choices of one request and sends its reply. All its methods run on the connection's
// strand.
class CompletionReply final : public PendingReply,
                              public std::enable_shared_from_this<CompletionReply> {
 public:
  CompletionReply(const Dialect& dialect, Caller caller, Inference& inference, Exchange& exchange)
      : dialect_(dialect), caller_(std::move(caller)), inference_(inference), exchange_(exchange) {
    caller_.class_pin = std::make_shared<ClassPin>();
  }

  ~CompletionReply() override { CancelAll(); }

  void Read(HttpRequest http) {
    const TrainerDefaults trainer = inference_.trainer_defaults();
    if (http.body.size() <= kMaxInlineParseBytes) {
      return Start(Parse(dialect_, std::move(http), trainer));
    }
    inference_.Offload(caller_, [dialect = dialect_, http = std::move(http), trainer,
                                 handle = ReplyHandle(*this)]() mutable {
      if (handle.is_gone()) return;
      auto request = Parse(dialect, std::move(http), trainer);
      handle.Post([request](CompletionReply& self) { self.Start(request); });
    });
  }

  void OnTick() override {
    if (!writer_ || !options().stream || std::exchange(sent_since_tick_, false)) return;
    ServerEvents events = writer_->KeepAlive();
    streaming_ |= !events.empty();
    for (ServerEvent& event : events) exchange_.SendEvent(std::move(event));
  }

 private:
  // Lets the router's threads post tasks to a reply. They are dropped if it has failed or is gone.
  class ReplyHandle {
   public:
    explicit ReplyHandle(CompletionReply& reply)
        : reply_(reply.weak_from_this()), mailbox_(reply.exchange_.mailbox()) {}

    template <class Task>
    void Post(Task task) const {
      mailbox_->Post([weak = reply_, task = std::move(task)]() mutable {
        const std::shared_ptr<CompletionReply> reply = weak.lock();
        if (reply && !reply->failed_) task(*reply);
      });
    }
    bool is_gone() const { return reply_.expired(); }
    size_t backlog() const { return mailbox_->backlog(); }

   private:
    std::weak_ptr<CompletionReply> reply_;
    std::shared_ptr<Mailbox> mailbox_;
  };

  class Sink final : public ResponseSink {
   public:
    Sink(CompletionReply& reply, int choice)
        : ResponseSink(reply.caller_),
          handle_(reply),
          in_mailbox_(reply.in_mailbox_),
          choice_(choice) {}

    void OnResponse(v1::GenerateResponse response) override {
      MemoryLease lease(caller().memory, MemoryUse::kReply);
      const absl::Status room = lease.Resize(BytesOfLogprobs(response), "the reply");
      if (!room.ok()) return handle_.Post([room](CompletionReply& self) { self.Fail(room); });
      *in_mailbox_ += lease.bytes();
      handle_.Post([choice = choice_, piece = std::move(response),
                    lease = std::move(lease)](CompletionReply& self) mutable {
        *self.in_mailbox_ -= lease.bytes();
        self.OnPiece(choice, std::move(piece));
      });
    }
    void OnDone(absl::Status status) override {
      handle_.Post(
          [choice = choice_, status](CompletionReply& self) { self.OnEnd(choice, status); });
    }
    // Log probabilities can come faster than they are written. Then generation pauses, as it does
    // for a slow client.
    size_t backlog() const override {
      const size_t waiting = *in_mailbox_;
      return handle_.backlog() + waiting - std::min(waiting, kUsualMailboxBytes);
    }

   private:
    static size_t BytesOfLogprobs(const v1::GenerateResponse& response) {
      constexpr size_t kEntryBytes = 128;
      size_t entries = 0;
      size_t ids = response.routed_experts().ids_size();
      for (const v1::Token& token : response.tokens()) {
        entries += token.top_size();
        ids += token.sampling_mask_size();
      }
      for (const v1::Token& token : response.prompt_logprobs()) entries += 1 + token.top_size();
      return entries * kEntryBytes + ids * 2 * sizeof(uint32_t);  // Arrays double as they grow.
    }

    ReplyHandle handle_;
    std::shared_ptr<std::atomic<size_t>> in_mailbox_;
    int choice_;
  };

  struct Prompt {
    std::shared_ptr<ChoiceSource> source;
    int running = 0;  // How many of its choices run.
    int finished = 0;
    bool answered = false;  // A choice has had output, so the prompt can no longer be refused.
  };

  struct Choice {
    CancelFunction cancel;  // Set while it runs.
    bool begun = false;     // It has sent a piece.
    // A token or the end has come, and so have all the prompt's log probabilities.
    bool has_output = false;
  };

  const ReplyOptions& options() const { return request_->reply; }
  int PromptOf(int choice) const { return choice / options().choices_per_prompt; }

  std::string ModelName() const {
    if (!request_->settings.model().empty()) return request_->settings.model();
    const v1::GetModelResponse served = inference_.GetModel();
    return served.default_adapter().empty() ? served.name() : served.default_adapter();
  }

  void Start(const absl::StatusOr<std::shared_ptr<const ParsedRequest>>& request) {
    if (!request.ok()) return exchange_.Reply(dialect_.ErrorReply(request.status()));
    request_ = *request;
    prompts_.resize(request_->prompts.size());
    choices_.resize(prompts_.size() * options().choices_per_prompt);
    unanswered_ = prompts_.size();
    writer_ = dialect_.new_writer({.request = *request_,
                                   .inference = inference_,
                                   .id = absl::StrCat(absl::Hex(RandomBits(), absl::kZeroPad16)),
                                   .model = ModelName()});
    window_.emplace(choices_.size(), choices_.size() > 1 ? inference_.ChoicesAtOnce() : 1);
    StartChoices();
  }

  void StartChoices() {
    while (const std::optional<int> choice = window_->Next()) {
      Prompt& prompt = prompts_[PromptOf(*choice)];
      if (!prompt.source) {
        prompt.source = inference_.Share({request_, &request_->prompts[PromptOf(*choice)]},
                                         {request_, &request_->settings});
      }
      ++prompt.running;
      choices_[*choice].cancel = prompt.source->Generate(*choice % options().choices_per_prompt,
                                                         std::make_shared<Sink>(*this, *choice));
      caller_.is_follow_up = true;
    }
  }

  void OnPiece(int index, v1::GenerateResponse piece) {
    Choice& choice = choices_[index];
    if (!std::exchange(choice.begun, true)) {
      writer_->Begin(index, prompts_[PromptOf(index)].source->tokens());
    }
    choice.has_output |=
        !piece.tokens().empty() || piece.finish_reason() != v1::FINISH_REASON_UNSPECIFIED;
    writer_->Add(index, std::move(piece));
    if (choice.has_output && !std::exchange(prompts_[PromptOf(index)].answered, true))
      --unanswered_;
    if (streaming_) {
      Send(index);
    } else if (options().stream && choice.has_output) {
      StartStreamIfDue();
    }
    const absl::Status room =
        reply_lease_.Resize(writer_->bytes() + mailbox_->backlog() + 1, "the reply");
    if (!room.ok()) Fail(room);
  }

  // A stream begins once no prompt can be refused any more, so that a refusal has its own status.
  void StartStreamIfDue() {
    if (unanswered_ > 0 && writer_->bytes() < kMaxBytesBeforeStream) return;
    streaming_ = true;
    for (int choice = 0; choice < std::ssize(choices_); ++choice) Send(choice);
  }

  void Send(int choice) {
    if (choices_[choice].has_output) SendEvents(writer_->TakeEvents(choice));
  }

  void SendEvents(ServerEvents events) {
    sent_since_tick_ |= !events.empty();
    for (ServerEvent& event : events) exchange_.SendEvent(std::move(event));
  }

  void OnEnd(int index, const absl::Status& status) {
    Prompt& prompt = prompts_[PromptOf(index)];
    --prompt.running;
    choices_[index].cancel = nullptr;
    if (status.ok()) {
      window_->Finish();
      if (++prompt.finished == options().choices_per_prompt) prompt.source = nullptr;
    } else if (IsLackOfRoom(status) && !choices_[index].begun && window_->PutBack(index)) {
      if (prompt.running == 0) prompt.source = nullptr;  // Others need its memory meanwhile.
    } else {
      return Fail(status);
    }
    if (window_->done()) {
      Finish();
    } else {
      StartChoices();
    }
  }

  void Finish() {
    caller_.class_pin = nullptr;  // An update need not wait for the client to read.
    if (!streaming_) return exchange_.ReplyWithJson(writer_->TakeWhole());
    SendEvents(writer_->EndEvents());
    exchange_.EndEvents();
  }

  void Fail(const absl::Status& cause) {
    failed_ = true;
    caller_.class_pin = nullptr;
    CancelAll();
    const absl::Status error = RenameFields(cause, request_->field_names);
    ServerEvents last = streaming_ ? writer_->FailureEvents(error) : ServerEvents();
    writer_.reset();
    reply_lease_.Resize(mailbox_->backlog(), "the reply").IgnoreError();
    if (!streaming_) return exchange_.Reply(dialect_.ErrorReply(error));
    SendEvents(std::move(last));
    exchange_.EndEvents();
  }

  void CancelAll() {
    for (Choice& choice : choices_) {
      if (choice.cancel) std::exchange(choice.cancel, nullptr)();
    }
  }

  const Dialect dialect_;
  Caller caller_;
  Inference& inference_;
  Exchange& exchange_;
  const std::shared_ptr<Mailbox> mailbox_ = exchange_.mailbox();
  // The bytes of the pieces that have been posted to the mailbox and not handled yet.
  const std::shared_ptr<std::atomic<size_t>> in_mailbox_ = std::make_shared<std::atomic<size_t>>(0);
  // Counts the reply that is being built and the bytes that wait for the client.
  MemoryLease reply_lease_{caller_.memory, MemoryUse::kReply};

  // These are set once the body has been parsed.
  std::shared_ptr<const ParsedRequest> request_;
  std::unique_ptr<ReplyWriter> writer_;  // Null again after a failure.
  std::optional<ChoiceWindow> window_;
  std::vector<Prompt> prompts_;
  std::vector<Choice> choices_;
  size_t unanswered_ = 0;  // How many prompts have had no output yet.
  bool streaming_ = false;
  bool sent_since_tick_ = false;
  bool failed_ = false;
};

}  // namespace

std::shared_ptr<PendingReply> StartCompletion(const Dialect& dialect, HttpRequest request,
                                              Inference& inference, Exchange& exchange) {
  auto reply = std::make_shared<CompletionReply>(dialect, request.caller, inference, exchange);
  reply->Read(std::move(request));
  return reply;
}

}  // namespace tandem
