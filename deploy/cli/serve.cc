#include "deploy/cli/serve.h"

#include <algorithm>
#include <csignal>
#include <iostream>

#include "absl/log/check.h"
#include "absl/status/status_macros.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/time/clock.h"
#include "deploy/cli/client.h"
#include "deploy/cli/pull.h"
#include "kernels/cpu/host.h"
#include "proto/model_files/model_identity.h"

namespace tandem {
namespace {

constexpr char kRouter[] = "tandem-router";
constexpr char kWorker[] = "tandem-worker";
constexpr std::string_view kListening = "listening on ";
constexpr std::string_view kLeading = "leading on ";
constexpr absl::Duration kWatchInterval = absl::Milliseconds(200);
constexpr absl::Duration kShortWait = absl::Milliseconds(10);
// Counted from when all children listen, so that it does not include loading the weights.
constexpr absl::Duration kHealthyWithin = absl::Seconds(60);
constexpr absl::Duration kStopWithin = absl::Seconds(5);
// A worker that keeps dying soon after its start waits twice as long before each restart.
constexpr absl::Duration kShortestPause = absl::Milliseconds(100);
constexpr absl::Duration kLongestPause = absl::Seconds(20);

Command ChildCommand(const char* program, const ChildFlags& flags, const ServerOptions& options) {
  // In groups of their own, the children stop in our order and outlive a Ctrl-C in a chat.
  Command command{.program = program, .hidden_variables = options.own_variables, .own_group = true};
  for (const auto& [flag, value] : flags) {
    if (value) command.arguments.insert(command.arguments.end(), {flag, *value});
  }
  return command;
}

Command WorkerCommand(const ServerOptions& options, const std::string& folder, int replica,
                      int rank, const std::string& leader) {
  ChildFlags flags = options.worker_flags;
  flags["--model"] = folder;
  flags["--host"] = "127.0.0.1";
  flags["--port"] = "0";
  const int workers = options.replicas * options.ranks;
  if (workers > 1 && !flags["--threads"]) {
    flags["--threads"] = absl::StrCat(std::max(1, cpu::AvailableCores() / workers));
  }
  if (options.replicas > 1) flags["--first-gpu"] = absl::StrCat(replica * options.ranks);
  if (options.ranks > 1) {
    flags["--tensor-parallel"] = absl::StrCat(options.ranks);
    flags["--rank"] = absl::StrCat(rank);
    flags["--leader"] = leader;
  }
  Command command = ChildCommand(kWorker, flags, options);
  command.hidden_variables.emplace_back("TANDEM_RANK");
  return command;
}

// It takes one thread, since it runs while the target does.
Command DraftWorkerCommand(const ServerOptions& options) {
  ChildFlags flags = {{"--model", options.located_draft.folder},
                      {"--host", "127.0.0.1"},
                      {"--port", "0"},
                      {"--threads", "1"}};
  for (const char* shared : {"--device", "--cuda-module", "--log-format"})
    flags[shared] = options.worker_flags.at(shared);
  return ChildCommand(kWorker, flags, options);
}

Command RouterCommand(const ServerOptions& options, const std::string& folder,
                      const std::vector<std::string>& workers) {
  std::string name = options.model.name;
  while (name.size() > 1 && name.back() == '/') name.pop_back();
  ChildFlags flags = options.router_flags;
  flags["--model"] = folder;
  flags["--served-model-name"] =
      options.served_model_name.empty() ? name : options.served_model_name;
  flags["--workers"] = absl::StrJoin(workers, ",");
  flags["--host"] = options.host;
  flags["--port"] = absl::StrCat(options.port);
  if (!flags["--memory-budget-mib"]) {
    // The workers' caches may come to fill half of what is free now, and the router cannot see
    // that.
    const size_t free_mib = cpu::AvailableMemory() >> 20;
    flags["--memory-budget-mib"] = absl::StrCat(std::clamp<size_t>(free_mib * 3 / 8, 16, 4096));
  }
  Command command = ChildCommand(kRouter, flags, options);
  if (options.allow_special_tokens) command.arguments.emplace_back("--allow-special-tokens");
  return command;
}

// Replaces a wildcard host with the loopback address.
std::string LocalAddressOf(const std::string& address) {
  const size_t colon = std::min(address.rfind(':'), address.size());
  const std::string host = address.substr(0, colon);
  const bool wildcard = host == "0.0.0.0" || host == "[::]" || host == "::";
  return wildcard ? "127.0.0.1" + address.substr(colon) : address;
}

// Makes a later start take the ports that `server` has.
void KeepPorts(const LocalServer& server, ServerOptions& options) {
  for (const std::string& line : server.announcement()) {
    const std::string port = line.substr(line.rfind(':') + 1);
    if (line.starts_with(kListening)) CHECK(absl::SimpleAtoi(port, &options.port)) << line;
    if (line.starts_with("http on ")) options.router_flags["--http-port"] = port;
    if (line.starts_with("admin on ")) options.router_flags["--admin-port"] = port;
  }
}

absl::Status RunServer(ServerOptions options, const std::filesystem::path& folder,
                       Interrupts& interrupts) {
  while (true) {
    ASSIGN_OR_RETURN(const auto server, LocalServer::Start(options, folder, interrupts));
    for (const std::string& line : server->announcement()) std::cout << line << '\n' << std::flush;
    std::cerr << "Chat with it: tandem chat --server " + server->address() + "\n";
    server->RestartWorkers();
    absl::Status status;
    while (status.ok()) status = server->Watch(kWatchInterval);
    if (!server->outdated()) return status;
    std::cerr << absl::StrCat("warning: ", status.message(),
                              "; ending all requests, to serve the new files\n");
    KeepPorts(*server, options);
  }
}

}  // namespace

absl::StatusOr<std::unique_ptr<LocalServer>> LocalServer::Start(ServerOptions options,
                                                                const std::filesystem::path& folder,
                                                                Interrupts& interrupts) {
  std::unique_ptr<LocalServer> server(new LocalServer(interrupts));
  const DraftChoice& draft = options.located_draft;
  server->folders_ = {folder};
  if (!draft.folder.empty()) server->folders_.emplace_back(draft.folder);
  server->stamp_ = server->StampFolders();
  server->tls_ = options.router_flags["--tls-cert"].has_value();
  options.worker_flags["--log-format"] = options.router_flags["--log-format"];
  if (options.draft == kNgram) options.router_flags["--draft"] = kNgram;
  if (draft.beside_target) options.worker_flags["--draft"] = draft.folder;
  ASSIGN_OR_RETURN(const std::vector<std::string> workers, server->LaunchWorkers(options, folder));
  if (!draft.folder.empty() && !draft.beside_target) {
    RETURN_IF_ERROR(server->Launch(Role::kLeader, options.replicas, DraftWorkerCommand(options)));
    RETURN_IF_ERROR(server->AwaitAddresses(&Child::address));
    options.router_flags["--draft-workers"] = server->children_.back().address;
  }
  RETURN_IF_ERROR(server->Launch(Role::kRouter, -1, RouterCommand(options, folder, workers)));
  RETURN_IF_ERROR(server->AwaitAddresses(&Child::address));
  server->address_ = LocalAddressOf(server->children_.back().address);
  RETURN_IF_ERROR(server->AwaitHealthy());
  return server;
}

LocalServer::~LocalServer() {
  const bool drains = restarts_ && interrupts_.Pending() == SIGTERM;
  interrupts_.Clear();
  Stop(Role::kRouter, drains ? SIGTERM : SIGINT, drains ? absl::InfiniteDuration() : kStopWithin);
  for (const Role role : {Role::kLeader, Role::kFollower}) Stop(role, SIGTERM, kStopWithin);
}

absl::Status LocalServer::Watch(absl::Duration timeout) {
  const bool loading = std::ranges::any_of(children_, &Child::restarting);
  ReadOutput(timeout);
  RETURN_IF_ERROR(interrupts_.Check());
  // A worker that restarts with changed files serves another model, which the router would refuse
  // for ever.
  if (loading && StampFolders() != stamp_) {
    outdated_ = true;
    return absl::FailedPreconditionError(
        absl::StrCat("the files in ", absl::StrJoin(folders_, " or ", absl::StreamFormatter()),
                     " have changed since the server started"));
  }
  for (Child& child : children_) {
    if (child.restart_at) {
      if (absl::Now() >= *child.restart_at) {
        RETURN_IF_ERROR(Restart(child));
      }
    } else if (const std::optional<absl::Status> end = child.process->Ended()) {
      absl::Status why =
          end->ok() ? absl::AbortedError(child.command.program + " stopped unexpectedly") : *end;
      if (!restarts_ || child.role == Role::kRouter) return why;
      PlanRestart(child.replica, why);
    }
  }
  return absl::OkStatus();
}

absl::Status LocalServer::Launch(Role role, int replica, const Command& command) {
  ASSIGN_OR_RETURN(auto process, ChildProcess::Start(command));
  children_.push_back({.role = role,
                       .replica = replica,
                       .command = command,
                       .process = std::move(process),
                       .started = absl::Now()});
  return absl::OkStatus();
}

std::string LocalServer::StampFolders() const {
  std::string stamp;
  for (const std::filesystem::path& folder : folders_) stamp += CheckpointStamp(folder);
  return stamp;
}

// A tensor-parallel group cannot take in a new rank, so all of the replica's workers restart.
void LocalServer::PlanRestart(int replica, const absl::Status& why) {
  std::cerr << absl::StrCat("warning: ", why.message(), "; starting its replica again\n");
  for (Child& child : children_) {
    if (child.replica != replica) continue;
    child.process->Signal(SIGKILL);
    child.restarting = child.role == Role::kLeader;
    const bool died_early = absl::Now() - child.started < kLongestPause;
    child.pause =
        std::clamp(died_early ? 2 * child.pause : kShortestPause, kShortestPause, kLongestPause);
    child.restart_at = absl::Now() + child.pause;
  }
}

absl::Status LocalServer::Restart(Child& child) {
  std::vector<std::string>& arguments = child.command.arguments;
  const auto set = [&](std::string_view flag, const std::string& value) {
    if (!value.empty()) *(std::ranges::find(arguments, flag) + 1) = value;
  };
  set("--port", child.address.substr(child.address.rfind(':') + 1));
  set("--leader", child.rank_address);
  child.process->Wait().IgnoreError();
  ASSIGN_OR_RETURN(child.process, ChildProcess::Start(child.command));
  child.started = absl::Now();
  child.restart_at.reset();
  return absl::OkStatus();
}

absl::StatusOr<std::vector<std::string>> LocalServer::LaunchWorkers(const ServerOptions& options,
                                                                    const std::string& folder) {
  for (int replica = 0; replica < options.replicas; ++replica) {
    RETURN_IF_ERROR(
        Launch(Role::kLeader, replica, WorkerCommand(options, folder, replica, 0, "127.0.0.1:0")));
  }
  if (options.ranks > 1) {
    RETURN_IF_ERROR(AwaitAddresses(&Child::rank_address));
  }
  for (int replica = 0; replica < options.replicas; ++replica) {
    for (int rank = 1; rank < options.ranks; ++rank) {
      RETURN_IF_ERROR(
          Launch(Role::kFollower, replica,
                 WorkerCommand(options, folder, replica, rank, children_[replica].rank_address)));
    }
  }
  RETURN_IF_ERROR(AwaitAddresses(&Child::address));
  std::vector<std::string> addresses(options.replicas);
  for (int i = 0; i < options.replicas; ++i) addresses[i] = children_[i].address;
  return addresses;
}

absl::Status LocalServer::AwaitAddresses(std::string Child::* address) {
  const auto awaited = [&](const Child& child) {
    return child.role != Role::kFollower && (child.*address).empty();
  };
  while (std::ranges::any_of(children_, awaited)) RETURN_IF_ERROR(Watch(kWatchInterval));
  return absl::OkStatus();
}

absl::Status LocalServer::AwaitHealthy() {
  std::unique_ptr<Client> client;
  for (const absl::Time deadline = absl::Now() + kHealthyWithin; absl::Now() < deadline;) {
    if (client == nullptr)
      client = Client::Connect(address_, {.tls = tls_, .own_child = true}).value_or(nullptr);
    if (client != nullptr && client->IsServing()) return absl::OkStatus();
    RETURN_IF_ERROR(Watch(kShortWait));
  }
  return absl::DeadlineExceededError(absl::StrCat(
      kRouter, " at ", address_, " is not healthy after ", absl::FormatDuration(kHealthyWithin)));
}

void LocalServer::ReadOutput(absl::Duration timeout) {
  std::vector<int> outputs(children_.size());
  std::ranges::transform(children_, outputs.begin(),
                         [](const Child& child) { return child.process->output(); });
  if (!interrupts_.Wait(outputs, timeout)) return;
  for (Child& child : children_) {
    for (const std::string& line : child.process->ReadLines()) {
      if (!child.address.empty()) {
        if (line.starts_with(kListening)) child.restarting = false;
        std::cerr << line + "\n";
        continue;
      }
      child.announcement.push_back(line);
      if (line.starts_with(kListening)) child.address = line.substr(kListening.size());
      if (line.starts_with(kLeading)) child.rank_address = line.substr(kLeading.size());
    }
  }
}

void LocalServer::Stop(Role role, int signal, absl::Duration time_limit) {
  const auto runs = [&](const Child& child) {
    return child.role == role && !child.process->Ended();
  };
  for (const Child& child : children_) {
    if (runs(child)) child.process->Signal(signal);
  }
  const absl::Time deadline = absl::Now() + time_limit;
  while (std::ranges::any_of(children_, runs) && absl::Now() < deadline &&
         interrupts_.Pending() == 0) {
    ReadOutput(kShortWait);
  }
}

absl::StatusOr<std::filesystem::path> LocateModels(ServerOptions& options) {
  ASSIGN_OR_RETURN(auto folder, LocateModel(options.model, ModelFiles::kAll, DownloadModel));
  const std::string draft = options.draft == options.model.name ? folder.string() : options.draft;
  ASSIGN_OR_RETURN(options.located_draft, DraftChoice::Locate(draft, folder));
  return folder;
}

absl::Status Serve(ServerOptions options) {
  ASSIGN_OR_RETURN(const auto folder, LocateModels(options));
  Interrupts interrupts;
  const absl::Status status = RunServer(options, folder, interrupts);
  return IsInterruption(status) ? absl::OkStatus() : status;
}

}  // namespace tandem
