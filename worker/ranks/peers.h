#pragma once

#include <boost/asio/executor_work_guard.hpp>
#include <boost/asio/io_context.hpp>
#include <memory>
#include <vector>

#include "worker/ranks/connection.h"

namespace tandem {

// This rank's connections for one purpose, and the event loop that they share.
struct Peers {
  explicit Peers(int ranks) : connections(ranks) {}

  int size() const { return static_cast<int>(connections.size()); }

  boost::asio::io_context loop;
  // Without this the loop would stop whenever no operation is in progress.
  boost::asio::executor_work_guard<boost::asio::io_context::executor_type> keep_running{
      loop.get_executor()};
  // Indexed by rank. Null for this rank, and for those that it does not talk to.
  std::vector<std::shared_ptr<RankConnection>> connections;
};

// Some of a group's ranks, which one transport joins.
struct Members {
  int size() const { return static_cast<int>(ranks.size()); }

  std::vector<int> ranks;  // Their numbers in the group, which is how errors name them.
  int own = 0;             // This one's place among them, which is its rank for the transport.
};

}  // namespace tandem
