#pragma once

// A LoadResult of worker.proto, from and to a status.

#include "absl/status/statusor.h"
#include "tandem/v1/worker.pb.h"

namespace tandem {

inline v1::LoadResult ToLoadResult(const v1::ModelVersion& asked,
                                   const absl::StatusOr<v1::ModelVersion>& loaded) {
  v1::LoadResult result;
  *result.mutable_version() = loaded.ok() ? *loaded : asked;
  result.set_code(loaded.status().raw_code());
  result.set_message(loaded.status().message());
  return result;
}

inline absl::Status StatusOfLoad(const v1::LoadResult& result) {
  return {static_cast<absl::StatusCode>(result.code()), result.message()};
}

}  // namespace tandem
