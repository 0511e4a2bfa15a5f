#pragma once

// The operations that touch each value once. Their meanings are those of kernels/backend.h, and all
// pointers are the device's.

#include "kernels/cuda/context.h"
#include "kernels/ops/rotation.h"

namespace tandem::cuda {

void GatherRows(Context& context, Tensor in, const int* rows, Tensor out);
void CopyColumns(Context& context, Tensor in, int in_first, Tensor out, int out_first, int count);
void JoinParts(Context& context, Tensor parts, Tensor out);
void MergeParts(Context& context, Tensor parts, Tensor out);
void Rescale(Context& context, Tensor values, float factor, float bound);
void GateValues(Context& context, const Activation& activation, Tensor gates, Tensor values);
void Rotation(Context& context, const RotationArgs& args, Tensor out);

}  // namespace tandem::cuda
