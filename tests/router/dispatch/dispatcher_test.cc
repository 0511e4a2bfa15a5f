#include "router/dispatch/dispatcher.h"

#include <gmock/gmock.h>

#include <chrono>

#include "absl/strings/str_cat.h"
#include "tests/router/dispatch/fake_cluster.h"
#include "tests/status_helpers.h"
#include "tests/temporary_folder.h"

namespace tandem {
namespace {

using std::chrono::milliseconds;
using std::chrono::seconds;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;
using testing::StartsWith;

constexpr TokenId kA = 0;
constexpr TokenId kB = 1;

const ServedModel& TwoLetterModel() {
  static const ServedModel kModel = [] {
    const TemporaryFolder folder;
    folder.Write("config.json", R"({"vocab_size": 2})");
    folder.Write("tokenizer.json", R"({"model": {"type": "BPE", "vocab": {"a": 0, "b": 1},
        "merges": []}, "decoder": {"type": "ByteFallback"}})");
    return Must(ServedModel::Load(folder.path(), {.name = "letters"}));
  }();
  return kModel;
}

// "running", "OK", or an error with its code.
std::string Outcome(const FakeClient& client) {
  return client.end ? client.end->ToString() : "running";
}

// A dispatcher with two replicas, neither of which is ready until the test has it greet.
class DispatcherTest : public testing::Test {
 protected:
  void SetUp() override { Restart({}); }
  void TearDown() override { EndAllCalls(); }

  void Restart(const AdmissionLimits& admission) {
    EndAllCalls();
    DispatcherEnvironment environment;
    environment.clock = [this] { return now; };
    environment.new_link = [this](const std::string& address, ReplicaLink::Handlers handlers) {
      auto replica = std::make_unique<FakeReplica>(std::move(handlers));
      (address == "first:1" ? first : second) = replica.get();
      return replica;
    };
    environment.new_executor = [this](const TurnExecutor::RunTurn& run_turn) {
      auto executor = std::make_unique<ManualExecutor>(run_turn);
      turns = executor.get();
      return executor;
    };
    DispatcherOptions options = {.workers = {"first:1", "second:1"}, .admission = admission};
    dispatcher.emplace(TwoLetterModel(), std::move(options), std::move(environment));
  }

  void EndAllCalls() {
    if (!dispatcher) return;
    for (const CallId id : std::exchange(calls, {})) dispatcher->End(id, absl::CancelledError());
    turns->RunAll();
  }

  // As a process that has just started.
  v1::ReplicaInfo NewInfo(const std::string& numeric_class = "cpu") {
    const auto& settings = TwoLetterModel().identity.settings;
    v1::ReplicaInfo info;
    info.set_protocol_version(v1::PROTOCOL_VERSION_CURRENT);
    info.set_vocab_size(2);
    info.set_context_length(100);
    info.set_numeric_class(numeric_class);
    info.set_weights_hash("weights");
    info.mutable_settings()->insert(settings.begin(), settings.end());
    info.set_process_id(++processes);
    return info;
  }

  void Greet(FakeReplica* replica, const std::string& numeric_class = "cpu") {
    replica->Greet(NewInfo(numeric_class));
    turns->RunAll();
  }
  void Emit(FakeReplica* replica, TokenId token) {
    replica->Emit(token);
    turns->RunAll();
  }
  void Kill(FakeReplica* replica) {
    replica->BeginPass();
    replica->Die();
    turns->RunAll();
  }
  // Moves the clock, and gives the dispatcher one tick.
  void Advance(milliseconds time) {
    now += time;
    dispatcher->Tick();
    turns->RunAll();
  }

  // Starts a request for three tokens, as the router's Preparer would.
  std::shared_ptr<FakeClient> Submit(const Caller& caller = {}, bool allow_other_class = false) {
    v1::GenerateRequest request;
    request.mutable_tokens()->add_ids(kA);
    request.mutable_stopping()->set_max_tokens(3);
    request.set_allow_other_class(allow_other_class);
    auto client = std::make_shared<FakeClient>(caller);
    const CallId id = calls.emplace_back(dispatcher->Register(client));
    if (const absl::Status room = dispatcher->CheckRoom(caller.tenant); room.ok()) {
      const ServedModel& model = TwoLetterModel();
      const auto prepared = Must(PreparedPrompt::Make(request, model, /*context_length=*/0));
      dispatcher->Run(id, Must(Job::Prepare(request, prepared, /*choice=*/0, model)));
    } else {
      dispatcher->End(id, room);
    }
    turns->RunAll();
    return client;
  }

  DispatchTime now;
  FakeReplica* first = nullptr;
  FakeReplica* second = nullptr;
  ManualExecutor* turns = nullptr;
  std::optional<Dispatcher> dispatcher;
  std::vector<CallId> calls;
  uint64_t processes = 0;
};

