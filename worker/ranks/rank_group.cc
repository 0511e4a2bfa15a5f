#include "worker/ranks/rank_group.h"

#include <sys/eventfd.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <random>
#include <utility>

#include "absl/log/check.h"
#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "kernels/transport.h"
#include "worker/ranks/rendezvous.h"

namespace tandem {
namespace {

using Clock = std::chrono::steady_clock;

constexpr int kBeatsPerTimeout = 10;
// A rank whose process runs may be slow rather than stuck, so a pass waits longer for it.
constexpr int kTimeoutsPerStall = 6;
constexpr size_t kMaxFrameBytes = size_t{1} << 30;

}  // namespace

RankGroup::RankGroup(int rank, std::vector<Link> links, std::chrono::milliseconds timeout,
                     std::shared_ptr<const TlsIdentity> tls)
    : rank_(rank),
      timeout_(timeout),
      tls_(std::move(tls)),
      wake_(eventfd(0, EFD_NONBLOCK | EFD_CLOEXEC)) {
  PCHECK(wake_ >= 0);
  peers_ = std::vector<Peer>(links.size());
  for (int peer = 0; peer < size(); ++peer) peers_[peer].link = std::move(links[peer]);
  watcher_ = std::thread([this] { Watch(); });
}

RankGroup::~RankGroup() {
  Stop();
  watcher_.join();
  close(wake_);
}

absl::StatusOr<std::vector<std::string>> RankGroup::Exchange(std::string_view value) {
  std::unique_lock lock(mutex_);
  std::vector<std::string> values(size());
  if (rank_ == 0) {
    values[0] = value;
  } else {
    Broadcast(FrameKind::kExchange, value);
  }
  for (int rank = rank_ == 0 ? 1 : 0; rank < size(); ++rank) {
    ASSIGN_OR_RETURN(values[rank], Take(lock, rank_ == 0 ? rank : 0, FrameKind::kExchange));
  }
  if (rank_ == 0) {
    for (const std::string& each : values) Broadcast(FrameKind::kExchange, each);
  }
  return values;
}

absl::StatusOr<std::shared_ptr<Transport>> RankGroup::Connect(Backend& backend) {
  const auto send = [this](int rank, auto bytes) { return mesh_[rank].stream().Send(bytes); };
  const auto receive = [this](int rank, auto bytes) { return mesh_[rank].stream().Receive(bytes); };
  ASSIGN_OR_RETURN(std::shared_ptr<Transport> transport,
                   backend.Connect({.rank = rank_,
                                    .size = size(),
                                    .patience = kTimeoutsPerStall * timeout_,
                                    .exchange = std::bind_front(&RankGroup::Exchange, this),
                                    .open_sockets = std::bind_front(&RankGroup::OpenSockets, this),
                                    .send = send,
                                    .receive = receive,
                                    .fail = std::bind_front(&RankGroup::Fail, this)}));
  const std::lock_guard lock(mutex_);
  RETURN_IF_ERROR(end_);
  transport_ = transport;
  return transport;
}

// Each rank dials those before it, at the address by which they are linked to the group.
absl::StatusOr<std::vector<int>> RankGroup::OpenSockets() {
  const std::string host = peers_[rank_ == 0 ? size() - 1 : 0].link.socket().local().host;
  ASSIGN_OR_RETURN(const Socket door, Socket::Listen({host, 0}));
  // Tells this group's ranks from those of an earlier one that had the same ports.
  ASSIGN_OR_RETURN(const auto names, Exchange(absl::StrCat(std::random_device()())));
  const Terms terms = {{"the group", names[0]}};
  ASSIGN_OR_RETURN(const auto doors, Exchange(door.local().ToString()));

  std::vector<Link> earlier;
  for (int rank = 0; rank < rank_; ++rank) {
    ASSIGN_OR_RETURN(Socket socket,
                     Socket::Dial(Endpoint::Parse(doors[rank]).value_or(Endpoint{}), timeout_));
    SendHello(earlier.emplace_back(std::move(socket), tls_.get()), rank_, terms);
    RETURN_IF_ERROR(earlier.back().FinishSending(kTimeoutsPerStall * timeout_));
  }
  const auto keep_waiting = [&](int /*missing*/) {
    const std::lock_guard lock(mutex_);
    return end_;
  };
  ASSIGN_OR_RETURN(mesh_, AdmitRanks(door, rank_ + 1, size(), terms, keep_waiting, tls_.get()));
  std::ranges::move(earlier, mesh_.begin());
  // No rank may send values while another still reads its sockets as links.
  RETURN_IF_ERROR(Exchange("").status());
  std::vector<int> sockets(size());
  std::ranges::transform(mesh_, sockets.begin(), [](Link& link) { return link.socket().fd(); });
  return sockets;
}

absl::Status RankGroup::SendWork(std::string_view work) {
  const std::lock_guard lock(mutex_);
  Broadcast(FrameKind::kWork, work);
  return end_;
}

absl::StatusOr<std::string> RankGroup::ReceiveWork() {
  std::unique_lock lock(mutex_);
  return Take(lock, 0, FrameKind::kWork);
}

void RankGroup::Fail(const absl::Status& why) {
  const std::lock_guard lock(mutex_);
  End(absl::UnavailableError(absl::StrCat("rank ", rank_, ": ", why.message())));
}

void RankGroup::Stop() {
  const std::lock_guard lock(mutex_);
  End(absl::CancelledError(absl::StrCat("rank ", rank_, " was stopped")),
      rank_ == 0 ? FrameKind::kStop : FrameKind::kFailure);
}

void RankGroup::AskToDrain() {
  const std::lock_guard lock(mutex_);
  Broadcast(FrameKind::kDrain);
}

absl::Status RankGroup::AwaitEnd() {
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [&] { return !end_.ok(); });
  return end_;
}

