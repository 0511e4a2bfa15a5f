#include "engine/checkpoint/quantized_columns.h"

#include <array>
#include <cstring>

#include "absl/status/status_macros.h"
#include "engine/checkpoint/stored_scales.h"

namespace tandem {
namespace {

// The nibble of an AWQ word that holds each of its eight rows.
constexpr std::array kAwqNibbles = {0, 4, 1, 5, 2, 6, 3, 7};

template <class T>
absl::Status ReadWholeTensor(const StoredTensor& tensor, std::vector<T>& values) {
  values.resize(tensor.bytes / sizeof(T));
  return tensor.Read(0, std::as_writable_bytes(std::span(values)));
}

// Columns [first, first + count) of `words`, which is [any, width], one after the other.
std::vector<uint32_t> TakeColumns(std::span<const uint32_t> words, size_t width, size_t first,
                                  size_t count) {
  const size_t height = words.size() / width;
  std::vector<uint32_t> columns(count * height);
  for (size_t row = 0; row < height; ++row) {
    for (size_t i = 0; i < count; ++i) columns[i * height + row] = words[row * width + first + i];
  }
  return columns;
}

}  // namespace

// For a matrix of N rows, K columns and G groups, where a word holds P codes:
//
//   codes   AWQ: [K, N / P]; GPTQ: [K / P, N]
//   zeros   [G, N / P]
//   scales  [G, N]
struct QuantizedColumns::Module {
  bool awq() const { return scheme.packing == QuantScheme::Packing::kAwq; }
  int codes_per_word() const { return 32 / scheme.bits; }
  int64_t groups() const { return GroupCount(shape.columns, scheme.group_columns); }

  // Picks a row's code from a word that is packed along the rows.
  int CodeOfRow(uint32_t word, int row) const {
    const int place = awq() ? kAwqNibbles[row % 8] : row % codes_per_word();
    return word >> place * scheme.bits & ((1U << scheme.bits) - 1);
  }

  std::string name;
  QuantScheme scheme;
  MatrixShape shape;
  int64_t rows;  // Of the whole matrix.
  const StoredTensor* codes;
  const StoredTensor* zeros;
  StoredScales scales;
  const StoredTensor* group_of_column = nullptr;  // GPTQ's g_idx, if it is stored.
};

absl::StatusOr<StoredRows> QuantizedColumns::Open(const QuantScheme& scheme,
                                                  const TensorWindow& window) {
  Module module = {.name = std::string(ModuleOf(window.name)), .scheme = scheme};
  ASSIGN_OR_RETURN(module.shape, scheme.ShapeOf(window));
  const int64_t rows = module.rows = window.extents[0];
  const int64_t columns = window.columns.count;
  const int64_t row_words = GroupCount(rows, module.codes_per_word());
  const StoredTypes words = {{"I32", 4}};
  const Extents codes =
      module.awq() ? Extents{columns, row_words} : Extents{columns / module.codes_per_word(), rows};
  ASSIGN_OR_RETURN(module.codes, finder_.Find(module.name + ".qweight", codes, words));
  ASSIGN_OR_RETURN(module.zeros,
                   finder_.Find(module.name + ".qzeros", {module.groups(), row_words}, words));
  module.scales = {&finder_, module.name + ".scales"};
  ASSIGN_OR_RETURN(module.scales.tensor,
                   finder_.Find(module.scales.name, {module.groups(), rows}, FloatTypes()));
  if (const std::string name = module.name + ".g_idx"; finder_.Has(name)) {
    ASSIGN_OR_RETURN(module.group_of_column, finder_.Find(name, {columns}, words));
  }
  ASSIGN_OR_RETURN(module.shape, scheme.ShapeOf(window, ScaleTypeOf(*module.scales.tensor)));
  return StoredRows{module.shape,
                    [this, module, top = window.first_row](int first, std::span<std::byte> out) {
                      return Read(module, top + first, out);
                    }};
}

absl::Status QuantizedColumns::Load(const Module& module) {
  if (loaded_ == module.name) return absl::OkStatus();
  loaded_.clear();
  const QuantScheme& scheme = module.scheme;
  std::vector<int32_t> groups;
  if (module.group_of_column != nullptr) {
    RETURN_IF_ERROR(ReadWholeTensor(*module.group_of_column, groups));
  }
  for (int column = 0; column < groups.size(); ++column) {
    if (groups[column] != (scheme.group_columns == 0 ? 0 : column / scheme.group_columns)) {
      return finder_.Refuse(module.name + ".g_idx", " reorders the groups, which is not supported");
    }
  }
  RETURN_IF_ERROR(ReadWholeTensor(*module.codes, codes_));
  RETURN_IF_ERROR(ReadWholeTensor(*module.zeros, zeros_));
  RETURN_IF_ERROR(ReadWholeTensor(*module.scales.tensor, scales_));
  if (scheme.zeros_less_one) {
    // The ones were taken from whole words, so a zero point of 0 has borrowed from its neighbour.
    for (uint32_t& word : zeros_) word += scheme.bits == 4 ? 0x11111111 : 0x01010101;
  }
  loaded_ = module.name;
  return absl::OkStatus();
}

absl::Status QuantizedColumns::Read(const Module& module, int first_row, std::span<std::byte> out) {
  RETURN_IF_ERROR(Load(module));
  const MatrixShape& shape = module.shape;
  const int end_row = first_row + out.size() / shape.row_bytes();
  const int rows_per_word = module.awq() ? 8 : 1;  // In the codes.
  const size_t width = GroupCount(module.rows, rows_per_word);
  const size_t height = codes_.size() / width;
  const int first_word = first_row / rows_per_word;
  const std::vector<uint32_t> words =
      TakeColumns(codes_, width, first_word, GroupCount(end_row, rows_per_word) - first_word);

  const size_t zero_words = zeros_.size() / module.groups();
  const size_t scale_size = SizeOf(shape.scale_type);
  std::vector<uint8_t> codes(2 * HighPlaneStart(shape.columns));
  std::vector<std::byte> scales(module.groups() * scale_size);
  for (int number = first_row; number < end_row; ++number) {
    std::byte* row = &out[(number - first_row) * shape.row_bytes()];
    const uint32_t* own = &words[(number / rows_per_word - first_word) * height];
    if (module.awq()) {
      const int shift = 4 * kAwqNibbles[number % 8];
      for (size_t i = 0; i < height; ++i) codes[i] = own[i] >> shift & 15;
      PackCodes(shape, codes.data(), row);
    } else {
      std::memcpy(row, own, height * sizeof(*own));
      ReorderPackedCodes(module.scheme.bits, {row, height * sizeof(*own)});
    }

    const auto zero_of = [&](int group) {
      return module.CodeOfRow(zeros_[group * zero_words + number / module.codes_per_word()],
                              number);
    };
    const int middle = TraitsOf(shape.type).zero_code;
    for (int group = 0; group < module.groups(); ++group) {
      std::memcpy(&scales[group * scale_size],
                  &scales_[(group * module.rows + number) * scale_size], scale_size);
      if (module.scheme.has_zero_points || zero_of(group) == middle) continue;
      return finder_.Refuse(module.name + ".qzeros", " stands for ", zero_of(group),
                            "; config.json's sym implies ", middle);
    }
    RETURN_IF_ERROR(module.scales.Write(module.scheme, shape, scales.data(), row));
    if (module.scheme.has_zero_points) WriteZeroPoints(module.scheme, shape, zero_of, row);
  }
  return absl::OkStatus();
}

}  // namespace tandem
