#pragma once

#include "engine/parallel/communicator.h"

namespace tandem {

// The leader of a group whose other ranks do not exist, for planning.
class PlannedGroup : public Communicator {
 public:
  explicit PlannedGroup(int size, int stages = 1) : size_(size), stages_(stages) {}

  int size() const override { return size_; }
  int stage() const override { return stages_ - 1; }
  int stages() const override { return stages_; }

 private:
  int size_;
  int stages_;
};

}  // namespace tandem
