#include "deploy/cli/converse.h"

#include <unistd.h>
#include <utf8_validity.h>

#include <algorithm>
#include <cerrno>
#include <cmath>
#include <csignal>
#include <iostream>
#include <iterator>
#include <nlohmann/json.hpp>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "deploy/cli/line_editor.h"
#include "deploy/cli/records/batch.h"
#include "deploy/cli/standard_input.h"

namespace tandem {
namespace {

constexpr absl::Duration kPollInterval = absl::Milliseconds(50);
// How long to wait for another router to go on with an answer, or for the same one to come back.
constexpr absl::Duration kResumeWithin = absl::Seconds(30);
constexpr absl::Duration kRetryInterval = absl::Milliseconds(200);

constexpr std::string_view kChatHelp = R"(  /clear    Forget the conversation
  /exit     Leave; so does Ctrl-D
  /help     Show this
  Ctrl-C    Stop an answer, or drop the line
  Up, Down  Go through earlier messages; Ctrl-R searches them
)";

absl::Status RequireUtf8(std::string_view text, std::string_view what) {
  if (utf8_range::IsStructurallyValid(text)) return absl::OkStatus();
  return absl::InvalidArgumentError(absl::StrCat(what, " is not valid UTF-8"));
}

void AddMessage(v1::GenerateRequest& request, std::string_view role, std::string_view content) {
  v1::Message& message = *request.mutable_chat()->add_messages();
  message.set_role(role);
  message.set_content(content);
}

// A request with everything but the user's words.
absl::StatusOr<v1::GenerateRequest> BaseRequest(const ConverseOptions& options) {
  v1::GenerateRequest request;
  if (options.system) {
    RETURN_IF_ERROR(RequireUtf8(*options.system, "--system"));
    AddMessage(request, "system", *options.system);
  }
  // JSON has no such numbers, so a record could not hold them.
  for (const auto& [flag, value] : {std::pair{"--temperature", options.temperature},
                                    {"--top-p", options.top_p},
                                    {"--min-p", options.min_p}}) {
    if (value && !std::isfinite(*value)) {
      return absl::InvalidArgumentError(absl::StrCat(flag, " is ", *value, "; it must be finite"));
    }
  }
  v1::Sampling& sampling = *request.mutable_sampling();
  if (options.temperature) sampling.set_temperature(*options.temperature);
  if (options.top_k) sampling.set_top_k(*options.top_k);
  if (options.top_p) sampling.set_top_p(*options.top_p);
  if (options.min_p) sampling.set_min_p(*options.min_p);
  if (options.seed) sampling.set_seed(*options.seed);
  if (options.max_tokens) request.mutable_stopping()->set_max_tokens(*options.max_tokens);
  for (const std::string& stop : options.stop) {
    RETURN_IF_ERROR(RequireUtf8(stop, "--stop"));
    request.mutable_stopping()->add_stop_strings(stop);
  }
  return request;
}

// The same request in OpenAI's form.
Json AsBatchLine(const ConverseOptions& options, const std::string& prompt, bool raw) {
  Json body;
  if (raw) {
    body["prompt"] = prompt;
    if (!options.max_tokens) body["n_predict"] = -1;  // In place of OpenAI's limit of 16 tokens.
  } else {
    Json& messages = body["messages"];
    if (options.system) messages.push_back({{"role", "system"}, {"content", *options.system}});
    messages.push_back({{"role", "user"}, {"content", prompt}});
  }
  if (options.max_tokens) body["max_tokens"] = *options.max_tokens;
  if (options.temperature) body["temperature"] = *options.temperature;
  if (options.top_k) body["top_k"] = *options.top_k;
  if (options.top_p) body["top_p"] = *options.top_p;
  if (options.min_p) body["min_p"] = *options.min_p;
  if (options.seed) body["seed"] = *options.seed;
  if (!options.stop.empty()) body["stop"] = options.stop;
  return {{"custom_id", "generate"},
          {"method", "POST"},
          {"url", raw ? "/v1/completions" : "/v1/chat/completions"},
          {"body", std::move(body)}};
}

// Makes `request` ask for what follows `response`.
void Advance(const v1::GenerateResponse& response, v1::GenerateRequest& request) {
  if (response.has_seed()) request.mutable_sampling()->set_seed(response.seed());
  // Another model or numeric class must not finish the answer.
  if (!response.fingerprint().empty()) request.set_fingerprint(response.fingerprint());
  if (response.has_unix_time()) request.mutable_chat()->set_unix_time(response.unix_time());
  for (const v1::Token& token : response.tokens()) request.add_resume_tokens(token.id());
}

// The terminal on one side, and a server, perhaps a private one, on the other.
class Conversation {
 public:
  explicit Conversation(ServerLink& link) : link_(link) {}

