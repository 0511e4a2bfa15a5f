#include "deploy/cli/serve.h"

#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <iterator>

#include "absl/cleanup/cleanup.h"
#include "absl/log/check.h"
#include "absl/status/status_macros.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/strip.h"
#include "absl/time/clock.h"
#include "deploy/cli/adapter_choice.h"
#include "deploy/cli/client.h"
#include "deploy/cli/key_arguments.h"
#include "deploy/cli/model_check.h"
#include "deploy/cli/pull.h"
#include "kernels/cpu/host.h"
#include "proto/model_files/adapter_folder.h"
#include "proto/model_files/hub_cache.h"
#include "proto/model_files/model_identity.h"
#include "proto/runtime/logging.h"

namespace tandem {
namespace {

constexpr char kRouter[] = "tandem-router";
constexpr char kWorker[] = "tandem-worker";
constexpr std::string_view kListening = "listening on ";
constexpr std::string_view kLeading = "leading on ";
constexpr std::string_view kHttpOn = "http on ";
constexpr std::string_view kAdminOn = "admin on ";
constexpr std::string_view kRunningOn = "running on ";
constexpr std::string_view kLoaded = "loaded ";
constexpr int kDefaultHttpPort = 8000;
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

int RanksPerReplica(const ServerOptions& options) {
  return options.stages * options.ranks_per_stage;
}

Command WorkerCommand(const ServerOptions& options, const std::string& folder, int replica,
                      int rank, const std::string& leader) {
  ChildFlags flags = options.worker_flags;
  flags["--model"] = folder;
  flags["--host"] = "127.0.0.1";
  flags["--port"] = "0";
  const int ranks = RanksPerReplica(options);
  const int workers = options.replicas * ranks;
  if (workers > 1 && !flags["--threads"]) {
    flags["--threads"] = absl::StrCat(std::max(1, cpu::AvailableCores() / workers));
  }
  if (options.replicas > 1) flags["--first-gpu"] = absl::StrCat(replica * ranks);
  if (options.stages > 1) flags["--pipeline-parallel"] = absl::StrCat(options.stages);
  if (ranks > 1) {
    flags["--tensor-parallel"] = absl::StrCat(options.ranks_per_stage);
    flags["--rank"] = absl::StrCat(rank);
    flags["--leader"] = leader;
  }
  Command command = ChildCommand(kWorker, flags, options);
  if (options.fp8_arithmetic) command.arguments.emplace_back("--fp8-arithmetic");
  if (rank == 0 && !options.lora_modules.empty()) {
    command.arguments.emplace_back("--lora-modules");
    std::ranges::copy(options.lora_modules, std::back_inserter(command.arguments));
  }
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

std::string ServedName(const ServerOptions& options) {
  if (!options.served_model_name.empty()) return options.served_model_name;
  std::string name = options.model.name;
  while (name.size() > 1 && name.back() == '/') name.pop_back();
  return name;
}

Command RouterCommand(const ServerOptions& options, const std::string& folder,
                      const std::vector<std::string>& workers) {
  ChildFlags flags = options.router_flags;
  flags["--model"] = folder;
  flags["--served-model-name"] = ServedName(options);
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
  if (options.return_sampling_mask) command.arguments.emplace_back("--return-sampling-mask");
  if (options.return_routed_experts)
    command.arguments.emplace_back("--enable-return-routed-experts");
  return command;
}

// The address on the line of `announcement` that begins with `start`.
std::optional<HostPort> AnnouncedAddress(const std::vector<std::string>& announcement,
                                         std::string_view start) {
  for (std::string_view line : announcement) {
    if (absl::ConsumePrefix(&line, start)) return HostPort::Parse(line);
  }
  return std::nullopt;
}

// Makes a later start take the ports that `server` has.
void KeepPorts(const ReadyServer& server, ServerOptions& options) {
  options.port = server.grpc.port;
  options.router_flags["--http-port"] = absl::StrCat(server.http.port);
  if (server.admin_port >= 0)
    options.router_flags["--admin-port"] = absl::StrCat(server.admin_port);
}

// Refuses a drafter that could not run, before either model's weights are downloaded.
absl::Status CheckDraftBeforeDownloads(const ServerOptions& options) {
  const std::string& name = options.draft;
  if (name.empty() || name == kNgram || name == options.model.name) return absl::OkStatus();
  if (!IsOnHub(options.model.name) && !IsOnHub(name)) return absl::OkStatus();
  ASSIGN_OR_RETURN(const auto target, LocateModel(options.model, ModelFiles::kText, DownloadModel));
  if (IsAdapterOnly(target)) return absl::OkStatus();  // Its base is checked in turn.
  if (name == kMtp) return CheckHasMtp(target);
  ASSIGN_OR_RETURN(const auto drafter, LocateModel({name}, ModelFiles::kText, DownloadModel),
                   _.SetPrepend() << "--draft: ");
  if (IsDrafterOnly(drafter)) return CheckDrafterFits(drafter, target);
  RETURN_IF_ERROR(CheckSupported(drafter)).SetPrepend() << "--draft: ";
  return absl::OkStatus();
}

// Makes the adapter in `folder` the one that requests get by default, and its base the model.
absl::Status ServeOnBase(const std::filesystem::path& folder, ServerOptions& options) {
  const std::string name = ServedName(options);
  if (absl::StrContains(name, '=')) {
    return absl::InvalidArgumentError(
        absl::StrCat("an adapter cannot be named ", name,
                     "; give a --served-model-name without an equals sign"));
  }
  options.lora_modules.push_back(absl::StrCat(name, "=", folder.string()));
  options.router_flags["--default-adapter"] = name;
  ASSIGN_OR_RETURN(options.model, BaseOfAdapter(folder));
  options.served_model_name.clear();
  return absl::OkStatus();
}

absl::Status RunServer(ServerOptions options, const std::filesystem::path& folder,
                       Interrupts& interrupts) {
  while (true) {
    ASSIGN_OR_RETURN(const auto server, LocalServer::Start(options, folder, interrupts));
    const ReadyServer ready = server->Describe(options);
    PrintReady(ready);
    // These lines are for scripts. A person has just read the same.
    if (isatty(STDOUT_FILENO) != 1) std::ranges::for_each(server->announcement(), Announce);
    server->RestartWorkers();
    absl::Status status;
    while (status.ok()) status = server->Watch(kWatchInterval);
    if (!server->outdated()) return status;
    PrintWarning(absl::StrCat(status.message(), "; ending all requests, to serve the new files"));
    KeepPorts(ready, options);
  }
}

}  // namespace

absl::StatusOr<std::unique_ptr<LocalServer>> LocalServer::Start(ServerOptions options,
                                                                const std::filesystem::path& folder,
                                                                Interrupts& interrupts) {
  std::unique_ptr<LocalServer> server(new LocalServer(interrupts));
  server->progress_.emplace(ServedName(options), options.logs_progress);
  const DraftChoice& draft = options.located_draft;
  server->folders_ = {folder};
  if (!draft.folder.empty()) server->folders_.emplace_back(draft.folder);
  server->stamp_ = server->StampFolders();
  server->tls_ = options.router_flags["--tls-cert"].has_value();
  options.worker_flags["--log-format"] = options.router_flags["--log-format"];
  if (options.draft == kNgram) options.router_flags["--draft"] = kNgram;
  if (options.draft == kMtp) options.worker_flags["--draft"] = kMtp;
  if (draft.beside_target) options.worker_flags["--draft"] = draft.folder;
  ASSIGN_OR_RETURN(const std::vector<std::string> workers, server->LaunchWorkers(options, folder));
  if (!draft.folder.empty() && !draft.beside_target) {
    RETURN_IF_ERROR(server->Launch(Role::kLeader, options.replicas, DraftWorkerCommand(options)));
    RETURN_IF_ERROR(server->AwaitAddresses(&Child::address));
    options.router_flags["--draft-workers"] = server->children_.back().address;
  }
  RETURN_IF_ERROR(server->LaunchRouter(RouterCommand(options, folder, workers), options.api_keys));
  RETURN_IF_ERROR(server->AwaitAddresses(&Child::address));
  server->address_ = LocalAddressOf(server->Describe(options).grpc).ToString();
  RETURN_IF_ERROR(server->AwaitHealthy());
  server->progress_.reset();
  return server;
}

ReadyServer LocalServer::Describe(const ServerOptions& options) const {
  const auto keys_file = options.router_flags.find("--api-keys-file");
  const bool has_keys_file = keys_file != options.router_flags.end() && keys_file->second;
  const auto adapter = options.router_flags.find("--default-adapter");
  ReadyServer ready = {
      .model = adapter == options.router_flags.end() ? ServedName(options) : *adapter->second,
      .http = AnnouncedAddress(announcement(), kHttpOn).value_or(HostPort()),
      .grpc = AnnouncedAddress(announcement(), kListening).value_or(HostPort()),
      .tls = tls_,
      .has_keys = !options.api_keys.empty() || has_keys_file};
  if (const auto admin = AnnouncedAddress(announcement(), kAdminOn)) ready.admin_port = admin->port;
  for (const Child& child : children_) {
    const bool drafts = child.replica == options.replicas;
    if (!child.device.empty() && !drafts) ready.devices.push_back(child.device);
  }
  return ready;
}

LocalServer::~LocalServer() {
  progress_.reset();
  const bool drains = restarts_ && interrupts_.Pending() == SIGTERM;
  interrupts_.Clear();
  Stop(Role::kRouter, drains ? SIGTERM : SIGINT, drains ? absl::InfiniteDuration() : kStopWithin);
  for (const Role role : {Role::kLeader, Role::kFollower}) Stop(role, SIGTERM, kStopWithin);
}

absl::Status LocalServer::Watch(absl::Duration timeout) {
  const bool loading = std::ranges::any_of(children_, &Child::restarting);
  ReadOutput(timeout);
  ShowProgress();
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

absl::Status LocalServer::LaunchRouter(Command command, const std::vector<std::string>& api_keys) {
  if (api_keys.empty()) return Launch(Role::kRouter, -1, command);
  ASSIGN_OR_RETURN(const int keys_file, WriteKeysToMemory(api_keys));
  const absl::Cleanup closer = [&] { close(keys_file); };
  command.input = keys_file;
  command.arguments.insert(command.arguments.end(), {"--api-keys-file", "/proc/self/fd/0"});
  return Launch(Role::kRouter, -1, command);
}

// The slowest worker decides.
void LocalServer::ShowProgress() {
  if (!progress_) return;
  int percent = 100;
  for (const Child& child : children_) {
    if (child.role != Role::kRouter) percent = std::min(percent, child.loaded_percent);
  }
  progress_->Update(percent);
}

std::string LocalServer::StampFolders() const {
  std::string stamp;
  for (const std::filesystem::path& folder : folders_) stamp += CheckpointStamp(folder);
  return stamp;
}

// A group of ranks cannot take in a new rank, so all of the replica's workers restart.
void LocalServer::PlanRestart(int replica, const absl::Status& why) {
  PrintWarning(absl::StrCat(why.message(), "; starting its replica again"));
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
  const int ranks = RanksPerReplica(options);
  if (ranks > 1) {
    RETURN_IF_ERROR(AwaitAddresses(&Child::rank_address));
  }
  for (int replica = 0; replica < options.replicas; ++replica) {
    for (int rank = 1; rank < ranks; ++rank) {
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
      std::string_view rest = line;
      if (absl::ConsumePrefix(&rest, kLoaded)) {
        CHECK(absl::SimpleAtoi(absl::StripSuffix(rest, "%"), &child.loaded_percent)) << line;
      } else if (absl::ConsumePrefix(&rest, kRunningOn)) {
        child.device = rest;
      } else if (child.address.empty()) {
        child.announcement.push_back(line);
        if (absl::ConsumePrefix(&rest, kListening)) child.address = rest;
        if (absl::ConsumePrefix(&rest, kLeading)) child.rank_address = rest;
      } else {
        if (line.starts_with(kListening)) child.restarting = false;
        PrintNote(absl::StrCat("a restarted ", child.command.program, " is ", line));
      }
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

absl::Status CheckPorts(const ServerOptions& options) {
  std::vector<std::pair<std::string, int>> ports = {
      {"--port", options.port}, {"--http-port", kDefaultHttpPort}, {"--admin-port", 0}};
  std::map<int, std::string> flag_of_port;
  for (auto& [flag, port] : ports) {
    const auto given = options.router_flags.find(flag);
    if (given != options.router_flags.end() && given->second &&
        !absl::SimpleAtoi(*given->second, &port)) {
      return absl::InvalidArgumentError(
          absl::StrCat(flag, " is ", *given->second, "; give a number"));
    }
    if (port != 0 && !flag_of_port.emplace(port, flag).second) {
      return absl::InvalidArgumentError(
          absl::StrCat(flag_of_port[port], " and ", flag, " are both ", port,
                       "; --port is for gRPC, and --http-port is what vLLM calls --port"));
    }
    RETURN_IF_ERROR((HostPort{options.host, port}.CheckFree(flag)));
  }
  return absl::OkStatus();
}

absl::StatusOr<std::filesystem::path> LocateModels(ServerOptions& options) {
  ASSIGN_OR_RETURN(options.lora_modules, LocateAdapters(options.lora_modules));
  const auto locate = [&]() -> absl::StatusOr<std::filesystem::path> {
    RETURN_IF_ERROR(CheckDraftBeforeDownloads(options));
    return LocateModel(options.model, ModelFiles::kAll, DownloadModel);
  };
  ASSIGN_OR_RETURN(std::filesystem::path folder, locate());
  if (IsAdapterOnly(folder)) {
    RETURN_IF_ERROR(ServeOnBase(folder, options));
    ASSIGN_OR_RETURN(folder, locate(), _.SetPrepend() << "the adapter's base: ");
  }
  const std::string draft = options.draft == options.model.name ? folder.string() : options.draft;
  ASSIGN_OR_RETURN(options.located_draft, DraftChoice::Locate(draft, folder));
  return folder;
}

absl::Status Serve(ServerOptions options) {
  options.logs_progress = true;
  RETURN_IF_ERROR(CheckKeys(options.api_keys));
  RETURN_IF_ERROR(CheckPorts(options));
  ASSIGN_OR_RETURN(const auto folder, LocateModels(options));
  Interrupts interrupts;
  const absl::Status status = RunServer(options, folder, interrupts);
  return IsInterruption(status) ? absl::OkStatus() : status;
}

}  // namespace tandem
