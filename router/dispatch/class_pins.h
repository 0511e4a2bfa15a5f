#pragma once

#include <string>

#include "absl/container/flat_hash_map.h"
#include "router/request/inference.h"

namespace tandem {

// Keeps all calls of a request in one numeric class, and on one set of weights. Their ClassPin is
// set when the first of them is placed, so that the others follow, and becomes final with the first
// row. If they all lose their replicas before that row, the pin is cleared, and any class will do
// again. One thread at a time.
class ClassPins {
 public:
  void OnPlaced(ClassPin& pin, const std::string& fingerprint) {
    if (pin.fingerprint.empty()) placed_calls_[&pin] = 0;
    if (const auto found = placed_calls_.find(&pin); found != placed_calls_.end()) ++found->second;
    pin.fingerprint = fingerprint;  // It differs only for a request that allows another class.
  }

  void OnDetached(ClassPin& pin) {
    const auto found = placed_calls_.find(&pin);
    if (found == placed_calls_.end() || --found->second > 0) return;
    placed_calls_.erase(found);
    pin.fingerprint.clear();
    pin.weights = nullptr;
  }

  void MakeFinal(const ClassPin& pin) { placed_calls_.erase(&pin); }

 private:
  // For each pin that is set but not final, how many of its calls have a replica.
  absl::flat_hash_map<const ClassPin*, int> placed_calls_;
};

}  // namespace tandem
