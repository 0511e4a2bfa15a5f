#pragma once

#include <functional>
#include <map>
#include <mutex>
#include <thread>

#include "engine/load.h"
#include "tandem/v1/worker.grpc.pb.h"
#include "worker/inbox.h"
#include "worker/scheduler.h"

namespace tandem {

// Joins routers' streams to a scheduler that runs on a thread of its own.
class WorkerService : public v1::WorkerService::CallbackService {
 public:
  // Nothing is sent to a router once `sound` says that the engine's results cannot be trusted.
  WorkerService(const LoadedEngine& loaded, std::function<bool()> sound);
  // The server must have shut down.
  ~WorkerService() override;

  // Ends every stream and refuses new ones, so that routers take their work elsewhere.
  void Close();

  grpc::ServerBidiReactor<v1::SessionRequest, v1::SessionResponse>* Session(
      grpc::CallbackServerContext* context) override;
  grpc::ServerUnaryReactor* GetLoad(grpc::CallbackServerContext* context,
                                    const v1::GetLoadRequest* request,
                                    v1::GetLoadResponse* response) override;

 private:
  class Stream;

  void Send(SessionId session, v1::SessionResponse response);

  const std::function<bool()> sound_;
  v1::SessionResponse greeting_;
  std::mutex mutex_;  // Guards the streams and their queues.
  std::map<SessionId, Stream*> streams_;
  SessionId last_session_ = 0;
  bool closed_ = false;
  Inbox inbox_;
  Scheduler scheduler_;
  std::thread thread_;
};

}  // namespace tandem
