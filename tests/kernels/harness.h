#pragma once

// The fixture of every operation's test. Each test program instantiates it for its own backends, so
// one TEST_P(BackendTest, ...) in tests/kernels/ops/ runs on the CPU, in the emulator and on a GPU.

#include <gtest/gtest.h>

#include <functional>
#include <ostream>
#include <string>

#include "tests/kernels/device.h"
#include "tests/kernels/plain_backend.h"

namespace tandem {

inline testing::AssertionResult Near(const Values& actual, const Values& expected,
                                     float tolerance) {
  if (actual.size() != expected.size()) return testing::AssertionFailure() << "sizes differ";
  for (size_t i = 0; i < actual.size(); ++i) {
    if (!(std::abs(actual[i] - expected[i]) <= tolerance * (1 + std::abs(expected[i])))) {
      return testing::AssertionFailure() << "[" << i << "] " << actual[i] << " != " << expected[i];
    }
  }
  return testing::AssertionSuccess();
}

struct Subject {
  std::string name;
  Precision precision;
  // `variant`, from 1 to 3, varies what must not change a bit: the number of threads, or the size
  // of the card that launches are planned for. 4 also gives a GPU so little workspace that work
  // goes in pieces.
  std::function<std::unique_ptr<Backend>(int variant)> open;
  bool slow = false;  // Emulated, so that tests should keep to the smallest telling sizes.
  // Tensor cores see a float32 operand as two bfloat16 parts, which hold 16 of its 24 bits.
  bool split_operands = false;
};

inline void PrintTo(const Subject& subject, std::ostream* out) { *out << subject.name; }

class BackendTest : public testing::TestWithParam<Subject> {
 protected:
  static Precision precision() { return GetParam().precision; }
  static bool slow() { return GetParam().slow; }
  static Device Tested(int variant = 3) { return Device(GetParam().open(variant)); }
  static Device Plain() { return Device(NewPlainBackend()); }
};

}  // namespace tandem
