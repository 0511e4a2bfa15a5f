#pragma once

#include <string>

#include "absl/container/flat_hash_map.h"
#include "router/request/inference.h"

namespace tandem {

// Sets the requests' ClassPins. A pin is set when the first of its calls is placed, so that the
// others follow. It becomes final with the first row; if they all lose their replicas before that,
// nothing binds the request, and it is free again. One thread at a time.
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
  }

  void MakeFinal(const ClassPin& pin) { placed_calls_.erase(&pin); }

 private:
  absl::flat_hash_map<const ClassPin*, int> placed_calls_;  // Of the pins that are not final.
};

}  // namespace tandem
