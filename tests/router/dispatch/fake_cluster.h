#pragma once

// Fake replicas, clients and turns, with which a test drives a dispatcher on one thread.

#include <cmath>
#include <deque>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "router/cluster/replica_link.h"
#include "router/dispatch/turn_executor.h"

namespace tandem {

// The worker's end of a link. The test decides what it says, and when.
class FakeReplica final : public ReplicaLink {
 public:
  explicit FakeReplica(Handlers handlers) : handlers_(std::move(handlers)) {}

  void Connect() override {}
  void Reset() override {
    sequences.clear();
    ++resets;
  }
  void Send(v1::Order order) override {
    if (order.has_close()) sequences.erase(order.sequence());
    if (!order.has_open()) return;
    opens.push_back(order.open());
    const int position = order.open().prompt_size() + order.open().committed_size();
    sequences[order.sequence()] = position;
  }

  void Greet(const v1::ReplicaInfo& info) {
    v1::SessionResponse response;
    *response.mutable_replica() = info;
    handlers_.on_response(response);
  }

  void SendHeartbeat(bool draining = false) {
    v1::SessionResponse response;
    response.mutable_heartbeat()->set_draining(draining);
    handlers_.on_response(response);
  }

  // Says that all its sequences are in the next pass.
  void BeginPass() {
    v1::SessionResponse response;
    for (const auto& [sequence, position] : sequences) response.add_joined_passes(sequence);
    handlers_.on_response(response);
  }

  // Gives each of its sequences one more token.
  void Emit(TokenId token) {
    v1::SessionResponse response;
    for (auto& [sequence, position] : sequences) {
      v1::Report& report = *response.add_reports();
      report.set_sequence(sequence);
      v1::Row& row = *report.add_rows();
      row.set_position(position++);
      row.add_candidates()->set_id(token);
      row.set_bound(-INFINITY);
      row.set_mu(opens.back().mu());
    }
    handlers_.on_response(response);
  }

  void Die() {
    sequences.clear();
    handlers_.on_lost(absl::UnavailableError("the connection was reset"));
  }

  std::vector<v1::OpenOrder> opens;   // All that it ever got.
  std::map<uint64_t, int> sequences;  // The open ones, each with the position of its next row.
  int resets = 0;

 private:
  const Handlers handlers_;
};

class FakeClient final : public ResponseSink {
 public:
  using ResponseSink::ResponseSink;

  void OnResponse(v1::GenerateResponse response) override {
    AppendResponse(std::move(response), reply);
  }
  void OnDone(absl::Status status) override { end = std::move(status); }
  size_t backlog() const override { return reads ? 0 : SIZE_MAX; }

  bool reads = true;
  v1::GenerateResponse reply;
  std::optional<absl::Status> end;
};

// Keeps turns until the test runs them.
class ManualExecutor final : public TurnExecutor {
 public:
  explicit ManualExecutor(RunTurn run_turn) : run_turn_(std::move(run_turn)) {}

  void Post(Call& call) override { calls_.push_back(call.shared_from_this()); }
  void Stop() override {}

  void RunAll() {
    while (!calls_.empty()) {
      std::shared_ptr<Call> call = std::move(calls_.front());
      calls_.pop_front();
      run_turn_(std::move(call));
    }
  }

 private:
  const RunTurn run_turn_;
  std::deque<std::shared_ptr<Call>> calls_;
};

}  // namespace tandem
