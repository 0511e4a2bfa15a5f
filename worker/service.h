#pragma once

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
  explicit WorkerService(const LoadedEngine& loaded);
  // The server must have shut down.
  ~WorkerService() override;

  grpc::ServerBidiReactor<v1::SessionRequest, v1::SessionResponse>* Session(
      grpc::CallbackServerContext* context) override;
  grpc::ServerUnaryReactor* GetLoad(grpc::CallbackServerContext* context,
                                    const v1::GetLoadRequest* request,
                                    v1::GetLoadResponse* response) override;

 private:
  class Stream;

  void Send(SessionId session, v1::SessionResponse response);

  v1::SessionResponse greeting_;
  std::mutex mutex_;  // Guards the streams and their queues.
  std::map<SessionId, Stream*> streams_;
  SessionId last_session_ = 0;
  Inbox inbox_;
  Scheduler scheduler_;
  std::thread thread_;
};

}  // namespace tandem