  // Prints the answer as it comes and collects it in `text`, also if it is cut short. If its router
  // dies, it goes on through another.
  absl::Status Answer(v1::GenerateRequest request, std::string& text) {
    v1::FinishReason finish = v1::FINISH_REASON_UNSPECIFIED;
    absl::Status status = Stream(request, text, finish);
    // Routers are tried until a deadline, which each new token moves, and then once more each.
    size_t untried = link_.routers() - 1;
    int tokens_seen = 0;
    absl::Time deadline = absl::InfinitePast();
    while (IsLostConnection(status) && link_.private_server() == nullptr) {
      if (request.resume_tokens_size() != tokens_seen) {
        tokens_seen = request.resume_tokens_size();
        deadline = absl::Now() + kResumeWithin;
      }
      if (absl::Now() > deadline) {
        if (untried == 0) break;
        --untried;
      }
      status = link_.Reconnect();
      if (status.ok()) status = Stream(request, text, finish);
      if (IsLostConnection(status)) link_.interrupts().Wait({}, kRetryInterval);
      if (!link_.Check().ok()) status = link_.Check();
    }
    if (!text.ends_with('\n') && (status.ok() || !text.empty())) std::cout << '\n' << std::flush;
    if (finish == v1::FINISH_REASON_LENGTH && !request.stopping().has_max_tokens()) {
      std::cerr << "warning: the answer stopped at the end of the model's context\n";
    }
    return status;
  }

  // Whether the pending signal is Ctrl-C, which is then forgotten.
  bool TakeCtrlC() {
    if (link_.interrupts().Pending() != SIGINT) return false;
    link_.interrupts().Clear();
    return true;
  }

 private:
  absl::Status Stream(v1::GenerateRequest& request, std::string& text, v1::FinishReason& finish) {
    absl::Status status;
    bool answered = false;
    const auto print = [&](const v1::GenerateResponse& response) {
      answered = true;
      Advance(response, request);
      text += response.text();
      finish = response.finish_reason();
      if (!(std::cout << response.text() << std::flush)) {
        status.Update(absl::ErrnoToStatus(errno, "cannot write the answer"));
      }
    };
    link_.client().Start(request, {print, [&](const absl::Status& end) { status.Update(end); }});
    while (link_.client().open_streams() > 0) {
      link_.client().Poll(kPollInterval);
      status.Update(link_.Check());
      if (!status.ok()) link_.client().CancelAll();
    }
    // A router refuses a fingerprint that none of its ready replicas has. One that has just started
    // may find such a replica soon.
    if (absl::IsFailedPrecondition(status) && !answered && !request.fingerprint().empty()) {
      return absl::UnavailableError(status.message());
    }
    return status;
  }

  ServerLink& link_;
};

std::string ReadPrompt(bool raw) {
  if (isatty(STDIN_FILENO) == 1) std::cerr << "Type the prompt, then Ctrl-D on a new line.\n";
  std::string prompt(std::istreambuf_iterator<char>(std::cin), {});
  if (prompt.starts_with("\xEF\xBB\xBF")) prompt.erase(0, 3);
  if (!raw) absl::StripTrailingAsciiWhitespace(&prompt);
  return prompt;
}

// Whether another message might succeed where this one failed.
bool IsRefusal(const absl::Status& status) {
  return absl::IsInvalidArgument(status) || absl::IsOutOfRange(status) ||
         absl::IsResourceExhausted(status);
}

// Such as /quit. A path or a sentence that begins with a slash is a message.
bool LooksLikeCommand(std::string_view line) {
  return line.starts_with('/') && std::ranges::all_of(line.substr(1), absl::ascii_isalpha);
}

// Where a chat's messages come from: a file, a plain terminal, or one with line editing.
class ChatInput {
 public:
  ChatInput(ServerLink& link, bool edits) : input_(link) {
    if (edits) editor_.emplace(input_);
  }

