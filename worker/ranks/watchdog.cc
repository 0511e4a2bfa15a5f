#include "worker/ranks/watchdog.h"

#include <algorithm>
#include <boost/asio/post.hpp>
#include <utility>

#include "absl/strings/str_cat.h"

namespace tandem {
namespace {

constexpr int kFewestBeatsPerTimeout = 10;
// The leader must hear of a slow stage's progress well within --stall-seconds.
constexpr std::chrono::milliseconds kLongestBeat(250);
// The longest message on a heartbeat connection is the text of an error.
constexpr size_t kMaxFailureBytes = 1 << 20;

}  // namespace

Watchdog::Watchdog(int rank, std::unique_ptr<Peers> peers, std::chrono::milliseconds timeout)
    : rank_(rank),
      timeout_(timeout),
      beats_per_timeout_(std::max<int>(kFewestBeatsPerTimeout, timeout / kLongestBeat)),
      peers_(std::move(peers)),
      beat_timer_(peers_->loop),
      silent_beats_(peers_->size()),
      heard_progress_(peers_->size()),
      thread_([this] { Run(); }) {}

Watchdog::~Watchdog() { Join(); }

void Watchdog::Fail(std::string_view why) {
  EndAndWait(absl::UnavailableError(absl::StrCat("rank ", rank_, ": ", why)));
}

void Watchdog::Stop() {
  EndAndWait(absl::CancelledError(absl::StrCat("rank ", rank_, " was stopped")));
}

void Watchdog::Join() {
  Stop();
  if (thread_.joinable()) thread_.join();
}

void Watchdog::EndAndWait(const absl::Status& cause) {
  boost::asio::post(peers_->loop, [this, cause] { cause_.Update(cause); });
  AwaitEnd().IgnoreError();
}

absl::Status Watchdog::OnEnd(std::function<void()> action) {
  const MutexLock lock(mutex_);
  if (end_.ok()) end_actions_.push_back(std::move(action));
  return end_;
}

absl::Status Watchdog::status() {
  const MutexLock lock(mutex_);
  return end_;
}

absl::Status Watchdog::AwaitEnd() {
  const MutexLock lock(mutex_);
  while (end_.ok()) ended_.wait(mutex_);
  return end_;
}

absl::Status Watchdog::AwaitEndFor(std::chrono::milliseconds time) {
  const auto deadline = std::chrono::steady_clock::now() + time;
  const MutexLock lock(mutex_);
  while (end_.ok() && ended_.wait_until(mutex_, deadline) != std::cv_status::timeout) continue;
  return end_;
}

// The sockets are asked directly, since the watchdog's thread may not have run since a peer left.
bool Watchdog::Intact() {
  const auto has_left = [](const std::shared_ptr<RankConnection>& connection) {
    return connection != nullptr && connection->OtherSideHungUp();
  };
  return status().ok() && std::ranges::none_of(peers_->connections, has_left);
}

void Watchdog::AskToDrain() {
  boost::asio::post(peers_->loop, [this] {
    v1::RankMessage message;
    message.mutable_drain();
    Broadcast(message);
  });
}

void Watchdog::ReportProgress(std::function<uint64_t()> count) {
  boost::asio::post(peers_->loop, [this, count = std::move(count)] { own_progress_ = count; });
}

void Watchdog::Run() {
  for (int rank = 0; rank < peers_->size(); ++rank) {
    if (peers_->connections[rank] != nullptr) ListenTo(rank);
  }
  Beat();
  while (cause_.ok()) peers_->loop.run_one();

  AnnounceEnd();
  std::vector<std::function<void()>> actions;
  {
    const MutexLock lock(mutex_);
    end_ = cause_;
    actions.swap(end_actions_);
  }
  ended_.notify_all();
  for (const std::function<void()>& action : actions) action();
}

// Silence is counted in this rank's own beats and not by the clock. So when a whole group is paused
// and resumed, each rank has missed one beat, and none is lost.
void Watchdog::Beat() {
  if (!cause_.ok()) return;
  v1::RankMessage heartbeat;
  heartbeat.mutable_heartbeat()->set_progress(own_progress_() + (rank_ == 0 ? progress() : 0));
  Broadcast(heartbeat);
  for (int rank = 0; rank < peers_->size(); ++rank) {
    if (peers_->connections[rank] == nullptr) continue;
    if (silent_beats_[rank] >= beats_per_timeout_) {
      LoseRank(rank, absl::StrCat("it has been silent for ", timeout_.count() / 1e3,
                                  " s (see --rank-timeout-seconds)"));
    }
    ++silent_beats_[rank];
  }
  beat_timer_.expires_after(timeout_ / beats_per_timeout_);
  beat_timer_.async_wait([this](const boost::system::error_code& /*never cancelled*/) { Beat(); });
}

void Watchdog::ListenTo(int rank) {
  auto on_message = [this, rank](const absl::StatusOr<v1::RankMessage>& message) {
    if (!message.ok()) return LoseRank(rank, message.status().message());
    if (message->has_failure()) return cause_.Update(absl::UnavailableError(message->failure()));
    if (message->has_stop()) return cause_.Update(absl::CancelledError(message->stop()));
    if (message->has_drain()) drain_asked_ = true;
    if (message->has_heartbeat()) {
      const uint64_t count = message->heartbeat().progress();
      progress_ += count - std::exchange(heard_progress_[rank], count);
    }
    silent_beats_[rank] = 0;
    if (cause_.ok()) ListenTo(rank);
  };
  peers_->connections[rank]->Receive(kMaxFailureBytes, on_message);
}

void Watchdog::LoseRank(int rank, std::string_view why) {
  cause_.Update(absl::UnavailableError(absl::StrCat("rank ", rank, " is lost: ", why)));
}

// A failure to send is ignored. The read sees it too, but first gets the peer's last message.
void Watchdog::Broadcast(const v1::RankMessage& message) {
  for (const std::shared_ptr<RankConnection>& connection : peers_->connections) {
    if (connection != nullptr) connection->Send(message);
  }
}

void Watchdog::AnnounceEnd() {
  v1::RankMessage message;
  // A follower that stops has left the leader without a shard, which is a failure.
  if (rank_ == 0 && absl::IsCancelled(cause_)) {
    message.set_stop(cause_.message());
  } else {
    message.set_failure(cause_.message());
  }
  Broadcast(message);
  peers_->loop.poll();  // Sends what the sockets take, and waits for no peer.
  for (const std::shared_ptr<RankConnection>& connection : peers_->connections) {
    if (connection != nullptr) connection->HangUp();
  }
}

}  // namespace tandem
