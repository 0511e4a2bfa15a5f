// Collectives through NCCL, in order with the stream's kernels.
//
// NCCL wants a call captured in a graph on all of its ranks or on none. That holds because a rank's
// commands repeat exactly when the others' do: see JoinRanks and Backend::DisableGraphs.

#include <atomic>
#include <mutex>
#include <thread>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "absl/synchronization/notification.h"
#include "kernels/cuda/nccl_join.h"
#include "kernels/cuda/transport.h"
#include "kernels/transport.h"

namespace tandem::cuda {
namespace {

using Clock = std::chrono::steady_clock;

constexpr absl::Duration kWatchInterval = absl::Milliseconds(50);
constexpr const char* kEnded = "the group of ranks has ended";

bool Failed(ncclResult_t result) { return result != ncclSuccess && result != ncclInProgress; }

class NcclTransport : public Transport {
 public:
  NcclTransport(Stream& stream, TransportSetup setup, const NcclLibrary& nccl, ncclComm_t group)
      : stream_(stream), setup_(std::move(setup)), nccl_(nccl), group_(group), watcher_([this] {
          Watch();
        }) {}
  NcclTransport(const NcclTransport&) = delete;
  NcclTransport& operator=(const NcclTransport&) = delete;

  // NCCL's abort releases the device at once, but returns only when no graph holds its work.
  ~NcclTransport() override {
    End();
    stream_.ForgetGraphs();
    watcher_.join();
  }

  absl::Status AllGather(Tensor in, Tensor out) override {
    return Record({this, Kind::kAllGather, in.data, out.data, in.size()});
  }

  absl::Status Gather(Tensor in, Tensor out) override {
    return Record({this, Kind::kGather, in.data, out.data, in.size()});
  }

  // Nothing may follow for a while that would hand the call to the device.
  absl::Status Send(Tensor values, int to_rank) override {
    RETURN_IF_ERROR(Record({this, Kind::kSend, values.data, nullptr, values.size(), to_rank}));
    stream_.Flush();
    return absl::OkStatus();
  }

  absl::Status Receive(Tensor values, int from_rank) override {
    return Record({this, Kind::kReceive, nullptr, values.data, values.size(), from_rank});
  }

  bool connects_on_first_use() const override { return true; }

  void Abort() override { End(); }

 private:
  enum class Kind : uint8_t { kAllGather, kGather, kSend, kReceive };

  struct Call {
    NcclTransport* transport;
    Kind kind;
    const float* in;
    float* out;
    size_t count;  // Values from one rank to another.
    int peer = 0;  // Of a send or a receive.
  };

  void End() {
    std::call_once(ending_, [&] { ended_.Notify(); });
  }

  absl::Status Record(const Call& call) {
    if (ended_.HasBeenNotified()) return absl::UnavailableError(kEnded);
    if (const absl::Status status = stream_.status(); !status.ok()) {
      setup_.fail(status);
      return status;
    }
    stream_.Call(
        [](const void* params, CallPlace place) {
          const auto& recorded = *static_cast<const Call*>(params);
          return recorded.transport->Enqueue(recorded, place.stream);
        },
        call);
    return absl::OkStatus();
  }

  const char* Enqueue(const Call& call, cudaStream_t stream) {
    const std::lock_guard lock(mutex_);
    if (ended_.HasBeenNotified()) return kEnded;
    calling_ = true;
    const ncclResult_t result =
        nccl_.Finish(Start(call, stream), group_, [&] { return ended_.HasBeenNotified(); });
    calling_ = false;
    ++calls_;
    if (result == ncclSuccess) return nullptr;
    if (result == ncclInProgress) return kEnded;
    Report(result);
    return nccl_.error_string(result);
  }

  ncclResult_t Start(const Call& call, cudaStream_t stream) const {
    switch (call.kind) {
      case Kind::kAllGather:
        return nccl_.all_gather(call.in, call.out, call.count, ncclFloat32, group_, stream);
      case Kind::kGather:
        return SendToLeader(call, stream);
      case Kind::kSend:
        return nccl_.send(call.in, call.count, ncclFloat32, call.peer, group_, stream);
      case Kind::kReceive:
        return nccl_.receive(call.out, call.count, ncclFloat32, call.peer, group_, stream);
    }
    return ncclInvalidUsage;
  }

  ncclResult_t SendToLeader(const Call& call, cudaStream_t stream) const {
    ncclResult_t result = nccl_.group_start();
    if (!Failed(result)) result = nccl_.send(call.in, call.count, ncclFloat32, 0, group_, stream);
    for (int peer = 0; setup_.rank == 0 && peer < setup_.size && !Failed(result); ++peer) {
      float* to = call.out + peer * call.count;
      result = nccl_.receive(to, call.count, ncclFloat32, peer, group_, stream);
    }
    const ncclResult_t end = nccl_.group_end();
    return Failed(result) ? result : end;
  }

  void Report(ncclResult_t result) const {
    setup_.fail(absl::UnavailableError(
        absl::StrCat("NCCL failed: ", nccl_.error_string(result), " (see NCCL_DEBUG=WARN)")));
  }

  // The host may wait for the device, or inside a call: the first between two ranks connects them.
  // Either is a stall only while nothing moves.
  void Watch() {
    uint64_t progress = 0;
    Clock::time_point last_moved = Clock::now();
    while (!ended_.WaitForNotificationWithTimeout(kWatchInterval)) {
      const uint64_t earlier = std::exchange(progress, stream_.progress() + calls_);
      if (progress != earlier || !(calling_ || stream_.waiting())) last_moved = Clock::now();
      ncclResult_t state = ncclSuccess;
      const ncclResult_t asked = nccl_.async_error(group_, &state);
      if (Failed(asked) || Failed(state)) {
        Report(Failed(asked) ? asked : state);
      } else if (Clock::now() - last_moved > setup_.patience) {
        setup_.fail(absl::DeadlineExceededError(
            absl::StrCat("the GPU kept a pass waiting for ", setup_.patience.count(), " ms")));
      }
    }
    // Waits out a call under way; none starts from now on.
    mutex_.lock();
    mutex_.unlock();
    nccl_.abort(group_);
  }

  Stream& stream_;
  const TransportSetup setup_;
  const NcclLibrary nccl_;
  ncclComm_t group_;
  std::mutex mutex_;  // Held during each call.
  std::atomic<bool> calling_ = false;
  std::atomic<uint64_t> calls_ = 0;
  std::once_flag ending_;
  absl::Notification ended_;
  std::thread watcher_;
};

}  // namespace

absl::StatusOr<std::shared_ptr<Transport>> Connect(Context& context, const TransportSetup& setup) {
  ASSIGN_OR_RETURN(const NcclLibrary nccl, NcclLibrary::Open());
  ASSIGN_OR_RETURN(ncclComm_t group, JoinRanks(nccl, setup, context));
  return std::make_shared<NcclTransport>(context.stream, setup, nccl, group);
}

}  // namespace tandem::cuda
