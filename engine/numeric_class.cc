#include "engine/numeric_class.h"

#include "absl/strings/str_format.h"

namespace tandem {

std::string NameNumericClass(const Backend& backend, const std::set<DType>& matrix_types,
                             bool fp8_cache, absl::crc32c_t probe) {
  std::string name = backend.numeric_class() + (fp8_cache ? "-cache_fp8" : "") + "-weights";
  const int version = name.starts_with("cuda") ? kCudaArithmeticVersion : kCpuArithmeticVersion;
  for (const DType type : matrix_types) absl::StrAppendFormat(&name, "_%s", NameOf(type));
  absl::StrAppendFormat(&name, "-math_%d-probe_%08x", version, static_cast<uint32_t>(probe));
  return name;
}

}  // namespace tandem
