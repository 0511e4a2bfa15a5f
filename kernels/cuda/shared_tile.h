#pragma once

#include "kernels/cuda/device.h"

namespace tandem::cuda {

// Rows of bfloat16 values in shared memory, in the layout that wgmma calls the 128-byte swizzle.
// Each 64 columns form a block of their own, and in it the 16-byte pieces of row r are in the order
// piece ^ (r % 8). So the same piece of eight rows, as LoadMatrices reads them, meets every bank.
template <int kRows, int kColumns>
struct SharedTile {
  static constexpr int kBlockColumns = 64;
  static constexpr int kBytes = kRows * Max(kColumns, kBlockColumns) * sizeof(Half);

  // In bytes. `column` is a multiple of 8.
  TANDEM_HOST_DEVICE static constexpr int Offset(unsigned row, unsigned column) {
    const unsigned piece = (column % kBlockColumns / 8) ^ (row % 8);
    return ((column / kBlockColumns * kRows + row) * kBlockColumns + piece * 8) * sizeof(Half);
  }
  TANDEM_DEVICE Words* At(int row, int column) const {
    return reinterpret_cast<Words*>(data + Offset(row, column));
  }

  // At(row + more_rows, column + more_columns), for constant steps. They must leave row % 8 as it
  // is, and share no bit with `column`. Written so, a lane's many addresses take four registers.
  TANDEM_DEVICE Words* At(int row, int column, int more_rows, int more_columns) const {
    const int within_block = more_columns % kBlockColumns;
    const int swizzled = Offset(row, column) ^ Offset(0, within_block);
    return reinterpret_cast<Words*>(data + swizzled +
                                    Offset(more_rows, more_columns - within_block));
  }

  std::byte* data;
};

}  // namespace tandem::cuda
