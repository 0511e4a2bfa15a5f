#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "engine/engine_info.h"
#include "tandem/v1/worker.pb.h"

namespace tandem {

// The experts that one sequence's positions have chosen, from their pass until a row takes them to
// the router.
class ExpertLog {
 public:
  // Positions before `first_position` are not kept.
  ExpertLog(ExpertLayout layout, int first_position);

  // The first position that has not been taken.
  int first_position() const { return first_position_; }

  // Keeps a chunk's rows of StepOutputs::experts, the first of which is at `position`. They replace
  // all that was kept from there on, which was for the wrong tokens of a draft.
  void Record(int position, std::span<const float> rows);
  // Moves the positions before `end`, which must have been recorded, to `wire`.
  void Take(int end, v1::ChosenExperts& wire);

 private:
  ExpertLayout layout_;
  int first_position_;
  std::vector<uint16_t> ids_;  // [positions from first_position_ on, layout_.columns()]
};

}  // namespace tandem
