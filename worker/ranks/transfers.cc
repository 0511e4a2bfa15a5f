#include "worker/ranks/transfers.h"

#include <algorithm>
#include <thread>
#include <utility>

#include "absl/strings/str_cat.h"

namespace tandem {
namespace {

// Patience is used up in this many sleeps, and not by the clock. However long this process is
// paused, that costs only one of them.
constexpr int kSleepsPerPatience = 50;
// How long the watchdog is given to learn why a connection broke.
constexpr std::chrono::seconds kWaitForCause(2);
constexpr size_t kMaxMessageBytes = size_t{1} << 30;

}  // namespace

Transfers::Transfers(std::unique_ptr<Peers> peers, Watchdog& watchdog)
    : peers_(std::move(peers)), watchdog_(watchdog) {}

void Transfers::Write(int rank, std::span<const std::byte> bytes) {
  if (aborted()) return;
  RankConnection& connection = *peers_->connections[rank];
  if (!connection.has_tls()) bytes = connection.TryWrite(bytes);
  if (!bytes.empty()) connection.Write(bytes, Track(rank));
}

void Transfers::Read(int rank, std::span<std::byte> bytes) {
  if (aborted()) return;
  RankConnection& connection = *peers_->connections[rank];
  if (connection.has_tls()) {
    connection.Read(bytes, Track(rank));
  } else {
    direct_reads_.push_back({rank, bytes});
  }
}

void Transfers::Send(int rank, const v1::RankMessage& message) {
  if (!aborted()) peers_->connections[rank]->Send(message, Track(rank));
}

void Transfers::Receive(int rank, v1::RankMessage& message) {
  if (aborted()) return;
  auto store = [&message, done = Track(rank)](absl::StatusOr<v1::RankMessage> received) mutable {
    done(received.status());
    if (received.ok()) message = *std::move(received);
  };
  peers_->connections[rank]->Receive(kMaxMessageBytes, std::move(store));
}

RankConnection::Done Transfers::Track(int rank) {
  unfinished_.push_back(rank);
  return [this, rank](const absl::Status& status) {
    unfinished_.erase(std::ranges::find(unfinished_, rank));
    if (status.ok()) return;
    broken_ = absl::StrCat("the connection to rank ", rank, " broke: ", status.message());
  };
}

std::optional<int> Transfers::AwaitedRank() const {
  for (const int rank : unfinished_) {
    if (std::ranges::count(unfinished_, rank) > may_be_left_) return rank;
  }
  return std::nullopt;
}

bool Transfers::SpinUntil(std::chrono::steady_clock::time_point deadline) {
  for (bool first = true;; first = false) {
    for (DirectRead& read : direct_reads_) {
      read.left = peers_->connections[read.rank]->TryRead(read.left);
    }
    std::erase_if(direct_reads_, [](const DirectRead& read) { return read.left.empty(); });
    if (waiting()) peers_->loop.poll_one();
    if (!waiting() && direct_reads_.empty()) return first;
    if (std::chrono::steady_clock::now() >= deadline) return false;
    std::this_thread::yield();  // The rank that we wait for may need this very core.
  }
}

absl::Status Transfers::Finish(std::optional<std::chrono::milliseconds> patience) {
  const auto start = std::chrono::steady_clock::now();
  const bool had_no_wait = SpinUntil(last_wait_was_long_ ? start : start + kSpinTime);
  for (const DirectRead& read : direct_reads_) {
    peers_->connections[read.rank]->Read(read.left, Track(read.rank));
  }
  direct_reads_.clear();

  boost::asio::io_context& loop = peers_->loop;
  int idle_sleeps = 0;
  uint64_t progress = watchdog_.progress();
  while (waiting() && idle_sleeps < kSleepsPerPatience) {
    const size_t events =
        patience ? loop.run_one_for(*patience / kSleepsPerPatience) : loop.run_one();
    if (events == 0) ++idle_sleeps;
    // The rank that we wait for may be at work on a long stage of the pipeline, or wait for one.
    const uint64_t earlier = std::exchange(progress, watchdog_.progress());
    if (progress != earlier) idle_sleeps = 0;
  }
  if (!had_no_wait) last_wait_was_long_ = std::chrono::steady_clock::now() > start + kSpinTime;

  if (aborted()) return EndGroup("its transport was aborted");
  if (!broken_.empty()) {
    // The other rank may only have left a group that failed for another reason. That reason is then
    // on its way, and is the one to report.
    watchdog_.AwaitEndFor(kWaitForCause).IgnoreError();
    return EndGroup(broken_);
  }
  if (const std::optional<int> rank = AwaitedRank()) {
    return EndGroup(
        absl::StrCat("rank ", *rank, " kept a pass waiting for ", patience->count(), " ms"));
  }
  return absl::OkStatus();
}

absl::Status Transfers::FinishAllBut(int last_messages) {
  peers_->loop.poll();  // Sends what the sockets take of those too.
  may_be_left_ = last_messages;
  absl::Status status = Finish();
  may_be_left_ = 0;
  return status;
}

bool Transfers::ReadyWithin(std::chrono::milliseconds time) {
  const auto deadline = std::chrono::steady_clock::now() + time;
  peers_->loop.poll();  // Takes what has come, even if `time` is zero.
  while (waiting() && peers_->loop.run_one_until(deadline) > 0) continue;
  return !waiting();
}

absl::Status Transfers::EndGroup(std::string_view why) {
  // The unfinished transfers point into the caller's memory, so the loop must never run again.
  Abort();
  watchdog_.Fail(why);
  return watchdog_.status();
}

}  // namespace tandem
