#include "router/api/grpc/grpc_call.h"

#include <string>
#include <utility>

#include "absl/log/check.h"

namespace tandem {
namespace {

// A status travels in a header, and clients refuse headers of more than a few kilobytes.
constexpr size_t kMaxStatusBytes = 2000;
// The memory that is counted for gRPC's state of a call, and for each message that waits.
constexpr size_t kCallStateBytes = 15'000;
constexpr size_t kQueuedMessageBytes = 64;
// A client that has left this much unread is taken not to be reading.
constexpr size_t kUnreadBytes = size_t{32} << 10;

grpc::Status ToGrpc(const absl::Status& status) {
  return {static_cast<grpc::StatusCode>(status.code()),
          std::string(status.message().substr(0, kMaxStatusBytes))};
}

}  // namespace

grpc::Slice ToSlice(const google::protobuf::Message& message) {
  grpc::Slice slice(message.ByteSizeLong());
  const uint8_t* end = message.SerializeWithCachedSizesToArray(const_cast<uint8_t*>(slice.begin()));
  CHECK(end == slice.end());
  return slice;
}

std::shared_ptr<GrpcCall> GrpcCall::Create(Caller caller, grpc::CallbackServerContext& context,
                                           WriteStarter& starter) {
  auto call = std::make_shared<GrpcCall>(std::move(caller), context, starter);
  call->self_ = call;
  return call;
}

void GrpcCall::Read(UploadWatch& uploads, OnRequest on_request) {
  if (!ReserveReply(0)) return;
  on_request_ = std::move(on_request);
  uploads_ = &uploads;
  StartRead(request_.get());
  upload_ = uploads.Add([weak = weak_from_this()](const absl::Status& refusal) {
    if (const std::shared_ptr<GrpcCall> call = weak.lock()) call->End(refusal);
  });
}

void GrpcCall::OnReadDone(bool ok) {
  uploads_->Remove(upload_);
  if (!ok) return End(absl::InternalError("the call has no request"));
  if (HasEnded()) return;
  on_request_(shared_from_this(), std::move(request_));
}

bool GrpcCall::HasEnded() {
  const MutexLock lock(mutex_);
  return status_.has_value();
}

void GrpcCall::StopWith(CancelFunction cancel) {
  {
    const MutexLock lock(mutex_);
    if (!cancelled_) {
      cancel_ = std::move(cancel);
      return;
    }
  }
  cancel();
}

void GrpcCall::OnCancel() {
  CancelFunction cancel;
  {
    const MutexLock lock(mutex_);
    cancelled_ = true;
    cancel = std::exchange(cancel_, nullptr);
  }
  if (cancel) cancel();
}

void GrpcCall::OnDone() {
  bool failed = false;
  {
    const MutexLock lock(mutex_);
    failed = !status_->ok();
  }
  // If the call was ended for lack of memory, its generation still runs.
  if (failed) OnCancel();
  const std::shared_ptr<GrpcCall> last = std::move(self_);
}

void GrpcCall::Send(const google::protobuf::Message& message) {
  grpc::Slice bytes = ToSlice(message);
  const MutexLock lock(mutex_);
  if (write_failed_ || !Reserve(backlog_ + bytes.size() + queue_.size() * kQueuedMessageBytes))
    return;
  backlog_ += bytes.size();
  queue_.push_back(std::move(bytes));
  ScheduleWrite();
}

bool GrpcCall::ReserveReply(size_t bytes) {
  const MutexLock lock(mutex_);
  if (Reserve(bytes)) return true;
  // Replies that grow in step would all be refused, if this room came back only when gRPC is done.
  lease_.Resize(kCallStateBytes, "the call").IgnoreError();
  return false;
}

bool GrpcCall::Reserve(size_t bytes) {
  if (status_) return false;
  const absl::Status room = lease_.Resize(kCallStateBytes + bytes, "the reply");
  if (!room.ok()) EndLocked(room);
  return room.ok();
}

void GrpcCall::Reply(const std::vector<grpc::Slice>& parts) {
  size_t bytes = 0;
  for (const grpc::Slice& part : parts) bytes += part.size();
  {
    const MutexLock lock(mutex_);
    if (!Reserve(bytes)) return;
    status_ = absl::OkStatus();
    outgoing_ = grpc::ByteBuffer(parts.data(), parts.size());
  }
  StartWriteAndFinish(&outgoing_, {}, grpc::Status::OK);
}

void GrpcCall::End(absl::Status status) {
  const MutexLock lock(mutex_);
  if (!status_) EndLocked(std::move(status));
}

void GrpcCall::EndLocked(absl::Status status) {
  // A status would wait behind the data that this client does not read.
  if (IsLackOfRoom(status) && backlog_ > kUnreadBytes) context_.TryCancel();
  status_ = std::move(status);
  ScheduleWrite();
}

void GrpcCall::ScheduleWrite() {
  if (!std::exchange(writing_, true)) starter_.Post(shared_from_this());
}

void GrpcCall::OnWriteDone(bool ok) {
  {
    const MutexLock lock(mutex_);
    backlog_ -= queue_.front().size();
    queue_.pop_front();
    write_failed_ = !ok;
    if (write_failed_) queue_.clear();
  }
  StartWriting();
}

// The lock is not held during gRPC's work, which the router would then have to wait for.
void GrpcCall::StartWriting() {
  grpc::WriteOptions options;
  std::optional<absl::Status> final_status;
  {
    const MutexLock lock(mutex_);
    if (!queue_.empty()) {
      outgoing_ = grpc::ByteBuffer(&queue_.front(), 1);
      // The first write carries the headers and ends only once they are sent, which a hint defers.
      const bool first = !std::exchange(has_written_, true);
      if (!first && queue_.size() > 1) options.set_buffer_hint();
    } else if (status_) {
      final_status = status_;
    } else {
      writing_ = false;
      return;
    }
  }
  if (final_status) {
    Finish(ToGrpc(*final_status));
  } else {
    StartWrite(&outgoing_, options);
  }
}

}  // namespace tandem
