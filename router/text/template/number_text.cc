#include "router/text/template/number_text.h"

#include <algorithm>
#include <cmath>
#include <cstdlib>

namespace tandem::jinja {

std::string Digits(Int integer, int base) {
  std::string digits;
  for (Int rest = integer; rest != 0 || digits.empty(); rest /= base) {
    digits += "0123456789abcdef"[std::abs(static_cast<int>(rest % base))];
  }
  if (integer < 0) digits += '-';
  std::ranges::reverse(digits);
  return digits;
}

std::string FloatRepr(double number) {
  if (std::isnan(number)) return "nan";
  const double size = std::abs(number);
  if (size != 0 && (size < 1e-4 || size >= 1e16)) {
    return FloatChars(number, std::chars_format::scientific);
  }
  const std::string digits = FloatChars(number, std::chars_format::fixed);
  return digits.find('.') == kNowhere ? digits + ".0" : digits;
}

}  // namespace tandem::jinja
