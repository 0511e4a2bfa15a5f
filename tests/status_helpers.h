#pragma once

#include <string>
#include <utility>

#include "absl/log/check.h"
#include "absl/status/statusor.h"

namespace tandem {

inline absl::Status StatusOf(const absl::Status& status) { return status; }

template <class T>
absl::Status StatusOf(const absl::StatusOr<T>& result) {
  return result.status();
}

template <class T>
T Must(absl::StatusOr<T> result) {
  CHECK_OK(result.status());
  return *std::move(result);
}

// The message of a failure; empty for a success.
template <class Result>
std::string ErrorOf(const Result& result) {
  return std::string(StatusOf(result).message());
}

}  // namespace tandem
