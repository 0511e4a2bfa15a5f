// Collectives through NCCL, in order with the stream's kernels.
//
// NCCL wants a call captured in a graph on all of its ranks or on none. That holds because a rank's
// commands repeat exactly when the others' do.

#include <atomic>
#include <mutex>
#include <thread>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "absl/synchronization/notification.h"
#include "kernels/cuda/nccl_library.h"
#include "kernels/cuda/transport.h"
#include "kernels/transport.h"

namespace tandem::cuda {
namespace {

using Clock = std::chrono::steady_clock;

constexpr absl::Duration kWatchInterval = absl::Milliseconds(50);
constexpr const char* kEnded = "the group of ranks has ended";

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

  absl::Status AllToAll(Tensor in, Tensor out) override {
    return Record({this, Kind::kAllToAll, in.data, out.data, in.size() / setup_.size});
  }

  void Abort() override { End(); }

 private:
  enum class Kind : uint8_t { kAllGather, kGather, kAllToAll };

  struct Call {
    NcclTransport* transport;
    Kind kind;
    const float* in;
    float* out;
    size_t count;  // Values from one rank to another.
  };

  void End() {
    std::call_once(ending_, [&] { ended_.Notify(); });
  }

  absl::Status Record(const Call& call) {
    if (ended_.HasBeenNotified()) return absl::UnavailableError(kEnded);
    if (!stream_.failure().empty()) {
      const absl::Status status = absl::InternalError(stream_.failure());
      setup_.fail(status);
      return status;
    }
    stream_.Call(
        [](const void* params, cudaStream_t stream) {
          const auto& recorded = *static_cast<const Call*>(params);
          return recorded.transport->Enqueue(recorded, stream);
        },
        call);
    return absl::OkStatus();
  }

  const char* Enqueue(const Call& call, cudaStream_t stream) {
    const std::lock_guard lock(mutex_);
    if (ended_.HasBeenNotified()) return kEnded;
    calling_since_ = Clock::now();
    const ncclResult_t result =
        call.kind == Kind::kAllGather
            ? nccl_.all_gather(call.in, call.out, call.count, ncclFloat32, group_, stream)
            : SendAndReceive(call, stream);
    calling_since_ = Clock::time_point::max();
    if (result == ncclSuccess) return nullptr;
    Report(result);
    return nccl_.error_string(result);
  }

  ncclResult_t SendAndReceive(const Call& call, cudaStream_t stream) const {
    const bool to_all = call.kind == Kind::kAllToAll;
    ncclResult_t result = nccl_.group_start();
    for (int peer = 0; peer < setup_.size && result == ncclSuccess; ++peer) {
      const size_t offset = peer * call.count;
      if (to_all || peer == 0) {
        const float* from = to_all ? call.in + offset : call.in;
        result = nccl_.send(from, call.count, ncclFloat32, peer, group_, stream);
      }
      if (result == ncclSuccess && (to_all || setup_.rank == 0)) {
        result = nccl_.receive(call.out + offset, call.count, ncclFloat32, peer, group_, stream);
      }
    }
    const ncclResult_t end = nccl_.group_end();
    return result == ncclSuccess ? end : result;
  }

  void Report(ncclResult_t result) const {
    setup_.fail(absl::UnavailableError(
        absl::StrCat("NCCL failed: ", nccl_.error_string(result), " (see NCCL_DEBUG=WARN)")));
  }

  // A call can wait too, since the first between two ranks connects them.
  bool Stalled() const {
    return stream_.time_waiting() > setup_.patience ||
           calling_since_.load() < Clock::now() - setup_.patience;
  }

  void Watch() {
    while (!ended_.WaitForNotificationWithTimeout(kWatchInterval)) {
      ncclResult_t state = ncclSuccess;
      const ncclResult_t asked = nccl_.async_error(group_, &state);
      if (asked != ncclSuccess || state != ncclSuccess) {
        Report(asked == ncclSuccess ? state : asked);
      } else if (Stalled()) {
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
  std::atomic<Clock::time_point> calling_since_ = Clock::time_point::max();
  std::once_flag ending_;
  absl::Notification ended_;
  std::thread watcher_;
};

}  // namespace

absl::StatusOr<std::shared_ptr<Transport>> Connect(Context& context, const TransportSetup& setup) {
  ASSIGN_OR_RETURN(const NcclLibrary nccl, NcclLibrary::Open());
  const auto check = [&](ncclResult_t result) {
    if (result == ncclSuccess) return absl::OkStatus();
    return absl::UnavailableError(
        absl::StrCat("NCCL cannot join the ranks: ", nccl.error_string(result),
                     " (each rank needs a GPU of its own; see NCCL_DEBUG=WARN)"));
  };
  ncclUniqueId id{};
  if (setup.rank == 0) {
    RETURN_IF_ERROR(check(nccl.unique_id(&id)));
  }
  ASSIGN_OR_RETURN(const std::vector<std::string> ids,
                   setup.exchange({id.internal, sizeof(id.internal)}));
  ids[0].copy(id.internal, sizeof(id.internal));

  context.stream.Flush();  // Makes the GPU this thread's current one, which NCCL goes by.
  ncclComm_t group = nullptr;
  RETURN_IF_ERROR(check(nccl.init_rank(&group, setup.size, id, setup.rank)));
  return std::make_shared<NcclTransport>(context.stream, setup, nccl, group);
}

}  // namespace tandem::cuda
