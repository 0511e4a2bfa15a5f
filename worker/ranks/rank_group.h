#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "engine/parallel/group_communicator.h"
#include "proto/runtime/host_port.h"
#include "proto/runtime/tls.h"
#include "worker/ranks/terms.h"

namespace tandem {

// Declared only, which keeps Asio's headers from the users of this one.
class SharedMemory;
class Transfers;
class Watchdog;
struct Members;
struct RankIdentity;
namespace v1 {
class RankMessage;
}

// One process's place among the ranks of a replica. Rank 0 is the leader and the others are
// followers. The first failure on any rank ends the group on all of them, for good.
//
// | Connection | Between                  | Carries                      | Used by             |
// |------------|--------------------------|------------------------------|---------------------|
// | Heartbeat  | Leader and each follower | Heartbeats, drain, the end   | Watchdog's thread   |
// | Work       | Leader and each follower | SendWork and Exchange        | The caller's thread |
// | Data       | Pairs of CPU ranks       | The tensors of a transport   | The caller's thread |
class RankGroup final : public ProcessGroup {
 public:
  struct Options {
    int rank = 0;
    int size = 2;
    int stages = 1;   // Of the pipeline. It divides the size.
    HostPort leader;  // Where the leader waits for the followers.
    Terms terms;
    // A rank that is silent for this long is lost.
    std::chrono::milliseconds timeout{10'000};
    std::shared_ptr<const TlsIdentity> tls;  // Null means no TLS.
    // Whether CPU ranks on one host pass their data through shared memory. With TLS they never do.
    bool shares_memory = true;
    // Called on the leader with the address at which it has begun to wait.
    std::function<void(const HostPort&)> on_listening = [](const HostPort&) {};
  };

  // Returns once all ranks have joined. They may start in any order.
  static absl::StatusOr<std::unique_ptr<RankGroup>> Form(Options options);

  // Stops the group.
  ~RankGroup() override;

  int rank() const override { return options_.rank; }
  int size() const override { return options_.size; }
  int stages() const override { return options_.stages; }

  // The next eight are for one thread at a time, and fail once the group has ended.

  absl::StatusOr<std::vector<std::string>> Exchange(std::string_view value) override;
  // Their results are aborted when the group ends.
  absl::StatusOr<std::shared_ptr<Transport>> ConnectStage(Backend& backend) override;
  absl::StatusOr<std::shared_ptr<Transport>> ConnectPipeline(Backend& backend) override;
  // Sends `work` from the leader to all followers. It waits for a follower only while that one's
  // socket is full.
  absl::Status SendWork(std::string_view work);
  // SendWork in two halves. PostWork never waits, and gives the number that AwaitSent takes.
  absl::StatusOr<uint64_t> PostWork(std::string_view work);
  absl::Status AwaitSent(uint64_t number);
  absl::StatusOr<std::string> ReceiveWork();
  // Returns true once ReceiveWork would not wait, because work has come or the group has ended.
  // Returns false if that takes longer than `limit`.
  bool AwaitWork(std::chrono::milliseconds limit);

  // The rest are thread-safe.

  // Ends the group and tells the other ranks `why`, unless it has ended.
  void Fail(const absl::Status& why);
  // Ends the group with Cancelled. The others take that for a failure unless this is the leader.
  void Stop();
  // Called on a follower. It makes `drain_asked` true on the leader.
  void AskToDrain();
  bool drain_asked() const;
  // A count that moves, a heartbeat late, while the backend of another rank works.
  uint64_t progress() const;
  // Waits for the group to end, and returns why it did.
  absl::Status AwaitEnd();
  // Whether no rank has left. A rank hangs up before it aborts its transport, so results that were
  // computed before this returns true can be trusted.
  bool Intact();

 private:
  explicit RankGroup(Options options);

  absl::Status AcceptFollowers();
  absl::Status JoinLeader();
  // All ranks call the next five at once, each with its own members.
  using ConnectHost = absl::StatusOr<std::shared_ptr<Transport>> (RankGroup::*)(const Members&);
  absl::StatusOr<std::shared_ptr<Transport>> Connect(Backend& backend, const Members& members,
                                                     ConnectHost connect_host);
  absl::StatusOr<std::vector<std::string>> ExchangeAmong(const Members& members,
                                                         std::string_view value);
  absl::StatusOr<std::shared_ptr<Transport>> ConnectByMemoryOrSockets(const Members& members);
  absl::StatusOr<std::shared_ptr<Transport>> ConnectBySockets(const Members& members);
  // Null on all ranks of the group unless all could map theirs.
  absl::StatusOr<std::unique_ptr<SharedMemory>> ShareMemory(const Members& members);
  // What this rank says on the connections that follow the first.
  RankIdentity MemberIdentity() const;
  // Begins to receive the leader's next message into `from_leader_`, unless that has begun.
  void StartReceiving();
  absl::StatusOr<v1::RankMessage> ReceiveFromLeader();
  // Ends the group because `rank` sent another kind of message than was due, and returns the cause.
  absl::Status OutOfStep(int rank);

  const Options options_;
  uint64_t group_id_ = 0;
  std::string own_host_;  // The numeric address by which the other ranks reach this one.
  std::unique_ptr<Watchdog> watchdog_;
  std::unique_ptr<Transfers> work_;
  std::unique_ptr<v1::RankMessage> from_leader_;  // Null unless it is being received.
  uint64_t posted_ = 0;                           // Messages of work.
  // Held here so that the watchdog can abort them at any time.
  std::vector<std::shared_ptr<Transport>> transports_;
};

}  // namespace tandem
