#include "router/request/memory_estimates.h"

#include <gtest/gtest.h>

#include <string>
#include <vector>

namespace tandem {
namespace {

std::string Repeated(const std::string& part, int times) {
  std::string text;
  for (int i = 0; i < times; ++i) text += part;
  return text;
}

TEST(MemoryEstimatesTest, PunctuationInAJsonStringCostsNoMoreThanLetters) {
  const std::string punctuation = Repeated(R"({[,:\"\\)", 100);
  const std::string letters(punctuation.size(), 'a');
  EXPECT_EQ(BytesToParseJson("[\"" + punctuation + "\",{}]"),
            BytesToParseJson("[\"" + letters + "\",{}]"));
  EXPECT_GT(BytesToParseJson(Repeated("{},", 100)), 20 * 300);
}

TEST(MemoryEstimatesTest, AParsedMessageHoldsNoMoreThanWasEstimated) {
  constexpr int kCount = 5000;
  std::vector<v1::GenerateRequest> requests(6);
  for (int i = 0; i < kCount; ++i) {
    requests[0].mutable_chat()->add_messages();
    requests[1].mutable_chat()->add_messages()->add_tool_calls()->set_id("a");
    requests[2].mutable_tokens()->add_ids(1);
    requests[3].mutable_stopping()->add_stop_strings("");
    (*requests[4].mutable_sampling()->mutable_logit_bias())[i] = 0;
    requests[5].GetReflection()->MutableUnknownFields(&requests[5])->AddGroup(99)->AddVarint(1, 0);
  }
  for (const v1::GenerateRequest& request : requests) {
    const std::string wire = request.SerializeAsString();
    v1::GenerateRequest parsed;
    ASSERT_TRUE(parsed.ParseFromString(wire));
    const size_t estimate = BytesToParseMessage(wire, *v1::GenerateRequest::descriptor());
    EXPECT_GE(estimate, parsed.SpaceUsedLong());
    EXPECT_LE(estimate, 20 * parsed.SpaceUsedLong());
  }
}

}  // namespace
}  // namespace tandem
