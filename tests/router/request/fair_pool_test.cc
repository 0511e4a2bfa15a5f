#include "router/request/fair_pool.h"

#include <gtest/gtest.h>

#include <future>
#include <string>

namespace tandem {
namespace {

TEST(FairPool, KeysTakeTurnsAndSoDoTheRequestsOfAKey) {
  std::promise<void> started;
  std::promise<void> go;
  std::promise<void> done;
  std::string order;
  FairPool<char> pool(1, [&](char item) {
    if (item == '-') {
      started.set_value();
      return go.get_future().wait();
    }
    order += item;
    if (order.size() == 8) done.set_value();
  });
  pool.Post(0, 0, '-');
  started.get_future().wait();
  for (const char item : std::string("abcd")) pool.Post(1, 1, item);
  for (const char item : std::string("xy")) pool.Post(1, 2, item);
  for (const char item : std::string("12")) pool.Post(2, 1, item);
  go.set_value();
  done.get_future().wait();
  EXPECT_EQ(order, "a1x2bycd");
}

}  // namespace
}  // namespace tandem
