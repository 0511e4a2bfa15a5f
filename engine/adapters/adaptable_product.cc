#include "engine/adapters/adaptable_product.h"

#include <map>
#include <set>
#include <string_view>

#include "absl/log/check.h"
#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "engine/adapters/lora_adapter.h"
#include "engine/checkpoint/module_names.h"

namespace tandem {
namespace {

absl::StatusOr<LowRankUpdate> FitModule(const LoraModule& module, std::span<const Slice> rows,
                                        int columns, int first_row) {
  if (module.inputs() != columns || module.outputs() != rows[0].whole) {
    return absl::InvalidArgumentError(
        absl::StrCat("the adapter's ", module.name, " has ", module.inputs(), " inputs and ",
                     module.outputs(), " outputs, but this model's has ", columns, " and ",
                     rows[0].whole, "; the adapter is for another base"));
  }
  LowRankUpdate update = {
      .first_row = first_row, .rank = module.rank, .scale = module.scale, .a = module.a};
  for (const Slice& slice : rows) {
    for (size_t row = slice.first; row < slice.first + slice.count; ++row) {
      update.b_rows.push_back(&module.b[row * module.rank]);
    }
  }
  return update;
}

}  // namespace

AdaptableProduct AdaptableProduct::Of(std::span<const Part> parts, int columns) {
  AdaptableProduct product = {.columns = columns};
  for (const Part& part : parts) {
    const std::string_view module = WithoutWrappers(part.name);
    if (product.sources.empty() || product.sources.back().module != module) {
      product.sources.push_back({std::string(module)});
    }
    product.sources.back().rows.push_back(part.rows);
  }
  CHECK_LE(product.sources.size(), kMaxUpdates);
  return product;
}

absl::StatusOr<AdapterUpdates> FitAdapter(const LoraAdapter& adapter,
                                          std::span<const AdaptableProduct> products) {
  std::map<std::string_view, const LoraModule*> modules;
  for (const LoraModule& module : adapter.modules) {
    if (!modules.emplace(WithoutWrappers(module.name), &module).second) {
      return absl::InvalidArgumentError(
          absl::StrCat("the adapter has ", module.name, " twice, under two prefixes"));
    }
  }
  std::set<const LoraModule*> used;
  AdapterUpdates updates;
  for (const AdaptableProduct& product : products) {
    std::vector<LowRankUpdate>& own = updates.emplace_back();
    int first_row = 0;
    for (const AdaptableProduct::Source& source : product.sources) {
      if (const auto found = modules.find(source.module); found != modules.end()) {
        ASSIGN_OR_RETURN(own.emplace_back(),
                         FitModule(*found->second, source.rows, product.columns, first_row));
        used.insert(found->second);
      }
      for (const Slice& slice : source.rows) first_row += slice.count;
    }
    if (!product.held) own.clear();
  }
  for (const LoraModule& module : adapter.modules) {
    if (used.contains(&module)) continue;
    return absl::InvalidArgumentError(absl::StrCat(
        "the adapter's ", module.name,
        " is not a projection of attention or of a dense MLP in this model; check the adapter's "
        "base, or merge the adapter into it instead"));
  }
  return updates;
}

}  // namespace tandem
