#include "worker/ranks/rank_group.h"

#include <algorithm>
#include <climits>
#include <random>
#include <thread>
#include <utility>

#include "absl/log/log.h"
#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "kernels/transport.h"
#include "worker/ranks/memory_transport.h"
#include "worker/ranks/rendezvous.h"
#include "worker/ranks/socket_transport.h"
#include "worker/ranks/transfers.h"
#include "worker/ranks/watchdog.h"

namespace tandem {
namespace {

using Welcome = v1::RankMessage::Welcome;

// Long enough for another host to pull an image.
constexpr std::chrono::minutes kJoinWithin(30);
constexpr std::chrono::milliseconds kRedialPeriod(100);
constexpr int kLogPeriodSeconds = 10;
// A rank that sends heartbeats may be slow rather than stuck, so a pass waits longer for it.
constexpr int kTimeoutsPerPatience = 6;

// Dials until the leader gives an answer. It need not have started yet.
absl::StatusOr<Welcome> DialLeader(Peers& peers, const HostPort& leader, const RankIdentity& self) {
  const auto deadline = std::chrono::steady_clock::now() + kJoinWithin;
  const auto in_time = [&] { return std::chrono::steady_clock::now() < deadline; };
  const auto keep_waiting = [&](int /*awaited_rank*/) {
    return in_time() ? absl::OkStatus() : absl::UnavailableError("other ranks are missing");
  };
  while (true) {
    absl::StatusOr<Welcome> welcome = DialRank(peers, 0, leader, self, keep_waiting);
    if (welcome.ok()) return welcome;
    const std::string_view why = welcome.status().message();
    if (!absl::IsUnavailable(welcome.status()) || !in_time()) {
      return absl::Status(welcome.status().code(),
                          absl::StrCat("cannot join the leader at ", leader.ToString(), ": ", why));
    }
    LOG_EVERY_N_SEC(INFO, kLogPeriodSeconds) << "waiting for the leader: " << why;
    std::this_thread::sleep_for(kRedialPeriod);
  }
}

// A KeepWaiting for ranks that have joined. Their heartbeats bound the wait.
auto UntilTheEnd(Watchdog& watchdog) {
  return [&watchdog](int /*awaited_rank*/) { return watchdog.status(); };
}

// This side's numeric address.
std::string LocalHost(RankConnection& connection) {
  boost::system::error_code ignored;  // The watchdog notices a broken connection.
  return ToHostPort(connection.socket().local_endpoint(ignored)).host;
}

}  // namespace

absl::StatusOr<std::unique_ptr<RankGroup>> RankGroup::Form(Options options) {
  std::unique_ptr<RankGroup> group(new RankGroup(std::move(options)));
  absl::Status status = group->rank() == 0 ? group->AcceptFollowers() : group->JoinLeader();
  if (!status.ok()) {
    if (group->watchdog_ != nullptr) group->Fail(status);
    return status;
  }
  RETURN_IF_ERROR(group->watchdog_->OnEnd([work = group->work_.get()] { work->Abort(); }));
  return group;
}

RankGroup::RankGroup(Options options) : options_(std::move(options)) {}

RankGroup::~RankGroup() {
  // Its thread may still be aborting the other members.
  if (watchdog_ != nullptr) watchdog_->Join();
}

absl::Status RankGroup::AcceptFollowers() {
  auto heartbeat_peers = std::make_unique<Peers>(size());
  auto work_peers = std::make_unique<Peers>(size());
  ASSIGN_OR_RETURN(auto acceptor, ListenForRanks(*heartbeat_peers, options_.leader),
                   _ << "see --leader");
  const HostPort address = ToHostPort(acceptor.local_endpoint());
  ASSIGN_OR_RETURN(auto work_acceptor, ListenForRanks(*work_peers, {address.host, 0}));
  options_.on_listening(address);

  group_id_ = std::random_device()();
  Welcome welcome;
  welcome.set_group_id(group_id_);
  welcome.set_work_port(work_acceptor.local_endpoint().port());
  const auto deadline = std::chrono::steady_clock::now() + kJoinWithin;
  const auto keep_waiting = [&](int missing) {
    LOG_EVERY_N_SEC(INFO, kLogPeriodSeconds) << "waiting for rank " << missing << " of " << size();
    if (std::chrono::steady_clock::now() < deadline) return absl::OkStatus();
    return absl::DeadlineExceededError(
        absl::StrCat("rank ", missing, " has not joined in ", kJoinWithin.count(), " minutes"));
  };
  const RankIdentity self = {rank(), options_.terms, options_.tls.get()};
  RETURN_IF_ERROR(AcceptRanks(*heartbeat_peers, std::move(acceptor), self, welcome, keep_waiting));
  own_host_ = LocalHost(*heartbeat_peers->connections.back());
  watchdog_ = std::make_unique<Watchdog>(rank(), std::move(heartbeat_peers), options_.timeout);

  RETURN_IF_ERROR(AcceptRanks(*work_peers, std::move(work_acceptor), MemberIdentity(), {},
                              UntilTheEnd(*watchdog_)));
  work_ = std::make_unique<Transfers>(std::move(work_peers), *watchdog_);
  return absl::OkStatus();
}

absl::Status RankGroup::JoinLeader() {
  auto heartbeat_peers = std::make_unique<Peers>(size());
  const RankIdentity self = {rank(), options_.terms, options_.tls.get()};
  ASSIGN_OR_RETURN(const Welcome welcome, DialLeader(*heartbeat_peers, options_.leader, self));
  group_id_ = welcome.group_id();
  RankConnection& leader = *heartbeat_peers->connections[0];
  own_host_ = LocalHost(leader);
  boost::system::error_code error;
  const HostPort work_address = {ToHostPort(leader.socket().remote_endpoint(error)).host,
                                 welcome.work_port()};
  if (error) return absl::UnavailableError("rank 0 is lost: it closed its connection");
  watchdog_ = std::make_unique<Watchdog>(rank(), std::move(heartbeat_peers), options_.timeout);

  auto work_peers = std::make_unique<Peers>(size());
  RETURN_IF_ERROR(
      DialRank(*work_peers, 0, work_address, MemberIdentity(), UntilTheEnd(*watchdog_)).status())
          .SetPrepend()
      << "cannot connect to rank 0: ";
  work_ = std::make_unique<Transfers>(std::move(work_peers), *watchdog_);
  return absl::OkStatus();
}

RankIdentity RankGroup::MemberIdentity() const {
  return {rank(), {{"the group", absl::StrCat(group_id_)}}, options_.tls.get()};
}

absl::StatusOr<std::vector<std::string>> RankGroup::Exchange(std::string_view value) {
  RETURN_IF_ERROR(watchdog_->status());
  v1::RankMessage all;
  if (rank() == 0) {
    std::vector<v1::RankMessage> parts(size());
    for (int peer = 1; peer < size(); ++peer) work_->Receive(peer, parts[peer]);
    RETURN_IF_ERROR(work_->Finish());
    all.mutable_exchange()->add_values(value);
    for (int peer = 1; peer < size(); ++peer) {
      if (parts[peer].exchange().values_size() != 1) return OutOfStep(peer);
      all.mutable_exchange()->add_values(parts[peer].exchange().values(0));
    }
    for (int peer = 1; peer < size(); ++peer) work_->Send(peer, all);
    RETURN_IF_ERROR(work_->Finish());
  } else {
    v1::RankMessage own;
    own.mutable_exchange()->add_values(value);
    work_->Send(0, own);
    ASSIGN_OR_RETURN(all, ReceiveFromLeader());
    if (all.exchange().values_size() != size()) return OutOfStep(0);
  }
  return std::vector<std::string>(all.exchange().values().begin(), all.exchange().values().end());
}

absl::StatusOr<std::vector<std::string>> RankGroup::ExchangeAmong(const Members& members,
                                                                  std::string_view value) {
  ASSIGN_OR_RETURN(const std::vector<std::string> all, Exchange(value));
  std::vector<std::string> values(members.size());
  std::ranges::transform(members.ranks, values.begin(), [&](int member) { return all[member]; });
  return values;
}

absl::StatusOr<std::shared_ptr<Transport>> RankGroup::ConnectStage(Backend& backend) {
  const int stage_size = size() / stages();
  Members members = {.own = rank() % stage_size};
  for (int i = 0; i < stage_size; ++i) members.ranks.push_back(rank() - members.own + i);
  return Connect(backend, members, &RankGroup::ConnectByMemoryOrSockets);
}

// A pass crosses between stages once, so shared memory would gain nothing there.
absl::StatusOr<std::shared_ptr<Transport>> RankGroup::ConnectPipeline(Backend& backend) {
  const int stage_size = size() / stages();
  Members members = {.own = rank() / stage_size};
  for (int i = 0; i < stages(); ++i) members.ranks.push_back(i * stage_size + rank() % stage_size);
  return Connect(backend, members, &RankGroup::ConnectBySockets);
}

absl::StatusOr<std::shared_ptr<Transport>> RankGroup::Connect(Backend& backend,
                                                              const Members& members,
                                                              ConnectHost connect_host) {
  watchdog_->ReportProgress([&backend] { return backend.progress(); });
  const TransportSetup setup = {
      .rank = members.own,
      .size = members.size(),
      .patience = kTimeoutsPerPatience * options_.timeout,
      .exchange = std::bind_front(&RankGroup::ExchangeAmong, this, members),
      .connect_host_transport = std::bind_front(connect_host, this, members),
      .fail = [this](const absl::Status& why) { Fail(why); }};
  ASSIGN_OR_RETURN(std::shared_ptr<Transport> transport, backend.Connect(setup));
  transports_.push_back(transport);
  RETURN_IF_ERROR(watchdog_->OnEnd([held = transport.get()] { held->Abort(); }));
  return transport;
}

absl::StatusOr<std::shared_ptr<Transport>> RankGroup::ConnectByMemoryOrSockets(
    const Members& members) {
  ASSIGN_OR_RETURN(std::unique_ptr<SharedMemory> memory, ShareMemory(members));
  LOG_IF(INFO, rank() == 0) << "the ranks exchange values through "
                            << (memory != nullptr ? "shared memory" : "TCP");
  if (memory == nullptr) return ConnectBySockets(members);
  return NewMemoryTransport(members, std::move(memory), *watchdog_,
                            kTimeoutsPerPatience * options_.timeout);
}

absl::StatusOr<std::unique_ptr<SharedMemory>> RankGroup::ShareMemory(const Members& members) {
  const size_t bytes = MemoryTransportBytes(members.size());
  ASSIGN_OR_RETURN(const std::vector<std::string> hosts, ExchangeAmong(members, own_host_));
  const bool wanted = options_.shares_memory && options_.tls == nullptr &&
                      std::ranges::count(hosts, own_host_) == members.size();
  std::unique_ptr<SharedMemory> memory;
  if (wanted && members.own == 0) memory = SharedMemory::Create(bytes);
  ASSIGN_OR_RETURN(const std::vector<std::string> names,
                   ExchangeAmong(members, memory != nullptr ? memory->name() : ""));
  if (wanted && members.own > 0) memory = SharedMemory::Open(names[0], bytes);
  ASSIGN_OR_RETURN(const std::vector<std::string> mapped,
                   Exchange(memory != nullptr ? "yes" : "no"));
  if (std::ranges::count(mapped, "no") > 0) return nullptr;
  memory->RemoveName();
  return memory;
}

// Each member dials those before it, in order, and then accepts those after it.
absl::StatusOr<std::shared_ptr<Transport>> RankGroup::ConnectBySockets(const Members& members) {
  auto peers = std::make_unique<Peers>(members.size());
  ASSIGN_OR_RETURN(auto acceptor, ListenForRanks(*peers, {own_host_, 0}));
  ASSIGN_OR_RETURN(const std::vector<std::string> addresses,
                   ExchangeAmong(members, ToHostPort(acceptor.local_endpoint()).ToString()));
  RankIdentity self = MemberIdentity();
  self.rank = members.own;
  const auto keep_waiting = UntilTheEnd(*watchdog_);
  for (int peer = 0; peer < members.own; ++peer) {
    const std::optional<HostPort> address = HostPort::Parse(addresses[peer]);
    if (!address) return OutOfStep(members.ranks[peer]);
    RETURN_IF_ERROR(DialRank(*peers, peer, *address, self, keep_waiting).status()).SetPrepend()
        << "cannot connect to rank " << members.ranks[peer] << ": ";
  }
  RETURN_IF_ERROR(AcceptRanks(*peers, std::move(acceptor), self, {}, keep_waiting));
  std::vector<std::shared_ptr<RankConnection>> by_rank(size());
  for (int peer = 0; peer < members.size(); ++peer) {
    by_rank[members.ranks[peer]] = peers->connections[peer];
  }
  peers->connections = std::move(by_rank);
  return NewSocketTransport(members, std::move(peers), *watchdog_,
                            kTimeoutsPerPatience * options_.timeout);
}

absl::Status RankGroup::SendWork(std::string_view work) {
  ASSIGN_OR_RETURN(const uint64_t number, PostWork(work));
  return AwaitSent(number);
}

absl::StatusOr<uint64_t> RankGroup::PostWork(std::string_view work) {
  RETURN_IF_ERROR(watchdog_->status());
  v1::RankMessage message;
  message.set_work(work);
  for (int peer = 1; peer < size(); ++peer) work_->Send(peer, message);
  RETURN_IF_ERROR(work_->FinishAllBut(INT_MAX));
  return ++posted_;
}

absl::Status RankGroup::AwaitSent(uint64_t number) { return work_->FinishAllBut(posted_ - number); }

absl::StatusOr<std::string> RankGroup::ReceiveWork() {
  RETURN_IF_ERROR(watchdog_->status());
  ASSIGN_OR_RETURN(v1::RankMessage message, ReceiveFromLeader());
  if (!message.has_work()) return OutOfStep(0);
  return std::move(*message.mutable_work());
}

bool RankGroup::AwaitWork(std::chrono::milliseconds limit) {
  if (!watchdog_->status().ok()) return true;
  StartReceiving();
  return work_->ReadyWithin(limit);
}

void RankGroup::StartReceiving() {
  if (from_leader_ != nullptr) return;
  from_leader_ = std::make_unique<v1::RankMessage>();
  work_->Receive(0, *from_leader_);
}

absl::StatusOr<v1::RankMessage> RankGroup::ReceiveFromLeader() {
  StartReceiving();
  RETURN_IF_ERROR(work_->Finish());
  const std::unique_ptr<v1::RankMessage> message = std::exchange(from_leader_, nullptr);
  return std::move(*message);
}

absl::Status RankGroup::OutOfStep(int rank) {
  watchdog_->Fail(absl::StrCat("rank ", rank, " is out of step"));
  return watchdog_->status();
}

void RankGroup::Fail(const absl::Status& why) { watchdog_->Fail(why.message()); }
void RankGroup::Stop() { watchdog_->Stop(); }
void RankGroup::AskToDrain() { watchdog_->AskToDrain(); }
bool RankGroup::drain_asked() const { return watchdog_->drain_asked(); }
uint64_t RankGroup::progress() const { return watchdog_->progress(); }
absl::Status RankGroup::AwaitEnd() { return watchdog_->AwaitEnd(); }
bool RankGroup::Intact() { return watchdog_->Intact(); }

}  // namespace tandem
