#pragma once

// Groups whose ranks are threads of this process, joined by real sockets.

#include <chrono>
#include <functional>
#include <future>
#include <memory>
#include <thread>
#include <vector>

#include "engine/parallel/group_communicator.h"
#include "kernels/cpu/cpu_backend.h"
#include "tests/status_helpers.h"
#include "worker/ranks/rank_group.h"
#include "worker/ranks/step_relay.h"

namespace tandem {

using std::chrono_literals::operator""ms;

struct Rank {
  RankGroup& group;
  Backend& backend;
  std::shared_ptr<Communicator> ranks;
  std::shared_ptr<Backend> shared_backend;  // The same one.
};

struct GroupOptions {
  int size = 2;
  int buffer = 1 << 22;
  std::chrono::milliseconds timeout = 60'000ms;
  bool shares_memory = true;
  int stages = 1;
};

inline void OnEachRank(const GroupOptions& options, const std::function<void(Rank&)>& body) {
  std::promise<HostPort> listening;
  const std::shared_future<HostPort> leader = listening.get_future();
  const auto announce = [&](const HostPort& address) { listening.set_value(address); };
  const auto run = [&, leader](int rank) {
    const std::shared_ptr<Backend> backend = NewCpuBackend(Precision::kFloat32, 1);
    const std::unique_ptr<RankGroup> formed =
        Must(RankGroup::Form({.rank = rank,
                              .size = options.size,
                              .stages = options.stages,
                              .leader = rank == 0 ? HostPort{"127.0.0.1", 0} : leader.get(),
                              .timeout = options.timeout,
                              .shares_memory = options.shares_memory,
                              .on_listening = announce}));
    RankGroup& group = *formed;
    Rank own = {group, *backend, Must(NewGroupCommunicator(group, *backend, options.buffer)),
                backend};
    body(own);
    group.Exchange("done").IgnoreError();  // The first to leave ends the group.
  };
  std::vector<std::jthread> threads(options.size);
  for (int rank = 0; rank < options.size; ++rank) threads[rank] = std::jthread(run, rank);
}

// Has every rank `load` an engine, and gives `body` the leader's. Returns how the last rank ended.
inline absl::Status OnLeader(const GroupOptions& options,
                             const std::function<std::unique_ptr<Engine>(Rank&)>& load,
                             const std::function<void(std::unique_ptr<Engine>, RankGroup&)>& body) {
  absl::Status end;
  OnEachRank(options, [&](Rank& own) {
    std::unique_ptr<Engine> engine = load(own);
    if (own.group.rank() == 0) {
      engine->Lead(NewStepRelay(own.group));
      body(std::move(engine), own.group);
      own.group.Stop();
      return;
    }
    const absl::Status own_end = FollowSteps(*engine, own.group);
    if (own.group.rank() == options.size - 1) end = own_end;
  });
  return end;
}

}  // namespace tandem
