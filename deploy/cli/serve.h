#pragma once

#include <filesystem>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "deploy/cli/draft_choice.h"
#include "deploy/cli/interrupts.h"
#include "deploy/cli/load_progress.h"
#include "deploy/cli/ready_message.h"
#include "proto/model_files/model_location.h"
#include "proto/runtime/process.h"

namespace tandem {

// Flags to hand on to a child, such as {"--dtype", "float32"}. Those without a value are left out.
using ChildFlags = std::map<std::string, std::optional<std::string>>;

struct ServerOptions {
  ModelReference model;
  std::string served_model_name;  // Empty means the model as it was named.
  std::string host = "127.0.0.1";
  int port = 50051;
  int replicas = 1;
  int stages = 1;           // Pipeline stages in each replica.
  int ranks_per_stage = 1;  // Tensor-parallel workers in each stage.
  std::string draft;        // kNgram, kMtp, a model, or empty.
  DraftChoice located_draft;
  std::vector<std::string> lora_modules;  // NAME=PATH
  bool allow_special_tokens = false;
  bool return_sampling_mask = false;
  bool return_routed_experts = false;
  bool fp8_arithmetic = false;
  std::vector<std::string> api_keys;  // In place of --api-keys-file.
  bool logs_progress = false;         // Shows how far the model has loaded without a terminal too.
  ChildFlags router_flags;
  ChildFlags worker_flags;
  // The TANDEM_* variables that this program has already interpreted. Children do not see them.
  std::vector<std::string> own_variables;
};

// Fails if a port that the router is to take is not free. That is worth knowing before a model has
// been downloaded and loaded.
absl::Status CheckPorts(const ServerOptions& options);

// Downloads what is missing. Returns the model's folder, and fills in `located_draft`. An adapter
// that is given as the model joins `lora_modules`, and its base takes its place.
absl::StatusOr<std::filesystem::path> LocateModels(ServerOptions& options);

// A router and its workers, running as children of this process.
class LocalServer {
 public:
  // Serves the model in `folder`, and returns once the router is healthy. `interrupts` must
  // outlive the server.
  static absl::StatusOr<std::unique_ptr<LocalServer>> Start(ServerOptions options,
                                                            const std::filesystem::path& folder,
                                                            Interrupts& interrupts);
  // Asks the router to stop, then the workers. Kills any that take too long, or at a new signal.
  // After SIGTERM the router finishes its requests first.
  ~LocalServer();

  // HOST:PORT at which this machine reaches the router.
  const std::string& address() const { return address_; }
  // What the router printed up to and including its `listening on` line.
  const std::vector<std::string>& announcement() const { return children_.back().announcement; }
  // What it takes to say that the server is ready.
  ReadyServer Describe(const ServerOptions& options) const;

  // Waits at most `timeout` for something to happen. Fails after a signal or the end of a child.
  absl::Status Watch(absl::Duration timeout);
  // From now on Watch starts a replica again, on its old ports, when one of its workers ends.
  void RestartWorkers() { restarts_ = true; }
  // Whether Watch has failed because a worker would come back with other files than the router's.
  bool outdated() const { return outdated_; }

 private:
  // In the order in which they are stopped.
  enum class Role { kRouter, kLeader, kFollower };

  struct Child {
    Role role;
    int replica;  // -1 for the router.
    Command command;
    std::unique_ptr<ChildProcess> process;
    std::vector<std::string> announcement;
    std::string address;       // Empty until the child listens.
    std::string rank_address;  // Where it waits for its followers, if it does.
    std::string device;
    int loaded_percent = 0;  // Of its weights.
    absl::Time started;
    absl::Duration pause;  // How long it waited before its latest restart.
    std::optional<absl::Time> restart_at;
    bool restarting = false;  // It has ended, and does not listen again yet.
  };

  explicit LocalServer(Interrupts& interrupts) : interrupts_(interrupts) {}
  absl::Status Launch(Role role, int replica, const Command& command);
  absl::Status LaunchRouter(Command command, const std::vector<std::string>& api_keys);
  // Returns the replicas' addresses once they listen.
  absl::StatusOr<std::vector<std::string>> LaunchWorkers(const ServerOptions& options,
                                                         const std::string& folder);
  // Waits until every child but the followers has announced that address.
  absl::Status AwaitAddresses(std::string Child::* address);
  absl::Status AwaitHealthy();
  void ShowProgress();
  void ReadOutput(absl::Duration timeout);
  std::string StampFolders() const;
  void PlanRestart(int replica, const absl::Status& why);
  absl::Status Restart(Child& child);
  void Stop(Role role, int signal, absl::Duration time_limit);

  Interrupts& interrupts_;
  std::vector<Child> children_;  // Each replica's rank 0, the others, any draft worker, the router.
  std::string address_;
  bool tls_ = false;
  bool restarts_ = false;
  std::vector<std::filesystem::path> folders_;  // The folders of the model and of any drafter.
  std::string stamp_;  // The CheckpointStamp of those folders, from before any child read them.
  bool outdated_ = false;
  std::optional<LoadProgress> progress_;  // While it starts.
};

// `tandem serve`: runs until a signal, which is OK, or until the router ends. If a worker must be
// started again after the model's files were replaced, all are, on the same ports.
absl::Status Serve(ServerOptions options);

}  // namespace tandem
