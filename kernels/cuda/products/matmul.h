#pragma once

// Plans products: which kernel takes them, and whether their rows must be packed first.

#include "kernels/cuda/products/product.h"

namespace tandem::cuda {

// Whether the matrix is multiplied in FP8 arithmetic. That follows from nothing that ranks split.
bool TakesFloat8Arithmetic(const Context& context, const MatrixShape& shape);

void MatMul(Context& context, Tensor in, const DeviceMatrix& weights, Tensor bias, Tensor out);

// The rows of an expert's batches, where it is chosen so often on average.
int ExpertBatchSize(int choices, int experts);

// Row i of `out` becomes the product of row i / fan_out of `in` with the expert of choice i.
// `pass_rows` is the number of rows that made the choices.
void MultiplyExperts(Context& context, Tensor in, int fan_out, const DeviceMatrix& weights,
                     Tensor biases, const Grouping& grouping, int pass_rows, Tensor out);

}  // namespace tandem::cuda
