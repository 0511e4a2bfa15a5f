#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "kernels/paged_cache.h"
#include "kernels/pending_rows.h"
#include "kernels/tensor.h"
#include "kernels/token_map.h"
#include "proto/sampling/row.h"

namespace tandem {

class AdapterOps;
class ExpertOps;
class FastKernels;
class HeadOps;
class HyperOps;
class LatentOps;
class RecurrentOps;
class Transport;
struct RotationArgs;
struct TransportSetup;

// The coarse operations that every architecture is written against.
//
// Each output row depends on its own input row (and, for Attend, its sequence's cache) alone: never
// on the number of rows, its place among them or the number of threads.
//
// Operations run in the order given and may be asynchronous; a failure surfaces in the next call
// that returns results. Spans are host memory, read before the call returns. One thread at a time.
class Backend {
 public:
  virtual ~Backend() = default;

  // The facts that decide this backend's bits, such as "cpu-bf16".
  virtual std::string numeric_class() const = 0;
  // Bytes that could be allocated now.
  virtual size_t FreeMemory() const = 0;
  // A count that moves while a long operation runs, if the backend can tell. Thread-safe.
  virtual uint64_t progress() const { return 0; }

  virtual absl::StatusOr<std::unique_ptr<Buffer>> Allocate(size_t bytes) = 0;
  virtual absl::StatusOr<std::unique_ptr<Matrix>> NewMatrix(const MatrixShape& shape) = 0;
  // Fills rows from `first_row` on with row-major `values` of the matrix's type.
  virtual void WriteRows(Matrix& matrix, int first_row, std::span<const std::byte> values) = 0;
  virtual void Upload(std::span<const float> values, Tensor out) = 0;
  virtual absl::StatusOr<std::vector<float>> Download(Tensor in) = 0;

  // out[i] = the row of `table` that `map` finds for tokens[i], or zeros if it finds none.
  virtual void Embed(const Matrix& table, std::span<const TokenId> tokens, const TokenMap& map,
                     Tensor out) = 0;
  // out[i] = in[rows[i]]
  virtual void GatherRows(Tensor in, std::span<const int> rows, Tensor out) = 0;
  // out[:, out_first : out_first + count] = in[:, in_first : in_first + count]
  virtual void CopyColumns(Tensor in, int in_first, Tensor out, int out_first, int count) = 0;
  // Puts `parts`, which is [any, out.rows * width], side by side: row p holds the `width` columns
  // of `out` from CoverStart(p, width, out.columns) on. Parts that overlap must agree.
  virtual void JoinParts(Tensor parts, Tensor out) = 0;
  // out = parts[0] | parts[1] | ..., bit by bit. `parts` is [any, out.size()].
  virtual void MergeParts(Tensor parts, Tensor out) = 0;
  // sum += addend
  virtual void Add(Tensor addend, Tensor sum) = 0;
  // values *= factor. Then, unless `bound` is 0, values = bound * tanh(values / bound).
  virtual void Rescale(Tensor values, float factor, float bound) = 0;
  // values = the activation of gates and values, for those that no one product gives.
  virtual void GateValues(const Activation& activation, Tensor gates, Tensor values) = 0;
  // out = in / sqrt(mean(in^2) + epsilon) * weight. `out` may be `in`.
  virtual void RmsNorm(Tensor in, Tensor weight, float epsilon, Tensor out) = 0;
  // Add, and then RmsNorm of `sum` into `out`, with the same bits. The three do not overlap.
  virtual void AddAndNorm(Tensor addend, Tensor sum, Tensor weight, float epsilon, Tensor out) {
    Add(addend, sum);
    RmsNorm(sum, weight, epsilon, out);
  }
  // out = in * weights^T + bias. `bias` is [1, weights.rows] or empty.
  virtual void MatMul(Tensor in, const Matrix& weights, Tensor bias, Tensor out) = 0;

