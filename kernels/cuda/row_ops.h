#pragma once

// The operations that touch each value once. Their meanings are those of kernels/backend.h, and all
// pointers are the device's.

#include "kernels/cuda/context.h"

namespace tandem::cuda {

void GatherRows(Context& context, Tensor in, const int* rows, Tensor out);
void CopyColumns(Context& context, Tensor in, int in_first, Tensor out, int out_first, int count);
void SumParts(Context& context, Tensor parts, Tensor out);
void Add(Context& context, Tensor addend, Tensor sum);
// Takes over an Add to `in` that came just before.
void RmsNorm(Context& context, Tensor in, Tensor weight, float epsilon, Tensor out);

}  // namespace tandem::cuda
