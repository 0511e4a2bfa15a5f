#include "worker/scheduler/expert_log.h"

#include <algorithm>
#include <utility>

#include "absl/log/check.h"

namespace tandem {

ExpertLog::ExpertLog(ExpertLayout layout, int first_position)
    : layout_(std::move(layout)), first_position_(first_position) {}

void ExpertLog::Record(int position, std::span<const float> rows) {
  const size_t columns = layout_.columns();
  const size_t unwanted = std::max(0, first_position_ - position) * columns;
  if (unwanted >= rows.size()) return;
  const size_t kept = std::max(0, position - first_position_) * columns;
  CHECK_LE(kept, ids_.size());
  ids_.resize(kept);
  for (const float id : rows.subspan(unwanted)) ids_.push_back(static_cast<uint16_t>(id));
}

void ExpertLog::Take(int end, v1::ChosenExperts& wire) {
  wire.set_first_position(first_position_);
  wire.set_layers(layout_.layers);
  wire.set_experts_per_token(layout_.chosen);
  wire.set_experts(layout_.experts);
  const size_t positions = std::max(0, end - first_position_);
  CHECK_LE(positions * layout_.columns(), ids_.size());
  wire.mutable_ids()->resize(positions * layout_.layers * layout_.chosen, 0);
  auto next = ids_.begin();
  for (size_t position = 0; position < positions; ++position) {
    for (const int layer : layout_.routed_layers) {
      const size_t place = (position * layout_.layers + layer) * layout_.chosen;
      std::copy_n(next, layout_.chosen, wire.mutable_ids()->begin() + place);
      next += layout_.chosen;
    }
  }
  ids_ = std::vector<uint16_t>(next, ids_.end());  // This also frees a prompt's memory.
  first_position_ += positions;
}

}  // namespace tandem