TEST_F(DispatcherTest, ACallWaitsForAReplicaAndIsTimedByTheClock) {
  const auto client = Submit();
  Advance(seconds(7));
  EXPECT_EQ(dispatcher->GetStatus().queued_requests(), 1);
  Greet(first);
  ASSERT_EQ(first->opens.size(), 1);
  EXPECT_EQ(first->opens[0].age_micros(), 7'000'000);
  for (const TokenId token : {kA, kB, kB}) Emit(first, token);
  EXPECT_EQ(Outcome(*client), "OK");
  EXPECT_EQ(client->reply.text(), "abb");
  EXPECT_THAT(first->sequences, IsEmpty());
  EXPECT_THAT(dispatcher->Metrics(), HasSubstr("\ntandem_first_token_seconds_sum 7\n"));
}

TEST_F(DispatcherTest, WaitingForAReplicaTimesOut) {
  const auto client = Submit();
  Advance(seconds(30));
  EXPECT_EQ(Outcome(*client), "running");
  Advance(milliseconds(1));
  EXPECT_EQ(Outcome(*client), "UNAVAILABLE: no worker is ready at first:1, second:1");
}

TEST_F(DispatcherTest, ACallWithoutAReplicaFailsJustBeforeItsDeadline) {
  const auto client = Submit({.deadline = now + seconds(2)});
  Advance(milliseconds(1800));
  EXPECT_EQ(Outcome(*client), "running");
  Advance(milliseconds(1));
  EXPECT_THAT(Outcome(*client), StartsWith("UNAVAILABLE"));
}

TEST_F(DispatcherTest, ASlowClientIsCancelledUnlessItCatchesUp) {
  Greet(first);
  const auto client = Submit();
  client->reads = false;
  Advance(seconds(59));
  client->reads = true;
  Advance(seconds(1));
  client->reads = false;
  Advance(seconds(60));
  EXPECT_EQ(Outcome(*client), "running");
  Advance(milliseconds(1));
  EXPECT_THAT(Outcome(*client),
              StartsWith("RESOURCE_EXHAUSTED: the client left its stream unread"));
  EXPECT_THAT(first->sequences, IsEmpty());
}

TEST_F(DispatcherTest, TheCallsOfALostReplicaGoOnElsewhere) {
  Greet(first);
  const auto clients = {Submit(), Submit()};
  Emit(first, kB);
  Greet(second);
  Kill(first);
  ASSERT_EQ(second->opens.size(), 2);
  for (const v1::OpenOrder& open : second->opens) EXPECT_THAT(open.committed(), ElementsAre(kB));
  for (const TokenId token : {kA, kB}) Emit(second, token);
  for (const auto& client : clients) {
    EXPECT_EQ(Outcome(*client), "OK");
    EXPECT_EQ(client->reply.text(), "bab");
    EXPECT_EQ(client->reply.usage().migrations(), 1);
  }
  EXPECT_EQ(dispatcher->GetStatus().migrations(), 2);
}

TEST_F(DispatcherTest, AReplicaWithoutHeartbeatsIsLost) {
  Greet(first);
  const auto client = Submit();
  Greet(second);
  const auto tick = [&] {
    second->SendHeartbeat();
    Advance(ReplicaSet::kTickPeriod);
  };
  for (int i = 0; i < DispatcherOptions().worker_timeout / ReplicaSet::kTickPeriod; ++i) tick();
  EXPECT_THAT(second->opens, IsEmpty());
  tick();
  EXPECT_EQ(second->opens.size(), 1);
  EXPECT_EQ(dispatcher->GetModel().ready_replicas(), 1);
}

TEST_F(DispatcherTest, ADrainingReplicaKeepsItsCallsUntilItsClassHasAnother) {
  Greet(first);
  const auto client = Submit();
  Emit(first, kA);
  first->SendHeartbeat(/*draining=*/true);
  Advance(seconds(1));
  EXPECT_EQ(first->sequences.size(), 1);
  Greet(second);
  Advance(seconds(1));
  EXPECT_EQ(second->sequences.size(), 1);
  EXPECT_EQ(first->resets, 0);
  Advance(seconds(1));
  EXPECT_EQ(first->resets, 1);
}

TEST_F(DispatcherTest, ACallKeepsItsClassUnlessItAllowsAnother) {
  Greet(first, "cpu");
  const auto strict = Submit();
  const auto lenient = Submit({}, /*allow_other_class=*/true);
  Emit(first, kA);
  Greet(second, "gpu");
  Kill(first);
  for (const TokenId token : {kA, kA}) Emit(second, token);
  EXPECT_EQ(Outcome(*lenient), "OK");
  EXPECT_THAT(lenient->reply.fingerprint(), StartsWith("gpu-"));
  EXPECT_THAT(lenient->reply.earlier_fingerprints(), ElementsAre(StartsWith("cpu-")));
  EXPECT_EQ(Outcome(*strict), "running");
  Advance(seconds(31));
  EXPECT_THAT(Outcome(*strict),
              StartsWith("UNAVAILABLE: the request began in the numeric class cpu-"));
}

