#pragma once

#include <functional>
#include <string_view>

#include "kernels/tensor.h"

namespace tandem {

// Is shown a drafter's intermediate arrays as they are computed, in the backend's memory. A wrong
// drafter gives the right text too, so only these can prove it. docs/speculation.md names them.
class DraftCapture {
 public:
  using Observer = std::function<void(std::string_view name, Tensor values)>;

  DraftCapture() = default;
  explicit DraftCapture(Observer observer) : observer_(std::move(observer)) {}

  bool active() const { return observer_ != nullptr; }

  void operator()(std::string_view name, Tensor values) const {
    if (observer_) observer_(name, values);
  }

 private:
  Observer observer_;
};

}  // namespace tandem