  // Bytes that one layer needs in each page.
  virtual size_t KvBytesPerPage(const AttentionShape& shape) const = 0;
  // Says which sequence and position each row has, until EndPass. The ranges cover the rows in
  // order, and they and their pages outlive the pass.
  virtual void BeginPass(std::span<const RowRange> ranges) = 0;
  // Replaces the pass's ranges by others that differ only in their pages: those of another cache
  // group. They too outlive the pass.
  virtual void UsePages(std::span<const RowRange> ranges) = 0;
  // A backend may hold a pass's operations back until this call, to start them all at once.
  virtual void EndPass() {}
  // Writes each row's cosines and then its sines. `out` is [rows, 2 * args.frequencies.columns].
  virtual void Rotation(const RotationArgs& args, Tensor out) = 0;
  // Normalises and rotates the queries and keys of `qkv`, and writes its keys and values to the
  // cache. `rotation` is [rows, 2 * half]: cosines, then sines. Dimension i pairs with i + half,
  // and those from 2 * half on are left as they are; an empty one turns none.
  virtual void RotateAndStore(const AttentionShape& shape, const HeadNorms& norms, Tensor rotation,
                              Tensor qkv, KvView cache) = 0;
  // Attention of the queries of `qkv` over the cache. `out` is [rows, heads * head_dim]. `sinks` is
  // [1, heads] or empty: exp(sink) joins the softmax's denominator.
  virtual void Attend(const AttentionShape& shape, Tensor qkv, KvView cache, Tensor sinks,
                      Tensor out) = 0;

  // ProcessRow of proto/sampling for each row, with the same bits.
  virtual absl::StatusOr<std::vector<ProcessedRow>> ProcessLogits(std::span<const Tensor> rows,
                                                                  std::span<const RowJob> jobs) = 0;
  // ProcessLogits that does not wait. It also leaves each row's BestCandidate in `winners`, which
  // is [jobs] in the backend's memory. The result must be called, or dropped, before the next call.
  virtual PendingRows StartLogits(std::span<const Tensor> rows, std::span<const RowJob> jobs,
                                  TokenId* winners) {
    absl::StatusOr<std::vector<ProcessedRow>> results = ProcessLogits(rows, jobs);
    if (results.ok()) std::ranges::transform(*results, winners, BestCandidate);
    return [results = std::move(results)]() mutable { return std::move(results); };
  }

  // The operations that only some architectures need, under the same rules.
  virtual ExpertOps& experts() = 0;
  virtual HeadOps& heads() = 0;
  virtual HyperOps& hyper() = 0;
  virtual LatentOps& latent() = 0;
  virtual RecurrentOps& recurrent() = 0;
  // Null if the backend has none.
  virtual AdapterOps* adapters() { return nullptr; }

  // Joins the backends of the other ranks. The result must not outlive this backend.
  virtual absl::StatusOr<std::shared_ptr<Transport>> Connect(const TransportSetup& setup) = 0;

  // What follows matters only on a device that runs apart from the host.

  // Whether operations return before they have run, so that the host can work meanwhile.
  virtual bool asynchronous() const { return false; }
  // The same memory, for values that only MatMul and the experts will read. A backend that rounds
  // its products' inputs may then hold them rounded, which changes no bit. They can be written by
  // products, the norms, JoinParts and attention, though never in place.
  virtual Tensor AsOperand(Tensor memory) const { return memory; }
  // Null if the device has none.
  virtual FastKernels* fast_kernels() { return nullptr; }
  // How many rows a decode step of `rows` rows should be padded to, so that a few graphs serve all.
  virtual int PaddedRows(int rows) const { return rows; }
  // Waits for all operations so far, and returns the first failure among them.
  virtual absl::Status Synchronize() { return absl::OkStatus(); }
  // The first failure that the host has seen. Nothing runs after it, so only a new process helps.
  // Thread-safe.
  virtual absl::Status health() const { return absl::OkStatus(); }
  // Whether an operation's first run takes time and memory, to load or compile its kernels.
  virtual bool needs_warm_up() const { return false; }
  // Starts every later pass operation by operation. If any rank of a group reads results in the
  // middle of passes, all must call this.
  virtual void DisableGraphs() {}
};

}  // namespace tandem
