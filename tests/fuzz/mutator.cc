// Random bytes seldom leave JSON whole, so every other mutation swaps one value for an awkward one.

#include <algorithm>
#include <array>
#include <cstdint>
#include <random>
#include <string>
#include <string_view>
#include <vector>

extern "C" size_t LLVMFuzzerMutate(uint8_t* data, size_t size, size_t max_size);

namespace {

// clang-format off
constexpr auto kValues = std::to_array<std::string_view>({
    "0", "1", "2", "3", "-1", "7", "64", "255", "65536", "16777216",
    "2147483647", "2147483648", "-2147483649",
    "9223372036854775807", "-9223372036854775808", "18446744073709551615",
    "1.0", "0.5", "1e-45", "1e38", "1e308",
    "null", "true", "false", R"("")", R"("\u0000")", "[]", "[0]", "[[]]", "{}"});
// clang-format on

// The numbers, words and strings that follow a colon, a comma or an opening bracket.
std::vector<std::string_view> Values(std::string_view text) {
  std::vector<std::string_view> values;
  for (size_t at = 0; (at = text.find_first_of(":,[(", at)) != std::string_view::npos;) {
    at = text.find_first_not_of(" \n", at + 1);
    if (at == std::string_view::npos) break;
    const bool quoted = text[at] == '"';
    const size_t end = text.find_first_of(quoted ? "\"" : ",[]{}() \n", at + quoted);
    if (end == std::string_view::npos) break;
    const size_t size = end + quoted - at;
    if (size > 0 && !text.substr(at + size).starts_with(':'))
      values.push_back(text.substr(at, size));
    at += size;
  }
  return values;
}

}  // namespace

extern "C" size_t LLVMFuzzerCustomMutator(uint8_t* data, size_t size, size_t max_size,
                                          unsigned seed) {
  std::mt19937 random(seed);
  if (random() % 2 == 0) return LLVMFuzzerMutate(data, size, max_size);
  std::string text(data, data + size);
  const std::vector<std::string_view> values = Values(text);
  if (values.empty()) return LLVMFuzzerMutate(data, size, max_size);
  const std::string_view value = values[random() % values.size()];
  text.replace(value.data() - text.data(), value.size(), kValues[random() % kValues.size()]);
  text.resize(std::min(text.size(), max_size));
  std::ranges::copy(text, data);
  return text.size();
}
