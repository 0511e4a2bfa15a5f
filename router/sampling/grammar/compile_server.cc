#include "router/sampling/grammar/compile_server.h"

#include <sys/prctl.h>
#include <unistd.h>

#include <csignal>
#include <cstring>
#include <string_view>
#include <type_traits>
#include <utility>

#include "absl/log/check.h"
#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "router/sampling/grammar/xgrammar_adapter.h"

namespace tandem {
namespace {

using Message = MessageSocket::Message;

constexpr char kServerFlag[] = "--grammar-compile-server";

// Without RunIfCompileServer, starting this program again would run its usual `main`.
bool main_can_serve = false;

// Both ends of a socket are the same program, so plain values travel as their bytes.
template <class T>
std::string ToBytes(const T& value) {
  static_assert(std::is_trivially_copyable_v<T>);
  return {reinterpret_cast<const char*>(&value), sizeof(value)};
}

template <class T>
T FromBytes(const std::string& bytes) {
  CHECK_EQ(bytes.size(), sizeof(T));
  T value;
  std::memcpy(&value, bytes.data(), sizeof(value));
  return value;
}

bool SendVocabulary(const MessageSocket& socket, const GrammarVocabulary& vocabulary) {
  Message end_tokens;
  for (const TokenId token : vocabulary.end_tokens) end_tokens.push_back(ToBytes(token));
  return socket.Send(vocabulary.pieces) && socket.Send(end_tokens);
}

std::optional<GrammarVocabulary> ReceiveVocabulary(const MessageSocket& socket) {
  std::optional<Message> pieces = socket.Receive();
  const std::optional<Message> end_tokens = socket.Receive();
  if (!pieces || !end_tokens) return std::nullopt;
  GrammarVocabulary vocabulary = {.pieces = *std::move(pieces)};
  for (const std::string& token : *end_tokens) {
    vocabulary.end_tokens.push_back(FromBytes<TokenId>(token));
  }
  return vocabulary;
}

Message EncodeRequest(const GrammarSpec& spec, const ChildLimits& limits) {
  Message request = {ToBytes(limits), ToBytes(spec.kind), spec.text};
  if (spec.after) request.push_back(*spec.after);
  return request;
}

std::pair<GrammarSpec, ChildLimits> DecodeRequest(const Message& request) {
  GrammarSpec spec = {.kind = FromBytes<GrammarSpec::Kind>(request[1]), .text = request[2]};
  if (request.size() > 3) spec.after = request[3];
  return {std::move(spec), FromBytes<ChildLimits>(request[0])};
}

Message EncodeResult(absl::StatusOr<std::string> result) {
  Message reply = {ToBytes(result.status().code())};
  reply.push_back(result.ok() ? *std::move(result) : std::string(result.status().message()));
  return reply;
}

absl::StatusOr<std::string> DecodeResult(Message reply) {
  const auto code = FromBytes<absl::StatusCode>(reply[0]);
  if (code != absl::StatusCode::kOk) return absl::Status(code, reply[1]);
  return std::move(reply[1]);
}

// Runs one compile in a child, and tells the router its result or how it died.
[[noreturn]] void MonitorMain(const XGrammarAdapter& adapter, const MessageSocket& router,
                              pid_t server) {
  DieWithParent(server);
  close(STDIN_FILENO);            // The server's socket must close when the server dies.
  std::signal(SIGCHLD, SIG_DFL);  // RunInChild needs its child's exit status.
  if (const std::optional<Message> request = router.Receive()) {
    const std::pair<GrammarSpec, ChildLimits> job = DecodeRequest(*request);
    router.Send(EncodeResult(RunInChild([&] { return adapter.Compile(job.first); }, job.second)));
  }
  _exit(0);
}

[[noreturn]] void ServerMain() {
  prctl(PR_SET_NAME, "tandem-grammar");
  // A signal to all of a service's processes is for the router, which may first finish its
  // requests.
  for (const int signal : {SIGINT, SIGTERM}) std::signal(signal, SIG_IGN);
  std::signal(SIGCHLD, SIG_IGN);  // The kernel then reaps the monitors.
  const MessageSocket control(STDIN_FILENO);
  std::optional<GrammarVocabulary> vocabulary = ReceiveVocabulary(control);
  if (!vocabulary) _exit(1);
  const XGrammarAdapter adapter(*std::move(vocabulary), /*mask_bytes=*/0,
                                std::make_shared<MemoryAccount>(SIZE_MAX));
  const pid_t server = getpid();
  while (const std::optional<MessageSocket> router = control.ReceiveSocket()) {
    // If the fork fails, the router sees its socket close.
    if (fork() == 0) MonitorMain(adapter, *router, server);
  }
  _exit(0);
}

absl::Status CancelledByShutdown() { return absl::CancelledError("was cancelled by shutdown"); }

}  // namespace

void RunIfCompileServer(int argc, char** argv) {
  if (argc == 2 && std::string_view(argv[1]) == kServerFlag) ServerMain();
  main_can_serve = true;
}

absl::Status CompileServer::Start() {
  const MutexLock lock(mutex_);
  return StartUnlessRunning();
}

absl::Status CompileServer::StartUnlessRunning() {
  CHECK(main_can_serve) << "main must call RunIfCompileServer";
  if (stopped_) return CancelledByShutdown();
  if (process_ != nullptr && !process_->Ended()) return absl::OkStatus();
  ASSIGN_OR_RETURN(auto sockets, MessageSocket::MakePair());
  {
    const MessageSocket servers_end = std::move(sockets.second);
    // This path names the running program even after an upgrade has replaced its file.
    const Command command = {.program = "/proc/self/exe",
                             .arguments = {kServerFlag},
                             .own_group = true,
                             .input = servers_end.fd()};
    ASSIGN_OR_RETURN(process_, ChildProcess::Start(command));
  }
  control_.emplace(std::move(sockets.first));
  if (SendVocabulary(*control_, vocabulary_())) return absl::OkStatus();
  process_.reset();
  return absl::UnavailableError("the compile server ended while it started");
}

absl::StatusOr<MessageSocket> CompileServer::Connect() {
  const MutexLock lock(mutex_);
  RETURN_IF_ERROR(StartUnlessRunning());
  ASSIGN_OR_RETURN(auto sockets, MessageSocket::MakePair());
  if (control_->SendSocket(sockets.second)) return std::move(sockets.first);
  return absl::UnavailableError("the compile server has ended");
}

absl::StatusOr<std::string> CompileServer::Compile(const GrammarSpec& spec,
                                                   const ChildLimits& limits) {
  const absl::StatusOr<MessageSocket> monitor = Connect();
  if (monitor.ok() && monitor->Send(EncodeRequest(spec, limits))) {
    if (std::optional<Message> reply = monitor->Receive()) return DecodeResult(*std::move(reply));
  }
  const MutexLock lock(mutex_);
  if (stopped_) return CancelledByShutdown();
  if (monitor.ok()) return absl::UnavailableError("lost its process, perhaps for want of memory");
  return absl::UnavailableError(absl::StrCat("could not start: ", monitor.status().message()));
}

void CompileServer::Stop() {
  const MutexLock lock(mutex_);
  stopped_ = true;
  process_.reset();  // Its monitors die with it, which closes their sockets.
  control_.reset();
}

}  // namespace tandem
