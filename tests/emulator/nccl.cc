// The part of NCCL that Tandem uses, between processes of one machine, over Unix sockets. Ranks
// that disagree on a message's size, or on the graph that it is in, end with a fault.
//
// Like NCCL, it connects at first use, which takes device memory and a line in NCCL_DEBUG_FILE, and
// it obeys NCCL_COMM_BLOCKING=0. If NCCL_SOCKET_IFNAME is set but not "lo", joining hangs.

#include <nccl.h>
#include <poll.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <fstream>
#include <list>
#include <random>
#include <set>
#include <span>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "tests/emulator/machine.h"

namespace tandem::emulator {
namespace {

constexpr int kNapMilliseconds = 20;
constexpr size_t kConnectionBytes = 1 << 20;
// Messages from this size on take other channels, which are connected apart.
constexpr size_t kLargeMessageBytes = 64 << 10;
constexpr int kPollsToFinish = 3;

struct Message {
  int peer;
  bool incoming;
  std::span<std::byte> bytes;
};

struct Batch {
  ncclComm_t group = nullptr;
  cudaStream_t stream = nullptr;
  std::vector<Message> messages;
  bool collective = false;  // It has connections of its own.
  int capture = 0;          // See CaptureNumber.
};

}  // namespace
}  // namespace tandem::emulator

using namespace tandem::emulator;

// NOLINTBEGIN(readability-identifier-naming)
struct ncclComm {
  int rank = 0;
  std::vector<int> sockets;
  std::vector<int> own_ends;  // A rank reaches itself through a pair of sockets: [out, in].
  std::atomic<ncclResult_t> state = ncclSuccess;
  std::list<Batch> in_graphs;
  std::set<std::string> connections;
  // Without blocking: the last call has not finished until its thread has asked so many more times.
  std::atomic<int> polls_left = 0;
  std::atomic<std::thread::id> caller;
};
// NOLINTEND(readability-identifier-naming)

namespace {

thread_local int group_depth = 0;
thread_local Batch open_batch;

std::string Setting(const char* name, const char* unset) {
  const char* value = std::getenv(name);
  return value != nullptr ? value : unset;
}

ncclResult_t Return(ncclComm& group) {
  if (group.state != ncclSuccess || Setting("NCCL_COMM_BLOCKING", "1") != "0") return group.state;
  group.caller = std::this_thread::get_id();
  group.polls_left = kPollsToFinish;
  return ncclInProgress;
}

// Returns false if the device has no memory for a connection.
bool Connect(const Batch& batch) {
  for (const Message& message : batch.messages) {
    if (message.peer == batch.group->rank) continue;
    const std::string name = std::string(batch.collective ? "collective" : "p2p") +
                             (message.bytes.size() >= kLargeMessageBytes ? " large" : " small") +
                             (message.incoming ? " from " : " to ") + std::to_string(message.peer);
    if (!batch.group->connections.insert(name).second) continue;
    if (!TakeMemory(kConnectionBytes)) return false;
    std::ofstream(Setting("NCCL_DEBUG_FILE", "/dev/null"), std::ios::app)
        << name << " via sockets\n";
  }
  return true;
}

sockaddr_un Address(const ncclUniqueId& id, int rank) {
  sockaddr_un address = {.sun_family = AF_UNIX};
  std::snprintf(&address.sun_path[1], sizeof(address.sun_path) - 1, "%.64s-%d", id.internal, rank);
  return address;
}

// Moves all the messages side by side. There is at most one each way for a peer.
bool Move(ncclComm& group, std::vector<Message> messages) {
  while (group.state == ncclSuccess) {
    std::vector<pollfd> waits;
    for (auto& [peer, incoming, bytes] : messages) {
      if (bytes.empty()) continue;
      const int fd = peer == group.rank ? group.own_ends[incoming ? 1 : 0] : group.sockets[peer];
      const ssize_t moved = incoming
                                ? recv(fd, bytes.data(), bytes.size(), MSG_DONTWAIT)
                                : send(fd, bytes.data(), bytes.size(), MSG_DONTWAIT | MSG_NOSIGNAL);
      if (moved > 0) bytes = bytes.subspan(moved);
      if (moved == 0 || (moved < 0 && errno != EAGAIN)) group.state = ncclRemoteError;
      if (!bytes.empty()) waits.push_back({fd, static_cast<short>(incoming ? POLLIN : POLLOUT)});
    }
    if (waits.empty()) return true;
    poll(waits.data(), waits.size(), kNapMilliseconds);
  }
  return false;
}

void Run(void* data) {
  const Batch& batch = *static_cast<const Batch*>(data);
  const auto describe = [&](size_t i) {
    return static_cast<size_t>(batch.capture) << 40 | batch.messages[i].bytes.size();
  };
  std::vector<size_t> descriptions(batch.messages.size());
  std::vector<Message> headers = batch.messages;
  for (size_t i = 0; i < headers.size(); ++i) {
    descriptions[i] = describe(i);
    headers[i].bytes = std::as_writable_bytes(std::span(&descriptions[i], 1));
  }
  if (!Move(*batch.group, headers)) return;
  for (size_t i = 0; i < headers.size(); ++i) {
    if (descriptions[i] != describe(i)) Fault("ranks disagree on a message's size or capture");
  }
  Move(*batch.group, batch.messages);
}

ncclResult_t Add(const void* data, size_t count, ncclDataType_t type, Message message,
                 ncclComm_t group, cudaStream_t stream) {
  if (type != ncclFloat32 || message.peer >= std::ssize(group->sockets)) return ncclInvalidArgument;
  message.bytes = {static_cast<std::byte*>(const_cast<void*>(data)), count * sizeof(float)};
  ncclGroupStart();
  open_batch.group = group;
  open_batch.stream = stream;
  open_batch.messages.push_back(message);
  return ncclGroupEnd();
}

}  // namespace

