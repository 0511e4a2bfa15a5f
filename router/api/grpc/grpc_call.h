#pragma once

#include <google/protobuf/message.h>
#include <grpcpp/server_context.h>
#include <grpcpp/support/byte_buffer.h>
#include <grpcpp/support/server_callback.h>

#include <atomic>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "router/api/grpc/upload_watch.h"
#include "router/api/write_starter.h"
#include "router/request/inference.h"
#include "router/request/memory_budget.h"

namespace tandem {

grpc::Slice ToSlice(const google::protobuf::Message& message);

// One call of any method, as bytes: it reads one message, and writes any number. gRPC and the
// router own it jointly. A deadline reaches it as a cancellation. Thread-safe, and once it has been
// ended its methods do nothing.
class GrpcCall final : public grpc::ServerBidiReactor<grpc::ByteBuffer, grpc::ByteBuffer>,
                       public WriteStarter::Stream,
                       public std::enable_shared_from_this<GrpcCall> {
 public:
  using Bytes = std::unique_ptr<grpc::ByteBuffer>;  // A buffer cannot be moved.
  using OnRequest = std::function<void(const std::shared_ptr<GrpcCall>&, Bytes)>;

  static std::shared_ptr<GrpcCall> Create(Caller caller, grpc::CallbackServerContext& context,
                                          WriteStarter& starter);
  GrpcCall(Caller caller, grpc::CallbackServerContext& context, WriteStarter& starter)
      : caller_(std::move(caller)), context_(context), starter_(starter) {}

  const Caller& caller() const { return caller_; }
  // Bytes that the client has not taken yet.
  size_t backlog() const { return backlog_; }

  // At most once, before the call is handed to gRPC.
  void Read(UploadWatch& uploads, OnRequest on_request);
  // Calls `cancel` if the call ends early, or has.
  void StopWith(CancelFunction cancel);

  // Writes one message of a stream.
  void Send(const google::protobuf::Message& message);
  // Counts a whole reply so far. If it does not fit, this ends the call and returns false.
  bool ReserveReply(size_t bytes);
  // Ends a call that has sent nothing, with the one message that `parts` make up.
  void Reply(const std::vector<grpc::Slice>& parts);
  void End(absl::Status status);

 private:
  void OnReadDone(bool ok) override;
  void OnWriteDone(bool ok) override;
  void OnCancel() override;
  void OnDone() override;
  void StartWriting() override;

  // These need the mutex.
  bool Reserve(size_t bytes);
  void EndLocked(absl::Status status);
  void Wake();

  const Caller caller_;
  grpc::CallbackServerContext& context_;
  WriteStarter& starter_;
  std::shared_ptr<GrpcCall> self_;  // gRPC's share.

  UploadWatch* uploads_ = nullptr;
  UploadWatch::Id upload_ = 0;
  OnRequest on_request_;
  Bytes request_ = std::make_unique<grpc::ByteBuffer>();

  std::atomic<size_t> backlog_ = 0;
  std::mutex mutex_;  // Guards all below.
  MemoryLease lease_{caller_.memory, MemoryUse::kReply};
  std::deque<grpc::Slice> queue_;       // The first is being written.
  grpc::ByteBuffer outgoing_;           // What is being written.
  std::optional<absl::Status> status_;  // Set once the call has been ended.
  CancelFunction cancel_;
  bool cancelled_ = false;
  bool writing_ = false;  // Or about to.
  bool started_ = false;
  bool broken_ = false;
};

}  // namespace tandem
