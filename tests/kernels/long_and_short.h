#pragma once

#include <numeric>
#include <vector>

#include "tests/kernels/device.h"
#include "tests/kernels/qkv_columns.h"

namespace tandem {

// One decode step of attention for `sequences` that share their keys: the last has `length` of
// them, and the others a few. Returns the outputs.
inline Values DecodeBesideALongSequence(Device& device, const AttentionShape& shape, int sequences,
                                        int length) {
  std::vector<int32_t> pages(length / kPageTokens + 1);
  std::iota(pages.begin(), pages.end(), 0);
  const size_t page_bytes = device->KvBytesPerPage(shape);
  // The low half of each float is zero, so as keys and values in any layout they are finite.
  const Tensor pool = device.Put(RandomValues(pages.size() * page_bytes / sizeof(float), 1), 1);
  std::vector<RowRange> ranges(sequences);
  for (int row = 0; row < sequences; ++row) {
    ranges[row] = {row, 1, row == sequences - 1 ? length - 1 : row % 20, pages};
  }
  const int columns = QkvColumns(shape);
  const Tensor qkv = device.Put(RandomValues(sequences * columns, 2), columns);
  const Tensor out = device.Poisoned(sequences, shape.heads * shape.head_dim);
  device->BeginPass(ranges);
  device->Attend(shape, qkv, {reinterpret_cast<std::byte*>(pool.data), page_bytes}, {}, out);
  device->EndPass();
  return device.Read(out);
}

}  // namespace tandem
