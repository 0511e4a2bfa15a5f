#pragma once

// The angles of rotary position embedding, with the same bits on host and device.

#include "kernels/tensor.h"
#include "proto/sampling/host_device.h"
#include "proto/sampling/portable_math.h"

namespace tandem {

struct RotationArgs {
  // Writes the cosine and the sine of one pair into `row`, which is [2 * frequencies.columns].
  TANDEM_HOST_DEVICE void Write(int position, int pair, float* row) const {
    const float frequency = backward ? -frequencies.data[pair] : frequencies.data[pair];
    const float angle = static_cast<float>(position - offset) * frequency;
    const portable::SineCosine turn = portable::SinCos(angle);
    row[pair] = static_cast<float>(turn.cosine) * amplitude;
    row[frequencies.columns + pair] = static_cast<float>(turn.sine) * amplitude;
  }

  Tensor frequencies;  // [1, pairs], in radians for each position
  float amplitude = 1;
  int offset = 0;         // Taken off each row's position.
  bool backward = false;  // Turns the other way.
};

}  // namespace tandem
