#pragma once

#include <string>
#include <string_view>

namespace tandem {

// Rewrites the arguments of one of Gemma 4's calls as JSON, as they come. Its keys are bare, and
// its strings stand between two marks and have no escapes:
//
//   {city:<|"|>Oslo<|"|>,days:[1,2]}   becomes   {"city": "Oslo", "days": [1, 2]}
//
// Keys between marks, and JSON's own strings, are read too.
class GemmaArguments {
 public:
  enum class Progress {
    kGoesOn,
    kWaits,   // Nothing was taken, since `rest` may be the start of a mark.
    kClosed,  // The object has ended.
    kBroken,  // Nothing was taken, since `rest` cannot go on with the object.
  };

  // Takes from `rest`, which is not empty, and appends to `json`. The first byte must be a {.
  Progress Step(std::string_view& rest, std::string& json);

 private:
  enum class State { kBetween, kBareKey, kScalar, kMarkedString, kJsonString };

  Progress StepBetween(std::string_view& rest, std::string& json);
  void EndScalar(std::string& json);

  State state_ = State::kBetween;
  std::string open_;  // The brackets that have not been closed, outermost first.
  bool expects_key_ = false;
  bool escaped_ = false;  // In a JSON string, after a backslash.
  std::string scalar_;    // A value without marks or brackets, so far.
};

}  // namespace tandem
