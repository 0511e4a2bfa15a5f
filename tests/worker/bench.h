#pragma once

#include <list>
#include <map>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "tests/engine/tiny_engine.h"
#include "tests/status_helpers.h"
#include "tests/worker/opening.h"
#include "worker/scheduler/scheduler.h"

namespace tandem {

// A scheduler, and as much of a router as it takes to drive one.
class Bench {
 public:
  static constexpr SessionId kSession = 1;

  struct Request {
    v1::OpenOrder open;
    std::vector<std::string> rows;  // Serialised.
    uint64_t sequence = 0;
    int drafted = 0;
    int drops = 0;
    int cached_tokens = 0;
    std::string failure;
    bool in_passes = false;
  };

  explicit Bench(const EngineLimits& limits = {}, const SchedulerOptions& options = {})
      : Bench(Must(LoadTinyEngine({.limits = limits})).engine, options) {}
  explicit Bench(std::unique_ptr<Engine> engine, const SchedulerOptions& options = {})
      : engine_(std::move(engine)),
        scheduler_(
            *engine_, inbox_,
            [this](SessionId, const v1::SessionResponse& response) {
              for (const v1::Report& report : response.reports()) Take(report);
              for (const uint64_t id : response.joined_passes()) NoteInPasses(id, true);
              for (const uint64_t id : response.left_passes()) NoteInPasses(id, false);
            },
            options) {}

  Request& Start(const v1::OpenOrder& open) {
    Request& request = requests_.emplace_back(open);
    Open(request);
    return request;
  }

  void Close(const Request& request) {
    v1::Order order;
    order.mutable_close();
    Send(request, order);
    live_.erase(request.sequence);
  }

  void Step(const Request& request, const v1::StepOrder& step) {
    v1::Order order;
    *order.mutable_step() = step;
    Send(request, order);
  }

  void EndSession() { inbox_.Post({kSession, Inbox::Kind::kClosed}); }
  void Run(int steps = 100'000) {
    while (steps-- > 0 && scheduler_.Step()) continue;
  }
  SchedulerLoad load() const { return scheduler_.load(); }
  bool idle() const {
    return load().running + load().waiting == 0 &&
           load().free_tokens + load().prefix_tokens == load().cache_tokens;
  }

 private:
  void Send(const Request& request, v1::Order order) {
    order.set_sequence(request.sequence);
    v1::SessionRequest message;
    *message.add_orders() = std::move(order);
    inbox_.Post({kSession, Inbox::Kind::kRequest, message});
  }

  void Open(Request& request) {
    request.sequence = ++last_sequence_;
    live_[request.sequence] = &request;
    request.in_passes = request.open.alone_until() > 0;
    v1::Order order;
    *order.mutable_open() = request.open;
    Send(request, order);
  }

  void NoteInPasses(uint64_t sequence, bool in_passes) {
    if (live_.contains(sequence)) live_[sequence]->in_passes = in_passes;
  }

  void Take(const v1::Report& report) {
    if (!live_.contains(report.sequence())) return;
    Request& request = *live_[report.sequence()];
    request.cached_tokens += report.cached_tokens();
    request.failure = report.failure().message();
    for (v1::Row row : report.rows()) {
      request.drafted += row.drafted();
      row.clear_drafted();
      row.clear_draft();
      request.rows.push_back(row.SerializeAsString());
      if (row.position() >= request.open.prompt_size()) {
        request.open.add_committed(row.candidates(0).id());
      }
      request.open.set_score_from(row.position() + 1);
    }
    if (report.dropped()) {
      ++request.drops;
      if (request.open.step().credit() > request.open.committed_size()) Open(request);
    }
  }

  std::unique_ptr<Engine> engine_;
  Inbox inbox_;
  Scheduler scheduler_;
  std::list<Request> requests_;
  std::map<uint64_t, Request*> live_;
  uint64_t last_sequence_ = 0;
};

// The next `length` tokens of `answer`, of which the first `right` are left as they are.
inline v1::StepOrder DraftOf(const Bench::Request& answer, int first, int length, int right) {
  v1::StepOrder step;
  step.set_credit(first + 1);
  step.mutable_draft()->set_first(first);
  for (int i = 0; i < length; ++i) {
    const uint32_t token = answer.open.committed(first + i);
    step.mutable_draft()->add_tokens(i == right ? (token + 1) % 50 : token);
  }
  return step;
}

inline v1::StepOrder MaskOf(int index, const std::vector<uint32_t>& words) {
  v1::StepOrder step;
  step.add_masks()->set_words(MaskToWire(words));
  step.mutable_masks(0)->add_indices(index);
  return step;
}

// The rows of a request that has the tiny engine to itself.
inline std::vector<std::string> Alone(const v1::OpenOrder& open) {
  Bench bench;
  const Bench::Request& request = bench.Start(open);
  bench.Run();
  return request.rows;
}

}  // namespace tandem
