#include "engine/numeric_class.h"

#include "absl/strings/str_format.h"

namespace tandem {
namespace {

const char* TypeName(DType type) {
  switch (type) {
    case DType::kFloat32:
      return "f32";
    case DType::kFloat16:
      return "f16";
    case DType::kBFloat16:
      return "bf16";
    case DType::kFloat8:
      return "fp8";
    case DType::kMxFloat4:
      return "mxfp4";
    case DType::kInt8:
      return "int8";
  }
  return "";
}

}  // namespace

std::string NameNumericClass(const Backend& backend, const std::set<DType>& matrix_types,
                             absl::crc32c_t probe) {
  std::string name = backend.numeric_class() + "-weights";
  for (const DType type : matrix_types) absl::StrAppendFormat(&name, "_%s", TypeName(type));
  absl::StrAppendFormat(&name, "-math_%d-probe_%08x", kArithmeticVersion,
                        static_cast<uint32_t>(probe));
  return name;
}

}  // namespace tandem
