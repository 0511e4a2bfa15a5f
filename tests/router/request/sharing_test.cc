#include <gmock/gmock.h>

#include <latch>
#include <random>
#include <string>
#include <vector>

#include "router/request/memory_budget.h"
#include "router/request/task_pool.h"

namespace tandem {
namespace {

using testing::HasSubstr;

constexpr size_t kMib = size_t{1} << 20;

// Opens requests of `bytes` each until one is refused.
std::vector<MemoryLease> Fill(MemoryBudget& budget, const std::string& tenant, size_t bytes) {
  std::vector<MemoryLease> leases;
  while (true) {
    MemoryLease lease(budget.Open(tenant));
    const absl::Status status = lease.Resize(bytes, "the body");
    if (!status.ok()) {
      EXPECT_TRUE(absl::IsResourceExhausted(status)) << status;
      return leases;
    }
    leases.push_back(std::move(lease));
  }
}

TEST(MemoryBudgetTest, LargeRequestsLeaveRoomForSmallOnesAndBothForReplies) {
  const auto budget = std::make_shared<MemoryBudget>(64 * kMib);
  const auto large = Fill(*budget, "", 2 * kMib);
  EXPECT_EQ(budget->used(), 48 * kMib);
  const auto small = Fill(*budget, "", kMib);
  EXPECT_EQ(budget->used(), 56 * kMib);
  EXPECT_TRUE(MemoryLease(budget->Open(""), MemoryUse::kReply).Resize(kMib, "the reply").ok());
  EXPECT_EQ(budget->refusals(), 2);
}

TEST(MemoryBudgetTest, AKeyLeavesRoomForTheNext) {
  const auto budget = std::make_shared<MemoryBudget>(128 * kMib);
  const auto first = Fill(*budget, "first", 2 * kMib);
  const auto second = Fill(*budget, "second", 2 * kMib);
  EXPECT_EQ(first.size(), 36);
  EXPECT_EQ(second.size(), 9);
  EXPECT_TRUE(MemoryLease(budget->Open("first"), MemoryUse::kReply).Resize(kMib, "").ok());
}

TEST(MemoryBudgetTest, WhatCanNeverFitIsNotWorthARetry) {
  const auto budget = std::make_shared<MemoryBudget>(64 * kMib);
  const auto account = budget->Open("");
  MemoryLease body(account);
  ASSERT_TRUE(body.Resize(40 * kMib, "the body").ok());
  const absl::Status status = MemoryLease(account).Resize(9 * kMib, "the prompt");
  EXPECT_TRUE(absl::IsInvalidArgument(status) && IsLackOfRoom(status));
  EXPECT_THAT(status.message(), HasSubstr("49 MiB with the prompt, and one may hold 48 MiB"));
  EXPECT_FALSE(IsLackOfRoom(absl::InvalidArgumentError("n is 0")));
}

TEST(MemoryBudgetTest, NeverGrantsMoreThanItHasAndGetsEverythingBack) {
  const auto budget = std::make_shared<MemoryBudget>(16 * kMib);
  std::mt19937 random(1);
  std::vector<MemoryLease> leases(24);
  for (int step = 0; step < 20'000; ++step) {
    MemoryLease& lease = leases[random() % leases.size()];
    if (random() % 4 == 0) {
      const MemoryUse use = random() % 2 ? MemoryUse::kNewWork : MemoryUse::kReply;
      lease = MemoryLease(budget->Open(std::string(random() % 3, 'k')), use);
    }
    lease.Resize(random() % (3 * kMib), "").IgnoreError();
    size_t granted = 0;
    for (const MemoryLease& one : leases) granted += one.bytes();
    ASSERT_EQ(budget->used(), granted);
    ASSERT_LE(granted, budget->capacity());
  }
  EXPECT_GT(budget->refusals(), 0);
  leases.clear();
  EXPECT_EQ(budget->used(), 0);
}

TEST(TaskPoolTest, TenantsTakeTurnsAndSoDoTheRequestsOfOne) {
  std::latch posted(1);
  std::latch done(7);
  std::string order;
  TaskPool pool(1);
  pool.Post("gate", [&] { posted.wait(); });
  const auto post = [&](const char* tenant, const void* request, char name) {
    const auto task = [&, name] {
      order += name;
      done.count_down();
    };
    pool.Post(tenant, task, request);
  };
  for (const char name : {'1', '2', '3', '4'}) post("batch", &posted, name);
  post("batch", &done, 's');
  for (const char name : {'x', 'y'}) post("other", nullptr, name);
  posted.count_down();
  done.wait();
  EXPECT_EQ(order, "1xsy234");
}

TEST(TaskPoolTest, AFreeThreadGoesToTheTenantThatHasNone) {
  std::latch started(2);
  std::latch posted(1);
  std::latch done(3);
  std::string order;
  TaskPool pool(2);
  for (const auto& [tenant, until] : {std::pair("slow", &done), std::pair("gate", &posted)}) {
    pool.Post(tenant, [&started, until] {
      started.count_down();
      until->wait();
    });
  }
  started.wait();
  for (const char* tenant : {"slow", "quick", "quick"}) {
    pool.Post(tenant, [&, tenant] {
      order += tenant[0];
      done.count_down();
    });
  }
  posted.count_down();
  done.wait();
  EXPECT_EQ(order, "qqs");
}

}  // namespace
}  // namespace tandem
