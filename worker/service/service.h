#pragma once

#include <chrono>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <thread>

#include "engine/engine.h"
#include "proto/runtime/mutex.h"
#include "tandem/v1/worker.grpc.pb.h"
#include "worker/scheduler/inbox.h"
#include "worker/scheduler/scheduler.h"
#include "worker/service/stall_watch.h"
#include "worker/versions/version_keeper.h"

namespace tandem {

// Connects routers' sessions to a scheduler that runs on a thread of its own. Another thread sends
// the routers heartbeats, and ends the sessions if the scheduler stalls or the device fails.
// Thread-safe.
class WorkerService : public v1::WorkerService::CallbackService {
 public:
  struct Options {
    std::chrono::seconds stall_limit{3};
    // Nothing is sent to a router once this says that the engine's results cannot be trusted.
    std::function<bool()> sound = [] { return true; };
    // Called from a thread of the service's own once the device has failed and the sessions have
    // been ended. It must see to it that the process ends.
    std::function<void(const absl::Status&)> on_device_failure;
  };

  WorkerService(Engine& engine, std::unique_ptr<VersionKeeper> versions, Options options);
  // The server must have shut down.
  ~WorkerService() override;

  // Ends every session and refuses new ones, so that routers take their work elsewhere.
  void Close();
  // Refuses new sessions, and asks routers to move their work if they can.
  void Drain();
  // Whether every router has ended its session.
  bool drained() const;
  bool accepting() const;
  bool stalled() const;
  std::string Metrics() const;

  grpc::ServerBidiReactor<v1::SessionRequest, v1::SessionResponse>* Session(
      grpc::CallbackServerContext* context) override;

 private:
  class SessionStream;

  void Send(SessionId session, v1::SessionResponse response);
  // Tells all routers, and those that connect later, of a change in what the worker holds.
  void Broadcast(const v1::SessionResponse& news);
  // Checks the device and the scheduler's progress, and sends a heartbeat if both are well.
  void Tick();

  const Engine& engine_;
  const Backend& backend_;
  const Options options_;
  mutable Mutex mutex_;
  v1::SessionResponse greeting_ ABSL_GUARDED_BY(mutex_);
  std::map<SessionId, SessionStream*> streams_ ABSL_GUARDED_BY(mutex_);
  SessionId last_session_ ABSL_GUARDED_BY(mutex_) = 0;
  bool closed_ ABSL_GUARDED_BY(mutex_) = false;
  bool draining_ ABSL_GUARDED_BY(mutex_) = false;
  StallWatch stall_watch_ ABSL_GUARDED_BY(mutex_);
  Inbox inbox_;
  const std::unique_ptr<VersionKeeper> versions_;
  Scheduler scheduler_;
  std::thread scheduler_thread_;
  std::jthread ticker_;
};

}  // namespace tandem
