#include "router/dispatch/placement.h"

#include <gmock/gmock.h>

#include <array>

namespace tandem {
namespace {

constexpr std::array<uint64_t, 3> kMarks = {1, 2, 3};

absl::Status Fits(const v1::ReplicaInfo& /*info*/) { return absl::OkStatus(); }

class Placement : public testing::Test {
 protected:
  Replica& Add(const std::string& address, int load, const std::string& fingerprint = "class") {
    Replica& replica = replicas.emplace_back(address);
    replica.info.emplace();
    replica.fingerprint = fingerprint;
    replica.heartbeat.set_others(load);
    return replica;
  }

  std::string Chosen() {
    const PlacementResult choice = ChooseReplica(replicas, demand);
    return choice.replica != nullptr ? choice.replica->address
                                     : absl::StatusCodeToString(choice.refusal.code());
  }

  std::list<Replica> replicas;
  Demand demand = {.marks = kMarks, .check_fit = Fits};
};

TEST_F(Placement, APrefixOutweighsSomeLoadButNotAny) {
  EXPECT_EQ(Chosen(), "UNAVAILABLE");
  Add("idle", 8).marks = {1};
  Replica& cached = Add("cached", 14);
  EXPECT_EQ(Chosen(), "idle");
  cached.marks = {1, 2};
  EXPECT_EQ(Chosen(), "cached");
  cached.heartbeat.set_others(20);
  EXPECT_EQ(Chosen(), "idle");
}

TEST_F(Placement, AStreamKeepsItsClassEvenOnAReplicaThatIsLeaving) {
  Add("other", 0, "another class");
  Add("same", 99).heartbeat.set_draining(true);
  demand.preferred_fingerprint = "class";
  EXPECT_EQ(Chosen(), "same");
  demand.avoid_leaving = true;
  EXPECT_EQ(Chosen(), "other");
}

TEST_F(Placement, ReplaysWaitTheirTurnAndIgnoreTheQueueLimit) {
  Replica& only = Add("only", 0);
  only.unstarted = 5;
  demand.max_queue = 5;
  EXPECT_EQ(Chosen(), "RESOURCE_EXHAUSTED");
  demand.max_queue = 0;
  demand.replay_tokens = 100'000;
  EXPECT_EQ(Chosen(), "only");
  only.replay_tokens = 1;
  EXPECT_EQ(Chosen(), "OK");
  demand.replay_tokens = 100;
  EXPECT_EQ(Chosen(), "only");
}

TEST_F(Placement, AGroupOfSuspectsStaysTogetherAndKeepsOthersOut) {
  Replica& taken = Add("taken", 50);
  taken.suspects = 1;
  taken.suspect_group = 7;
  EXPECT_EQ(Chosen(), "OK");
  Add("free", 0);
  demand.suspect_group = 8;
  EXPECT_EQ(Chosen(), "free");
  demand.suspect_group = 7;
  EXPECT_EQ(Chosen(), "taken");
}

}  // namespace
}  // namespace tandem
