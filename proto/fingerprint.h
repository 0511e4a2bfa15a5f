#pragma once

// The part of a fingerprint that names an adapter. The rest names a numeric class.

#include <string>
#include <string_view>

#include "absl/strings/str_cat.h"

namespace tandem {

inline constexpr int kHashDigitsInFingerprint = 16;
inline constexpr std::string_view kAdapterInFingerprint = "-adapter_";

// An empty `adapter_hash` is the base model's.
inline std::string FingerprintWithAdapter(std::string_view numeric_class,
                                          std::string_view adapter_hash) {
  if (adapter_hash.empty()) return std::string(numeric_class);
  return absl::StrCat(numeric_class, kAdapterInFingerprint,
                      adapter_hash.substr(0, kHashDigitsInFingerprint));
}

inline std::string_view FingerprintWithoutAdapter(std::string_view fingerprint) {
  return fingerprint.substr(0, fingerprint.find(kAdapterInFingerprint));
}

}  // namespace tandem