TEST_F(DispatcherTest, TheChoicesOfARequestShareAClassThatBindsFromTheFirstRow) {
  const Caller caller = {.class_pin = std::make_shared<ClassPin>()};
  Greet(first, "cpu");
  Greet(second, "gpu");
  Submit(caller);
  Submit(caller);
  EXPECT_EQ(first->sequences.size(), 2);
  Kill(first);
  EXPECT_EQ(second->sequences.size(), 2);
  Emit(second, kA);
  Greet(first, "cpu");
  Kill(second);
  Submit(caller);
  EXPECT_THAT(first->sequences, IsEmpty());
  EXPECT_EQ(dispatcher->GetStatus().queued_requests(), 3);
}

TEST_F(DispatcherTest, AFullQueueRefusesUntilAWorkerStartsItsCalls) {
  Restart({.max_queue = 2});
  Submit();
  Submit();
  EXPECT_THAT(Outcome(*Submit()), HasSubstr("2 requests wait for a replica (see --max-queue)"));
  Greet(first);
  EXPECT_THAT(Outcome(*Submit()), HasSubstr("every replica has a queue of 2 requests"));
  Emit(first, kA);
  EXPECT_EQ(Outcome(*Submit()), "running");
}

TEST_F(DispatcherTest, AKeyWithinItsShareIsLetInPastALimit) {
  for (const AdmissionLimits& limits : {AdmissionLimits{.max_queue = 4, .has_api_keys = true},
                                        AdmissionLimits{.max_requests = 4, .has_api_keys = true}}) {
    Restart(limits);
    for (const auto& [tenant, admitted] : {std::pair("greedy", 4), std::pair("other", 2)}) {
      for (int i = 0; i < admitted; ++i) EXPECT_EQ(Outcome(*Submit({.tenant = tenant})), "running");
      EXPECT_THAT(Outcome(*Submit({.tenant = tenant})), StartsWith("RESOURCE_EXHAUSTED"));
    }
  }
}

TEST_F(DispatcherTest, ADrainingRouterFinishesItsCallsAndTakesNoMore) {
  Greet(first);
  const auto client = Submit();
  dispatcher->Drain();
  EXPECT_EQ(Outcome(*Submit()), "UNAVAILABLE: the router is shutting down");
  for (const TokenId token : {kA, kA, kA}) Emit(first, token);
  EXPECT_EQ(Outcome(*client), "OK");
}

TEST_F(DispatcherTest, OnlyTheSuspectThatIsAloneAtADeathFails) {
  Greet(first);
  const auto guilty = Submit();
  const auto innocent = Submit();
  for (int death = 0; death < 2; ++death) {
    EXPECT_EQ(first->sequences.size(), 2);
    Kill(first);
    Greet(first);
  }
  EXPECT_EQ(first->sequences.size(), 1);
  EXPECT_NE(first->opens.back().suspect_group(), 0);
  Kill(first);
  EXPECT_THAT(Outcome(*guilty), StartsWith("INTERNAL: 3 replicas died"));
  Greet(first);
  for (const TokenId token : {kA, kA, kA}) Emit(first, token);
  EXPECT_EQ(Outcome(*innocent), "OK");
}

TEST_F(DispatcherTest, ABrokenConnectionToTheSameProcessIsNoDeath) {
  const v1::ReplicaInfo info = NewInfo();
  const auto client = Submit();
  for (int loss = 0; loss < 5; ++loss) {
    first->Greet(info);
    turns->RunAll();
    EXPECT_EQ(first->opens.back().suspect_group(), 0);
    Kill(first);
  }
  EXPECT_EQ(Outcome(*client), "running");
}

TEST_F(DispatcherTest, AWorkerOfAnotherProtocolVersionGetsNoCall) {
  v1::ReplicaInfo info = NewInfo();
  info.set_protocol_version(v1::PROTOCOL_VERSION_CURRENT + 1);
  first->Greet(info);
  Submit();
  EXPECT_THAT(first->opens, IsEmpty());
  const v1::ReplicaStatus status = dispatcher->GetStatus().replicas(0);
  EXPECT_EQ(status.state(), v1::REPLICA_STATE_REFUSED);
  EXPECT_THAT(status.refusal(), HasSubstr(absl::StrCat("version ", info.protocol_version())));
}

}  // namespace
}  // namespace tandem
