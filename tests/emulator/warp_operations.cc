#include "tests/emulator/warp_operations.h"

#include <bit>

#include "tests/emulator/tensor_core.h"

namespace tandem::emulator {
namespace {

using Lanes = std::array<Operands*, kLanes>;

uint32_t Half(const uint32_t* words, int element) {
  return words[element / 2] >> (16 * (element % 2)) & 0xFFFF;
}

// "Matrix Fragments for mma.m16n8k16 with floating point type".
void Mma(const Lanes& lanes) {
  TileOperands operands;
  float sums[16][8];
  for (int lane = 0; lane < kLanes; ++lane) {
    const int group = lane >> 2;
    const int thread = lane % 4;
#pragma GCC unroll 8
    for (int i = 0; i < 8; ++i) {
      const int row = i < 2 || (4 <= i && i < 6) ? group : group + 8;
      operands.left[row][thread * 2 + (i & 1) + (i >= 4 ? 8 : 0)] = Half(lanes[lane]->a, i);
      if (i >= 4) continue;
      operands.right[thread * 2 + (i & 1) + (i >= 2 ? 8 : 0)][group] = Half(lanes[lane]->b, i);
      sums[group + (i >= 2 ? 8 : 0)][thread * 2 + (i & 1)] =
          std::bit_cast<float>(lanes[lane]->result[i]);
    }
  }
  MultiplyTile(ChosenTensorCore(), operands, sums);
  for (int lane = 0; lane < kLanes; ++lane) {
#pragma GCC unroll 4
    for (int i = 0; i < 4; ++i) {
      const float sum = sums[(lane >> 2) + (i >= 2 ? 8 : 0)][lane % 4 * 2 + (i & 1)];
      lanes[lane]->result[i] = std::bit_cast<uint32_t>(sum);
    }
  }
}

// "Warp-level matrix load instruction: ldmatrix". Each lane has brought the row at its address.
void LoadMatrices(const Lanes& lanes, bool transposed) {
  for (int lane = 0; lane < kLanes; ++lane) {
    for (int matrix = 0; matrix < 4; ++matrix) {
      const auto element = [&](int row, int column) {
        return transposed ? Half(lanes[8 * matrix + column]->a, row)
                          : Half(lanes[8 * matrix + row]->a, column);
      };
      lanes[lane]->result[matrix] =
          element(lane / 4, lane % 4 * 2) | element(lane / 4, lane % 4 * 2 + 1) << 16;
    }
  }
}

}  // namespace

void Perform(Meeting meeting, const Lanes& lanes) {
  if (meeting == Meeting::kMma) {
    Mma(lanes);
  } else if (meeting == Meeting::kShuffle) {
    for (Operands* lane : lanes) lane->result[0] = lanes[lane->a[1] % kLanes]->a[0];
  } else if (meeting == Meeting::kBallot) {
    uint32_t votes = 0;
    for (int lane = 0; lane < kLanes; ++lane) votes |= lanes[lane]->a[0] << lane;
    for (Operands* lane : lanes) lane->result[0] = votes;
  } else if (meeting != Meeting::kWarp) {
    LoadMatrices(lanes, meeting == Meeting::kMatricesTransposed);
  }
}

}  // namespace tandem::emulator