bool RankGroup::Intact() {
  const std::lock_guard lock(mutex_);
  std::vector<pollfd> hang_ups(size());
  std::ranges::transform(peers_, hang_ups.begin(), [](const Peer& peer) {
    return pollfd{.fd = peer.link.socket().fd(), .events = POLLRDHUP};
  });
  return end_.ok() && TEMP_FAILURE_RETRY(poll(hang_ups.data(), hang_ups.size(), 0)) == 0;
}

void RankGroup::Broadcast(FrameKind kind, std::string_view payload) {
  if (!end_.ok()) return;
  for (Peer& peer : peers_) {
    if (peer.link.open()) peer.link.Send(kind, payload);
    if (peer.link.backlogged()) eventfd_write(wake_, 1);
  }
}

absl::StatusOr<std::string> RankGroup::Take(std::unique_lock<std::mutex>& lock, int from,
                                            FrameKind kind) {
  std::deque<Frame>& inbox = peers_[from].inbox;
  changed_.wait(lock, [&] { return !end_.ok() || !inbox.empty(); });
  if (end_.ok() && inbox.front().kind != kind) Lose(from, "it is out of step");
  RETURN_IF_ERROR(end_);
  std::string payload = std::move(inbox.front().payload);
  inbox.pop_front();
  return payload;
}

void RankGroup::End(const absl::Status& why, FrameKind last_word) {
  if (!end_.ok()) return;
  Broadcast(last_word, why.message());
  for (const Peer& peer : peers_) {
    if (peer.link.open()) shutdown(peer.link.socket().fd(), SHUT_WR);
  }
  end_ = why;
  changed_.notify_all();
  eventfd_write(wake_, 1);
}

void RankGroup::Lose(int rank, std::string_view why) {
  End(absl::UnavailableError(absl::StrCat("rank ", rank, " is lost: ", why)));
}

void RankGroup::Listen(int rank) {
  Peer& peer = peers_[rank];
  while (end_.ok()) {
    absl::StatusOr<std::optional<Frame>> received = peer.link.Receive(kMaxFrameBytes);
    if (!received.ok()) return Lose(rank, received.status().message());
    if (!received->has_value()) return;
    Frame& frame = **received;
    peer.silence = {};
    if (frame.kind == FrameKind::kFailure) return End(absl::UnavailableError(frame.payload));
    if (frame.kind == FrameKind::kStop) return End(absl::CancelledError(frame.payload));
    if (frame.kind == FrameKind::kDrain) drain_asked_ = true;
    if (frame.kind == FrameKind::kHeartbeat || frame.kind == FrameKind::kDrain) continue;
    peer.inbox.push_back(std::move(frame));
    changed_.notify_all();
  }
}

// Silence is counted in this rank's own beats, so time in which it was itself stopped is not held
// against the others.
void RankGroup::Beat() {
  Broadcast(FrameKind::kHeartbeat);
  for (int rank = 0; rank < size(); ++rank) {
    Peer& peer = peers_[rank];
    if (!peer.link.open()) continue;
    if (peer.silence >= timeout_) {
      Lose(rank, absl::StrCat("it has been silent for ", timeout_.count() / 1e3,
                              " s (see --rank-timeout-seconds)"));
    }
    peer.silence += timeout_ / kBeatsPerTimeout;
  }
}

void RankGroup::Watch() {
  std::vector<pollfd> events(size() + 1, {.fd = wake_, .events = POLLIN});
  Clock::time_point next_beat = Clock::now();
  std::unique_lock lock(mutex_);
  while (end_.ok()) {
    std::ranges::transform(peers_, events.begin(), [](Peer& peer) { return peer.link.events(); });
    lock.unlock();
    const auto wait = std::chrono::ceil<std::chrono::milliseconds>(next_beat - Clock::now());
    poll(events.data(), events.size(), std::max<int>(wait.count(), 0));
    eventfd_t wakes = 0;
    if (events.back().revents != 0) eventfd_read(wake_, &wakes);
    lock.lock();
    for (int rank = 0; rank < size(); ++rank) {
      if (events[rank].revents != 0) Listen(rank);
    }
    if (Clock::now() < next_beat) continue;
    Beat();
    next_beat = Clock::now() + timeout_ / kBeatsPerTimeout;
  }
  Transport* const transport = transport_.get();
  lock.unlock();
  if (transport != nullptr) transport->Abort();
}

}  // namespace tandem
