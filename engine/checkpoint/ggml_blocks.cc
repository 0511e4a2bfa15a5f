#include "engine/checkpoint/ggml_blocks.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/log/check.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "kernels/formats/codes.h"

namespace tandem {
namespace {

// Takes the parts of one row's blocks, each kind in the order of the columns.
class GgmlRowWriter {
 public:
  GgmlRowWriter(const MatrixShape& shape, uint8_t* codes, std::byte* row) : codes_(codes) {
    for (int i = 0; i < kFactorCount; ++i) factors_[i] = row + shape.factor_start(i);
  }

  // Room for the next codes, one to a byte.
  uint8_t* Codes(int count) { return std::exchange(codes_, codes_ + count); }

  void Byte(RowFactor factor, int value) { *factors_[factor]++ = static_cast<std::byte>(value); }

  void Half(RowFactor factor, const uint8_t* half, bool negated = false) {
    constexpr int kExponent = 0x7C;  // Of the high byte.
    finite_ &= (half[1] & kExponent) != kExponent;
    Byte(factor, half[0]);
    Byte(factor, negated ? half[1] ^ 0x80 : half[1]);
  }

  bool finite() const { return finite_; }

 private:
  uint8_t* codes_;
  std::array<std::byte*, kFactorCount> factors_;
  bool finite_ = true;
};

// The low nibbles of kBytes bytes are the first kBytes codes, and the high nibbles the next.
template <int kBytes>
void SplitNibbles(const uint8_t* __restrict bytes, uint8_t* __restrict codes) {
  for (int i = 0; i < kBytes; ++i) {
    codes[i] = bytes[i] & 15;
    codes[kBytes + i] = bytes[i] >> 4;
  }
}

// Gives each of 32 codes its bits above the fourth, from the same place of a byte of its own.
void AddHighBits(const uint8_t* __restrict bytes, int shift, int mask, uint8_t* __restrict codes) {
  for (int i = 0; i < 32; ++i) codes[i] |= (bytes[i] >> shift & mask) << 4;
}

// Q8_0: the scale, and 32 signed bytes.
void ReadByteBlock(const uint8_t* __restrict block, GgmlRowWriter& row) {
  row.Half(kGroupScale, block);
  uint8_t* __restrict codes = row.Codes(32);
  for (int i = 0; i < 32; ++i) codes[i] = block[2 + i] ^ 0x80;
}

// 32 weights: the scale, perhaps a minimum, perhaps a word of fifth bits, and the nibbles.
template <bool kHasMin, bool kHasFifthBits>
void ReadNibbleBlock(const uint8_t* block, GgmlRowWriter& row) {
  row.Half(kGroupScale, block);
  if (kHasMin) row.Half(kGroupOffset, block + 2);
  const uint8_t* fifth_bits = block + (kHasMin ? 4 : 2);
  uint8_t* codes = row.Codes(32);
  SplitNibbles<16>(fifth_bits + (kHasFifthBits ? 4 : 0), codes);
  for (int i = 0; kHasFifthBits && i < 32; ++i) codes[i] |= (fifth_bits[i / 8] >> i % 8 & 1) << 4;
}

// Q4_K and Q5_K: the block's two factors, 12 bytes with six bits for each group's scale and
// minimum, perhaps 32 bytes of fifth bits, and the nibbles. A minimum is subtracted.
template <bool kHasFifthBits>
void ReadMinBlock(const uint8_t* block, GgmlRowWriter& row) {
  row.Half(kBlockScale, block);
  row.Half(kBlockOffset, block + 2, /*negated=*/true);
  const uint8_t* six = block + 4;
  for (int group = 0; group < 4; ++group) {
    row.Byte(kGroupScale, six[group] & 63);
    row.Byte(kGroupOffset, six[group + 4] & 63);
  }
  for (int group = 4; group < 8; ++group) {
    row.Byte(kGroupScale, (six[group + 4] & 15) | six[group - 4] >> 6 << 4);
    row.Byte(kGroupOffset, six[group + 4] >> 4 | six[group] >> 6 << 4);
  }
  const uint8_t* fifth_bits = block + 16;
  const uint8_t* nibbles = fifth_bits + (kHasFifthBits ? 32 : 0);
  uint8_t* codes = row.Codes(256);
  for (int pair = 0; pair < 4; ++pair) SplitNibbles<32>(nibbles + 32 * pair, codes + 64 * pair);
  for (int group = 0; kHasFifthBits && group < 8; ++group) {
    AddHighBits(fifth_bits, group, 1, codes + 32 * group);
  }
}

// Q6_K: 128 bytes of nibbles, 64 of high bits, 16 signed scales, and the block's scale.
void ReadSixBitBlock(const uint8_t* block, GgmlRowWriter& row) {
  for (int half = 0; half < 2; ++half) {
    uint8_t* codes = row.Codes(128);
    SplitNibbles<64>(block + 64 * half, codes);
    for (int run = 0; run < 4; ++run) {
      AddHighBits(block + 128 + 32 * half, 2 * run, 3, codes + 32 * run);
    }
  }
  for (int group = 0; group < 16; ++group) row.Byte(kGroupScale, block[192 + group]);
  row.Half(kBlockScale, block + 208);
}

// IQ4_XS: the block's scale, the high two and the low four bits of eight scales, and the nibbles.
void ReadTableBlock(const uint8_t* block, GgmlRowWriter& row) {
  row.Half(kBlockScale, block);
  for (int group = 0; group < 8; ++group) {
    const int high = block[2 + group / 4] >> group % 4 * 2 & 3;
    const int low = block[4 + group / 2] >> group % 2 * 4 & 15;
    row.Byte(kGroupScale, (high << 4 | low) - 32);
    SplitNibbles<16>(block + 8 + 16 * group, row.Codes(32));
  }
}

struct GgmlFormat {
  uint32_t id;
  std::string_view name;
  DType type;
  int block_columns;
  int block_bytes;
  void (*read_block)(const uint8_t* block, GgmlRowWriter& row) = nullptr;  // Null copies.
};

constexpr auto kGgmlFormats = std::to_array<GgmlFormat>({
    {0, "F32", DType::kFloat32, 1, 4},
    {1, "F16", DType::kFloat16, 1, 2},
    {30, "BF16", DType::kBFloat16, 1, 2},
    {8, "Q8_0", DType::kInt8, 32, 34, ReadByteBlock},
    {2, "Q4_0", DType::kInt4, 32, 18, ReadNibbleBlock<false, false>},
    {3, "Q4_1", DType::kInt4Min, 32, 20, ReadNibbleBlock<true, false>},
    {6, "Q5_0", DType::kInt5, 32, 22, ReadNibbleBlock<false, true>},
    {7, "Q5_1", DType::kInt5Min, 32, 24, ReadNibbleBlock<true, true>},
    {12, "Q4_K", DType::kInt4K, 256, 144, ReadMinBlock<false>},
    {13, "Q5_K", DType::kInt5K, 256, 176, ReadMinBlock<true>},
    {14, "Q6_K", DType::kInt6K, 256, 210, ReadSixBitBlock},
    {20, "IQ4_NL", DType::kTable4, 32, 18, ReadNibbleBlock<false, false>},
    {23, "IQ4_XS", DType::kTable4K, 256, 136, ReadTableBlock},
});

constexpr auto kOtherGgmlTypes = std::to_array<std::pair<uint32_t, std::string_view>>({
    {9, "Q8_1"},     {10, "Q2_K"},  {11, "Q3_K"},  {15, "Q8_K"},  {16, "IQ2_XXS"}, {17, "IQ2_XS"},
    {18, "IQ3_XXS"}, {19, "IQ1_S"}, {21, "IQ3_S"}, {22, "IQ2_S"}, {24, "I8"},      {25, "I16"},
    {26, "I32"},     {27, "I64"},   {28, "F64"},   {29, "IQ1_M"}, {34, "TQ1_0"},   {35, "TQ2_0"},
    {39, "MXFP4"},   {40, "NVFP4"}, {41, "Q1_0"},
});

// Null if it is not supported.
const GgmlFormat* FindGgmlFormat(uint32_t type) {
  const auto* found = std::ranges::find(kGgmlFormats, type, &GgmlFormat::id);
  return found == kGgmlFormats.end() ? nullptr : found;
}

}  // namespace

std::string GgmlTypeName(uint32_t type) {
  if (const GgmlFormat* format = FindGgmlFormat(type)) return std::string(format->name);
  for (const auto& [id, name] : kOtherGgmlTypes) {
    if (id == type) return std::string(name);
  }
  return absl::StrCat("type ", type);
}

absl::StatusOr<GgmlRows> GgmlRows::Of(uint32_t type, int columns) {
  const GgmlFormat* format = FindGgmlFormat(type);
  if (format == nullptr) {
    const auto name_of = [](std::string* out, const GgmlFormat& one) { out->append(one.name); };
    return absl::InvalidArgumentError(absl::StrCat("is ", GgmlTypeName(type),
                                                   "; the supported types are ",
                                                   absl::StrJoin(kGgmlFormats, ", ", name_of)));
  }
  if (columns <= 0 || columns % format->block_columns != 0) {
    return absl::InvalidArgumentError(absl::StrCat("has ", columns, " columns; ", format->name,
                                                   " needs a positive multiple of ",
                                                   format->block_columns));
  }
  const MatrixShape shape = {.columns = columns,
                             .type = format->type,
                             .scale_columns = TraitsOf(format->type).least_group,
                             .scale_type = ScaleType::kFloat16};
  return GgmlRows(type, shape,
                  static_cast<size_t>(columns / format->block_columns) * format->block_bytes);
}

absl::Status GgmlRows::Convert(std::span<const std::byte> stored, std::span<std::byte> out) const {
  const GgmlFormat& format = *FindGgmlFormat(type_);
  const size_t rows = stored.size() / stored_row_bytes_;
  const size_t row_bytes = shape_.row_bytes();
  CHECK_EQ(out.size(), rows * row_bytes);
  if (format.read_block == nullptr) {
    std::ranges::copy(stored.first(out.size()), out.begin());
    return absl::OkStatus();
  }
  std::vector<uint8_t> codes(shape_.columns);
  for (size_t row = 0; row < rows; ++row) {
    const auto* blocks = reinterpret_cast<const uint8_t*>(&stored[row * stored_row_bytes_]);
    GgmlRowWriter writer(shape_, codes.data(), &out[row * row_bytes]);
    for (size_t at = 0; at < stored_row_bytes_; at += format.block_bytes) {
      format.read_block(blocks + at, writer);
    }
    if (!writer.finite()) return absl::InvalidArgumentError("has a scale that is not finite");
    PackCodes(shape_, codes.data(), &out[row * row_bytes]);
  }
  return absl::OkStatus();
}

}  // namespace tandem
