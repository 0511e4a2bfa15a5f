// A card's fast kernels against the portable ones, on the awkward shapes that no model's own check
// at start has.

#include <gtest/gtest.h>

#include <cstring>
#include <vector>

#include "tests/kernels/harness.h"
#include "worker/kernel_check/trial.h"

namespace tandem {
namespace {

using Kind = Operation::Kind;

// Long ones go round every ring several times, and end in the middle of a stage.
std::vector<Operation> AwkwardOperations(bool small) {
  const int columns = small ? 96 : 2336;
  const int outputs = small ? 24 : 200;
  std::vector<Operation> operations = {
      {Kind::kProduct, {outputs + 1, columns + 5, DType::kBFloat16}},
      {Kind::kProduct, {outputs, columns, DType::kBFloat16, false, {}, 3}}};
  for (size_t index = static_cast<size_t>(DType::kBFloat16); index < kTypeTraits.size(); ++index) {
    const int group = kTypeTraits[index].least_group;
    const auto type = static_cast<DType>(index);
    operations.push_back({Kind::kProduct, {2 * outputs, columns, type, true, kGelu, 1, group}});
    operations.push_back({Kind::kExperts, {outputs, columns, type, false, {}, 5, group}, 2});
  }
  for (const AttentionShape& shape : {AttentionShape{6, 2, 128}, AttentionShape{2, 2, 40},
                                      AttentionShape{4, 1, 96, /*window=*/90}}) {
    operations.push_back({.kind = Kind::kAttention, .attention = shape});
  }
  return operations;
}

TEST_P(BackendTest, FastKernelsHaveThePortableBits) {
  const std::unique_ptr<Backend> backend = GetParam().open(/*variant=*/2);
  FastKernels* fast = backend->fast_kernels();
  if (fast == nullptr) GTEST_SKIP() << "only sm_90 has fast kernels, and none in float32";
  const std::vector<int> row_counts = slow() ? std::vector{66} : std::vector{17, 66, 129, 2001};
  for (const Operation& operation : AwkwardOperations(slow())) {
    const auto trial = Must(KernelTrial::Create(*backend, operation, row_counts.back()));
    ASSERT_FALSE(fast->For(operation).empty()) << operation.name();
    for (const int rows : row_counts) {
      fast->Use({});
      const Values expected = Must(trial->Result(rows));
      for (const FastKernelInfo& kernel : fast->For(operation)) {
        fast->Use({{operation.name(), {{0, kernel.name}}}});
        const Values result = Must(trial->Result(rows));
        EXPECT_EQ(std::memcmp(result.data(), expected.data(), sizeof(float) * result.size()), 0)
            << kernel.name << " at " << rows << " rows of " << operation.name();
      }
    }
  }
}

}  // namespace
}  // namespace tandem