  bool interactive() const { return interactive_; }
  // After a failure: whether it came in the middle of a line.
  bool has_text() const { return editor_ && editor_->has_text(); }

  // Gives nothing at the end of the input.
  absl::StatusOr<std::optional<std::string>> Read() {
    if (interactive_) std::cerr << (editor_ ? "\n" : "\n> ");
    absl::StatusOr<std::optional<std::string>> line =
        editor_ ? editor_->ReadLine() : input_.ReadLine();
    if (line.ok() && line->has_value()) {
      absl::StripTrailingAsciiWhitespace(&**line);
    } else if (interactive_) {
      std::cerr << '\n';
    }
    return line;
  }

 private:
  const bool interactive_ = isatty(STDIN_FILENO) == 1;
  StandardInput input_;
  std::optional<LineEditor> editor_;
};

}  // namespace

absl::Status Generate(const ConverseOptions& options, const GenerateOptions& generate) {
  ASSIGN_OR_RETURN(v1::GenerateRequest request, BaseRequest(options));
  const std::string prompt = generate.prompt ? *generate.prompt : ReadPrompt(generate.raw);
  if (prompt.empty()) {
    return absl::InvalidArgumentError(
        "the prompt is empty; give it as an argument or on standard input");
  }
  RETURN_IF_ERROR(RequireUtf8(prompt, "the prompt"));
  if (generate.json) return PrintRecord(options.server, AsBatchLine(options, prompt, generate.raw));
  if (generate.raw) {
    request.set_text(prompt);
  } else {
    AddMessage(request, "user", prompt);
  }
  ASSIGN_OR_RETURN(const auto link, ServerLink::Open(options.server));
  Conversation conversation(*link);
  std::string answer;
  return conversation.Answer(request, answer);
}

absl::Status Chat(const ConverseOptions& options) {
  ASSIGN_OR_RETURN(const v1::GenerateRequest base, BaseRequest(options));
  const bool edits = LineEditor::Prepare();
  ASSIGN_OR_RETURN(const auto link, ServerLink::Open(options.server));
  Conversation conversation(*link);
  ChatInput input(*link, edits);
  const bool interactive = input.interactive();
  if (interactive) std::cerr << "Type a message, or /help. /exit or Ctrl-D leaves.\n";
  v1::GenerateRequest history = base;
  for (;;) {
    const absl::StatusOr<std::optional<std::string>> typed = input.Read();
    if (!typed.ok() && input.has_text() && conversation.TakeCtrlC()) continue;
    if (!typed.ok() || !typed->has_value() || *typed == "/exit") return typed.status();
    const std::string& line = **typed;
    if (line.empty()) continue;
    if (line == "/clear") {
      history = base;
      if (interactive) std::cerr << "The conversation is forgotten.\n";
      continue;
    }
    if (line == "/help" || (interactive && LooksLikeCommand(line))) {
      if (line != "/help") std::cerr << "There is no command " << line << ".\n";
      std::cerr << kChatHelp;
      continue;
    }

    v1::GenerateRequest request = history;
    AddMessage(request, "user", line);
    std::string answer;
    absl::Status status = RequireUtf8(line, "the message");
    if (status.ok()) status = conversation.Answer(request, answer);
    if (status.ok() || (interactive && conversation.TakeCtrlC())) {
      AddMessage(request, "assistant", answer);
      history = std::move(request);
    } else if (interactive && IsRefusal(status)) {
      std::cerr << "error: " << status.message() << '\n';
    } else {
      return status;
    }
  }
}

}  // namespace tandem
