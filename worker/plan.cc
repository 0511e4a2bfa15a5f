#include "worker/plan.h"

#include <span>
#include <string_view>
#include <vector>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"

namespace tandem {
namespace {

constexpr int kLargestSuggestion = 64;

std::string Size(size_t bytes) {
  const auto value = static_cast<double>(bytes);
  if (bytes >= 1 << 30) return absl::StrFormat("%d bytes (%.1f GiB)", bytes, value / (1 << 30));
  if (bytes >= 1 << 20) return absl::StrFormat("%d bytes (%.1f MiB)", bytes, value / (1 << 20));
  return absl::StrCat(bytes, " bytes");
}

std::string Choices(std::span<const int> sizes) {
  return absl::StrCat(absl::StrJoin(sizes.first(sizes.size() - 1), ", "),
                      sizes.size() > 1 ? " or " : "", sizes.back());
}

}  // namespace

absl::StatusOr<ModelPlan> PlanSplit(const std::filesystem::path& folder, Backend& backend,
                                    const LoadOptions& options, int ranks) {
  absl::StatusOr<ModelPlan> plan = PlanModel(folder, backend, options, ranks);
  if (plan.ok() || ranks == 1) return plan;
  RETURN_IF_ERROR(PlanModel(folder, backend, options, 1).status());
  std::vector<int> sizes = {1};
  for (int size = 2; size <= kLargestSuggestion; ++size) {
    if (PlanModel(folder, backend, options, size).ok()) sizes.push_back(size);
  }
  return absl::Status(
      plan.status().code(),
      absl::StrCat(plan.status().message(), "; --tensor-parallel may be ", Choices(sizes)));
}

absl::StatusOr<std::string> DescribePlan(const std::filesystem::path& folder, Backend& backend,
                                         const LoadOptions& options, int ranks, size_t memory) {
  ASSIGN_OR_RETURN(const ModelPlan rank, PlanSplit(folder, backend, options, ranks));
  ASSIGN_OR_RETURN(const ModelPlan whole, PlanModel(folder, backend, options, 1));
  std::string text;
  const auto line = [&](std::string_view name, const auto&... value) {
    absl::StrAppend(&text, absl::StrFormat("%-28s", absl::StrCat(name, ":")), value..., "\n");
  };
  line("architecture", whole.architecture);
  line("parameters", whole.weights.parameters);
  line("ranks", ranks);
  line("weights per rank", Size(rank.weights.bytes));
  line("cache per token", Size(rank.sizes.cache.total_page_bytes() / kPageTokens));
  line("fixed state per sequence", Size(rank.sizes.slot_bytes));
  line("memory per rank", Size(memory));
  if (rank.weights.bytes >= memory) {
    line("tokens of cache", "none; the weights do not fit (see --tensor-parallel and --plan-gib)");
    return text;
  }
  const absl::StatusOr<MemoryPlan> plan =
      MemoryPlan::Make(rank.sizes, options.limits, memory - rank.weights.bytes);
  if (absl::IsResourceExhausted(plan.status())) {
    line("tokens of cache", "none; ", plan.status().message());
    return text;
  }
  RETURN_IF_ERROR(plan.status());
  line("buffers of a pass", Size(plan->pass_bytes));
  if (plan->slots() > 0) {
    line("sequences", plan->info.max_sequences);
    line("fixed state", Size(plan->slots() * plan->slot_stride));
  }
  line("cache", Size(plan->cache_bytes));
  line("tokens of cache", plan->info.cache_tokens);
  return text;
}

}  // namespace tandem