// NOLINTBEGIN(readability-identifier-naming, readability-inconsistent-declaration-parameter-name)
extern "C" {

// No release of NCCL is 0.0.0, so a log shows this one for what it is.
ncclResult_t ncclGetVersion(int* version) {
  *version = 0;
  return ncclSuccess;
}

const char* ncclGetErrorString(ncclResult_t result) {
  if (result == ncclInProgress) return "NCCL operation in progress";
  if (result == ncclUnhandledCudaError) return "unhandled cuda error";
  return result == ncclRemoteError ? "a remote process exited" : "invalid usage";
}

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  std::snprintf(id->internal, sizeof(id->internal), "tandem-%d-%u", getpid(),
                std::random_device()());
  return ncclSuccess;
}

// Each rank dials those before it, and names itself.
ncclResult_t ncclCommInitRank(ncclComm_t* out, int size, ncclUniqueId id, int rank) {
  ncclComm& group = *(*out = new ncclComm{rank, std::vector(size, -1), {-1, -1}});
  while (Setting("NCCL_SOCKET_IFNAME", "lo") != "lo") {
    std::this_thread::sleep_for(std::chrono::hours(1));
  }
  const auto open = [] { return socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0); };
  const int door = open();
  const sockaddr_un own = Address(id, rank);
  if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, group.own_ends.data()) != 0 ||
      bind(door, reinterpret_cast<const sockaddr*>(&own), sizeof(own)) != 0 ||
      listen(door, size) != 0) {
    return ncclSystemError;
  }
  for (int peer = 0; peer < rank; ++peer) {
    const sockaddr_un address = Address(id, peer);
    const int fd = group.sockets[peer] = open();
    while (connect(fd, reinterpret_cast<const sockaddr*>(&address), sizeof(address)) != 0) {
      std::this_thread::sleep_for(std::chrono::milliseconds(kNapMilliseconds));
    }
    if (write(fd, &rank, sizeof(rank)) != sizeof(rank)) return ncclSystemError;
  }
  for (int awaited = size - rank - 1; awaited > 0; --awaited) {
    const int fd = accept4(door, nullptr, nullptr, SOCK_CLOEXEC);
    int peer = 0;
    if (read(fd, &peer, sizeof(peer)) != sizeof(peer)) return ncclSystemError;
    group.sockets.at(peer) = fd;
  }
  close(door);
  return Return(group);
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t group, ncclResult_t* state) {
  if (group->polls_left > 0 && group->caller == std::this_thread::get_id()) --group->polls_left;
  *state = group->polls_left > 0 ? ncclInProgress : group->state.load();
  return ncclSuccess;
}

// The group stays in memory, since a graph may still point to it.
ncclResult_t ncclCommAbort(ncclComm_t group) {
  group->state = ncclInvalidUsage;
  for (const int fd : group->sockets) shutdown(fd, SHUT_RDWR);
  return ncclSuccess;
}

ncclResult_t ncclGroupStart() {
  ++group_depth;
  return ncclSuccess;
}

ncclResult_t ncclGroupEnd() {
  if (--group_depth > 0 || open_batch.messages.empty()) return ncclSuccess;
  Batch batch = std::exchange(open_batch, {});
  if (batch.group->polls_left > 0) return ncclInvalidUsage;
  if (!Connect(batch)) return ncclUnhandledCudaError;
  batch.capture = CaptureNumber(batch.stream);
  // Outside a capture, the emulator has run the function by the time that it returns.
  Batch* kept = batch.capture > 0 ? &batch.group->in_graphs.emplace_back(batch) : &batch;
  const bool launched = cudaLaunchHostFunc(batch.stream, Run, kept) == cudaSuccess;
  return launched ? Return(*batch.group) : ncclUnhandledCudaError;
}

ncclResult_t ncclSend(const void* from, size_t count, ncclDataType_t type, int peer,
                      ncclComm_t group, cudaStream_t stream) {
  return Add(from, count, type, {peer, false}, group, stream);
}

ncclResult_t ncclRecv(void* to, size_t count, ncclDataType_t type, int peer, ncclComm_t group,
                      cudaStream_t stream) {
  return Add(to, count, type, {peer, true}, group, stream);
}

ncclResult_t ncclAllGather(const void* from, void* to, size_t count, ncclDataType_t type,
                           ncclComm_t group, cudaStream_t stream) {
  if (type != ncclFloat32) return ncclInvalidArgument;
  ncclGroupStart();
  open_batch.collective = true;
  for (int peer = 0; peer < std::ssize(group->sockets); ++peer) {
    ncclSend(from, count, type, peer, group, stream);
    ncclRecv(static_cast<float*>(to) + peer * count, count, type, peer, group, stream);
  }
  return ncclGroupEnd();
}

}  // extern "C"
// NOLINTEND(readability-identifier-naming, readability-inconsistent-declaration-parameter-name)
