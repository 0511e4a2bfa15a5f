#pragma once

#include <chrono>

#include "absl/log/log.h"
#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "proto/load_result.h"

namespace tandem {

// The last attempt to load an adapter or a set of weights.
class LoadAttempt {
 public:
  LoadAttempt(const v1::ModelVersion& asked, const absl::StatusOr<v1::ModelVersion>& loaded)
      : result_(ToLoadResult(asked, loaded)) {
    LOG_IF(WARNING, !loaded.ok()) << "cannot load " << absl::CHexEscape(asked.path()) << ": "
                                  << absl::CHexEscape(loaded.status().message());
  }

  const v1::LoadResult& result() const { return result_; }
  bool ok() const { return result_.code() == 0; }

  // Files that other replicas have loaded, and whose hash is therefore known, may yet appear on
  // this machine. So those are tried again after a while.
  bool ShouldRepeat(const v1::ModelVersion& wanted) const {
    if (wanted.hash().empty()) return false;
    if (ok()) return result_.version().hash() != wanted.hash();
    return std::chrono::steady_clock::now() - time_ > kPause;
  }

 private:
  static constexpr std::chrono::seconds kPause{5};

  v1::LoadResult result_;
  std::chrono::steady_clock::time_point time_ = std::chrono::steady_clock::now();
};

// Fails if the files of `wanted` have been replaced since its hash was taken.
inline absl::Status CheckHashIsWanted(const v1::ModelVersion& wanted, const std::string& hash) {
  if (wanted.hash().empty() || wanted.hash() == hash) return absl::OkStatus();
  return absl::AbortedError(absl::StrCat("the files in ", wanted.path(), " have the hash ", hash,
                                         ", not ", wanted.hash(),
                                         "; write each version to a folder of its own"));
}

}  // namespace tandem
