#pragma once

#include <google/protobuf/message.h>
#include <grpcpp/server_context.h>
#include <grpcpp/support/byte_buffer.h>
#include <grpcpp/support/server_callback.h>

#include <atomic>
#include <deque>
#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include "proto/runtime/mutex.h"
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
                       public WriteStarter::Writer,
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

  // Reads the request. Call it at most once, before the call is handed to gRPC.
  void Read(UploadWatch& uploads, OnRequest on_request);
  // Calls `cancel` when the call ends early, or at once if it already has.
  void StopWith(CancelFunction cancel);

  // Writes one message of a stream.
  void Send(const google::protobuf::Message& message);
  // Counts `bytes` of a reply that is still being gathered against the memory budget. If they do
  // not fit, this ends the call and returns false, and the caller must free what it has gathered.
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

  // Counts `bytes` of the reply against the budget. If they do not fit, it ends the call.
  bool Reserve(size_t bytes) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void EndLocked(absl::Status status) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void ScheduleWrite() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  bool HasEnded() ABSL_LOCKS_EXCLUDED(mutex_);

  const Caller caller_;
  grpc::CallbackServerContext& context_;
  WriteStarter& starter_;
  std::shared_ptr<GrpcCall> self_;  // Keeps the call alive until gRPC is done with it.

  UploadWatch* uploads_ = nullptr;
  UploadWatch::Id upload_ = 0;
  OnRequest on_request_;
  Bytes request_ = std::make_unique<grpc::ByteBuffer>();

  std::atomic<size_t> backlog_ = 0;
  // The message being written. There is one write at a time, and only it touches this.
  grpc::ByteBuffer outgoing_;

  Mutex mutex_;
  MemoryLease lease_ ABSL_GUARDED_BY(mutex_){caller_.memory, MemoryUse::kReply};
  std::deque<grpc::Slice> queue_ ABSL_GUARDED_BY(mutex_);       // The first is being written.
  std::optional<absl::Status> status_ ABSL_GUARDED_BY(mutex_);  // Set once the call has been ended.
  CancelFunction cancel_ ABSL_GUARDED_BY(mutex_);
  bool cancelled_ ABSL_GUARDED_BY(mutex_) = false;
  bool writing_ ABSL_GUARDED_BY(mutex_) = false;  // A write is under way or scheduled.
  bool has_written_ ABSL_GUARDED_BY(mutex_) = false;
  bool write_failed_ ABSL_GUARDED_BY(mutex_) = false;
};

}  // namespace tandem
