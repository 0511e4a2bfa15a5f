#pragma once

#include <chrono>
#include <functional>
#include <map>
#include <mutex>
#include <string>
#include <thread>

#include "engine/load.h"
#include "proto/model_files/model_identity.h"
#include "tandem/v1/worker.grpc.pb.h"
#include "worker/scheduler/inbox.h"
#include "worker/scheduler/scheduler.h"
#include "worker/service/stall_watch.h"

namespace tandem {

// Joins routers' streams to a scheduler that runs on a thread of its own. Another thread sends them
// its pulse, and ends the streams if it stalls or its device fails.
class WorkerService : public v1::WorkerService::CallbackService {
 public:
  struct Options {
    ModelIdentity identity;
    std::chrono::seconds stall_limit{3};
    // Nothing is sent to a router once this says that the engine's results cannot be trusted.
    std::function<bool()> sound = [] { return true; };
    // Called from a thread of the service's own once the device has failed and the streams have
    // been given up. It must see to it that the process ends.
    std::function<void(const absl::Status&)> on_device_failure;
  };

  WorkerService(const LoadedEngine& loaded, Options options);
  // The server must have shut down.
  ~WorkerService() override;

  // Ends every stream and refuses new ones, so that routers take their work elsewhere.
  void Close();
  // Refuses new streams, and asks routers to move their work if they can.
  void Drain();
  // Whether the routers have let go, or have long had nothing here.
  bool drained() const;
  bool accepting() const;
  bool stalled() const;
  std::string Metrics() const;

  grpc::ServerBidiReactor<v1::SessionRequest, v1::SessionResponse>* Session(
      grpc::CallbackServerContext* context) override;
  grpc::ServerUnaryReactor* GetLoad(grpc::CallbackServerContext* context,
                                    const v1::GetLoadRequest* request,
                                    v1::GetLoadResponse* response) override;

 private:
  class Stream;

  void Send(SessionId session, v1::SessionResponse response);
  void Beat();

  const Engine& engine_;
  const Backend& backend_;
  const Options options_;
  v1::SessionResponse greeting_;
  mutable std::mutex mutex_;  // Guards what follows, up to the inbox, and the streams' queues.
  std::map<SessionId, Stream*> streams_;
  SessionId last_session_ = 0;
  bool closed_ = false;
  bool draining_ = false;
  int idle_beats_ = 0;  // While draining.
  StallWatch stall_watch_;
  Inbox inbox_;
  Scheduler scheduler_;
  std::thread thread_;
  std::jthread heart_;
};

}  // namespace tandem
