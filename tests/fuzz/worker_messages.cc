// A router's orders as a worker applies them, and a worker's reports as a router takes them.

#include "router/request/generation.h"
#include "tests/engine/tiny_engine.h"
#include "tests/fuzz/fuzz.h"
#include "tests/status_helpers.h"
#include "worker/scheduler/scheduler.h"

namespace tandem {
namespace {

void ApplyOrders(const v1::SessionRequest& request, bool overlaps) {
  static const auto kEngine = Must(LoadTinyEngine({.limits = {.cache_tokens = 96}})).engine;
  Inbox inbox;
  Scheduler scheduler(*kEngine, inbox, [](SessionId, const v1::SessionResponse&) {},
                      {.overlaps = overlaps});
  inbox.Post({1, Inbox::Kind::kOpened});
  for (const v1::Order& order : request.orders()) {
    v1::SessionRequest one;
    *one.add_orders() = order;
    inbox.Post({1, Inbox::Kind::kRequest, one});
    for (int step = 0; step < 2; ++step) scheduler.Step();
  }
  inbox.Post({1, Inbox::Kind::kClosed});
  while (scheduler.Step()) continue;
  const SchedulerLoad load = scheduler.load();
  CHECK_EQ(load.running + load.waiting, 0);
  CHECK_EQ(load.free_tokens + load.prefix_tokens, load.cache_tokens);
}

struct CheckingSink : ResponseSink {
  void OnResponse(v1::GenerateResponse response) override {
    CHECK(response.ParseFromString(response.SerializeAsString()));
    for (const v1::Token& token : response.tokens()) CHECK_LT(token.id(), ByteModel().vocab_size);
  }
  void OnDone(absl::Status /*status*/) override {}
  size_t backlog() const override { return 0; }
};

void Take(const v1::SessionResponse& response, bool mirostat) {
  v1::GenerateRequest request;
  request.set_text("hi");
  request.mutable_sampling()->set_seed(1);
  if (mirostat) request.mutable_sampling()->mutable_mirostat();
  request.mutable_logprobs()->set_prompt(true);
  request.mutable_stopping()->add_stop_strings("ba");
  CheckingSink sink;
  Generation generation(Must(PrepareJob(request)), ByteModel(), sink);
  if (!generation.CheckFits(response.replica(), 0).ok()) return;
  generation.Open(response.replica(), "class");
  for (const v1::Report& report : response.reports()) {
    if (generation.finished()) return;
    const absl::StatusOr<bool> in_step = generation.Consume(report);
    if (!in_step.ok() || generation.finished()) return;
    if (!*in_step) generation.Open(response.replica(), "class");
    generation.NextStep();
  }
}

}  // namespace

void Fuzz(std::string_view input) {
  if (v1::SessionRequest request; request.ParseFromString(input)) {
    for (const bool overlaps : {false, true}) ApplyOrders(request, overlaps);
  }
  if (v1::SessionResponse response; response.ParseFromString(input)) {
    for (const bool mirostat : {false, true}) Take(response, mirostat);
  }
}

}  // namespace tandem
