#include "worker/plan.h"

#include <algorithm>
#include <ranges>
#include <span>
#include <string_view>
#include <vector>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"

namespace tandem {
namespace {

constexpr int kLargestSuggestion = 64;  // Ranks.
constexpr int kLargestStage = 16;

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

void AddLine(std::string& text, std::string_view name, const auto&... value) {
  absl::StrAppend(&text, absl::StrFormat("%-27s ", absl::StrCat(name, ":")), value..., "\n");
}

// The most that any stage has.
size_t Most(const auto& stages, const auto& measure) {
  return std::ranges::max(stages | std::views::transform(measure));
}

size_t WeightBytes(const StageShare& stage) { return stage.weights.bytes; }
size_t BytesPerToken(const StageShare& stage) {
  return stage.sizes.cache.total_page_bytes() / kPageTokens;
}

// Its error is ResourceExhausted if the model does not fit.
absl::StatusOr<std::vector<MemoryPlan>> DivideMemory(const ModelPlan& plan,
                                                     const EngineLimits& limits, size_t memory) {
  if (Most(plan.stages, WeightBytes) >= memory) {
    return absl::ResourceExhaustedError(
        "the weights do not fit (see --tensor-parallel, --pipeline-parallel and --plan-gib)");
  }
  std::vector<StageRoom> rooms;
  rooms.reserve(plan.stages.size());
  for (const StageShare& stage : plan.stages) {
    rooms.push_back({&stage.sizes, memory - stage.weights.bytes});
  }
  return MemoryPlan::Make(rooms, limits);
}

void DescribeStages(const ModelPlan& plan, int ranks, std::string& text) {
  const int count = plan.stages.size();
  for (int index = 0; index < count; ++index) {
    const StageShare& share = plan.stages[index];
    const int first_rank = (count - 1 - index) * ranks;
    const std::string holders =
        ranks == 1 ? absl::StrCat("rank ", first_rank)
                   : absl::StrCat("ranks ", first_rank, " to ", first_rank + ranks - 1);
    AddLine(text, absl::StrCat("stage ", index + 1), "layers ", share.sizes.stage.first_layer,
            " to ", share.sizes.stage.End(share.sizes.shape.layers) - 1, " on ", holders, ", with ",
            Size(WeightBytes(share)), " of weights and ", BytesPerToken(share),
            " of cache per token");
  }
}

absl::Status DescribeMemory(const ModelPlan& model, const EngineLimits& limits, size_t memory,
                            std::string& text) {
  const absl::StatusOr<std::vector<MemoryPlan>> plans = DivideMemory(model, limits, memory);
  if (absl::IsResourceExhausted(plans.status())) {
    AddLine(text, "tokens of cache", "none; ", plans.status().message());
    return absl::OkStatus();
  }
  RETURN_IF_ERROR(plans.status());
  const MemoryPlan& any = plans->front();
  AddLine(text, "buffers of a pass", Size(Most(*plans, &MemoryPlan::pass_bytes)));
  if (any.slots() > 0) {
    AddLine(text, "sequences", any.info.max_sequences);
    AddLine(text, "fixed state", Size(any.slots() * Most(*plans, &MemoryPlan::slot_stride)));
  }
  AddLine(text, "cache", Size(Most(*plans, &MemoryPlan::cache_bytes)));
  AddLine(text, "tokens of cache", any.info.cache_tokens);
  return absl::OkStatus();
}

// For each size of stage, the fewest stages that fit, up to the size at which one does.
void DescribeSplits(const std::filesystem::path& folder, Backend& backend,
                    const LoadOptions& options, const ModelPlan& whole, size_t memory,
                    std::string& text) {
  for (int ranks = 1; ranks <= kLargestStage; ++ranks) {
    const size_t fewest = whole.weights.bytes / memory / ranks + 1;
    for (size_t stages = fewest; stages * ranks <= kLargestSuggestion; ++stages) {
      const absl::StatusOr<ModelPlan> plan = PlanModel(folder, backend, options, ranks, stages);
      if (!plan.ok()) break;
      const auto plans = DivideMemory(*plan, options.limits, memory);
      if (!plans.ok()) continue;
      AddLine(text, absl::StrCat("fits on ", ranks, " x ", stages), "--tensor-parallel ", ranks,
              " --pipeline-parallel ", stages, ", with ", plans->front().info.cache_tokens,
              " tokens of cache");
      if (stages == 1) return;
      break;
    }
  }
}

}  // namespace

absl::StatusOr<ModelPlan> PlanSplit(const std::filesystem::path& folder, Backend& backend,
                                    const LoadOptions& options, Split split) {
  absl::StatusOr<ModelPlan> plan = PlanModel(folder, backend, options, split.ranks, split.stages);
  if (plan.ok() || split.ranks == 1) return plan;
  RETURN_IF_ERROR(PlanModel(folder, backend, options, 1, split.stages).status());
  std::vector<int> sizes = {1};
  for (int size = 2; size <= kLargestSuggestion; ++size) {
    if (PlanModel(folder, backend, options, size).ok()) sizes.push_back(size);
  }
  return absl::Status(
      plan.status().code(),
      absl::StrCat(plan.status().message(), "; --tensor-parallel may be ", Choices(sizes)));
}

absl::StatusOr<std::string> DescribePlan(const std::filesystem::path& folder, Backend& backend,
                                         const LoadOptions& options, Split split, size_t memory) {
  ASSIGN_OR_RETURN(const ModelPlan plan, PlanSplit(folder, backend, options, split));
  ASSIGN_OR_RETURN(const ModelPlan whole, PlanModel(folder, backend, options, 1));
  const auto slot_bytes = [](const StageShare& stage) { return stage.sizes.slot_bytes; };
  std::string text;
  AddLine(text, "architecture", whole.architecture);
  AddLine(text, "parameters", whole.weights.parameters);
  AddLine(text, "ranks", split.ranks * split.stages);
  if (split.stages > 1) DescribeStages(plan, split.ranks, text);
  AddLine(text, "weights per rank", Size(Most(plan.stages, WeightBytes)));
  AddLine(text, "cache per token", Size(Most(plan.stages, BytesPerToken)));
  AddLine(text, "fixed state per sequence", Size(Most(plan.stages, slot_bytes)));
  AddLine(text, "memory per rank", Size(memory));
  RETURN_IF_ERROR(DescribeMemory(plan, options.limits, memory, text));
  if (!DivideMemory(whole, options.limits, memory).ok()) {
    DescribeSplits(folder, backend, options, whole, memory, text);
  }
  return text;
}

}  // namespace tandem
