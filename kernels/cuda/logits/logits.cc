#include "kernels/cuda/logits/logits.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "kernels/cuda/logits/logits_kernel.h"
#include "proto/sampling/floors.h"

namespace tandem::cuda {
namespace {

constexpr size_t kMostGridRows = 65535;

int CandidatesOf(const RowJob& job, Tensor row) { return std::min(job.candidates, row.columns); }

// An even number of candidates keeps the next result aligned.
size_t ResultBytes(const RowJob& job, Tensor row) {
  return sizeof(RowResult) + (CandidatesOf(job, row) / 2 + 1) * 2 * sizeof(Candidate);
}

DeviceJob StageJob(Stream& stream, const RowJob& job, Tensor row, std::byte* result) {
  DeviceJob staged = {.logits = row.data,
                      .vocab_size = row.columns,
                      .result = reinterpret_cast<RowResult*>(result),
                      .mu = job.mu,
                      .noise = job.noise,
                      .index = job.index,
                      .candidates = CandidatesOf(job, row),
                      .given = job.given.value_or(-1),
                      .top_logprobs = std::min(job.top_logprobs.value_or(-1), kMaxTopLogprobs),
                      .ranks = job.ranks};
  if (job.settings == nullptr) return staged;
  const SamplingSettings& settings = *job.settings;
  staged.samples = true;
  staged.sampled_top = job.sampled_top && job.top_logprobs;
  staged.temperature = settings.temperature;
  staged.top_k = settings.top_k;
  staged.top_p = settings.top_p;
  staged.min_p_floor = MinPFloor(settings.min_p);
  staged.mirostat = settings.mirostat.has_value();
  staged.penalties = settings.penalties;
  if (!job.mask.empty()) staged.mask = stream.Stage(job.mask);
  staged.biases = stream.Stage<LogitBias>(settings.logit_bias);
  staged.bias_count = settings.logit_bias.size();
  staged.seen = stream.Stage(job.seen);
  staged.seen_count = job.seen.size();
  return staged;
}

ProcessedRow Unpack(const std::byte* bytes) {
  RowResult result;
  std::memcpy(&result, bytes, sizeof(result));
  const auto* candidates = reinterpret_cast<const Candidate*>(bytes + sizeof(result));
  return {.fault = result.fault,
          .candidates = {candidates, candidates + result.candidates},
          .lse = result.lse,
          .bound = result.bound,
          .top = {result.top, result.top + result.top_count},
          .rank = result.rank};
}

// Launches the jobs. Their results take the start of the workspace, and scratch the rest. Returns
// where each result starts, and then where the last one ends.
absl::StatusOr<std::vector<size_t>> LaunchJobs(Context& context, std::span<const Tensor> rows,
                                               std::span<const RowJob> jobs, TokenId* winners) {
  std::vector<DeviceJob> staged;
  std::vector<size_t> offsets = {0};
  int tokens = 0;
  for (size_t i = 0; i < jobs.size(); ++i) {
    std::byte* result = context.workspace.data() + offsets.back();
    staged.push_back(StageJob(context.stream, jobs[i], rows[i], result));
    if (winners != nullptr) staged.back().winner = winners + i;
    offsets.push_back(offsets.back() + ResultBytes(jobs[i], rows[i]));
    tokens = std::max(tokens, rows[i].columns);
  }
  const int spans = DivideUp(tokens, kSpanTokens);
  const size_t row_bytes = kScratchBytesPerSpan * spans;
  if (offsets.back() + row_bytes > context.workspace.size()) {
    return absl::ResourceExhaustedError(
        absl::StrCat("a vocabulary of ", tokens, " tokens is too large for this GPU"));
  }
  const std::span<std::byte> scratch = context.workspace.subspan(offsets.back());
  const DeviceJob* on_device = context.stream.Stage<DeviceJob>(staged);
  const size_t at_once = std::min(scratch.size() / row_bytes, kMostGridRows);
  for (size_t first = 0; first < jobs.size(); first += at_once) {
    const int count = static_cast<int>(std::min(at_once, jobs.size() - first));
    LaunchLogits(context, {on_device + first, count, scratch.data(), spans});
  }
  return offsets;
}

void UnpackAll(const std::byte* bytes, std::span<const size_t> offsets,
               std::vector<ProcessedRow>& results) {
  for (const size_t offset : offsets.first(offsets.size() - 1)) {
    results.push_back(Unpack(bytes + offset));
  }
}

// Only rows that ask for a great many candidates make a second batch.
absl::StatusOr<std::vector<ProcessedRow>> ProcessInBatches(Context& context,
                                                           std::span<const Tensor> rows,
                                                           std::span<const RowJob> jobs,
                                                           TokenId* winners) {
  std::vector<ProcessedRow> results;
  while (!jobs.empty()) {
    size_t count = 0;
    for (size_t bytes = 0; count < jobs.size() && bytes < Stream::kPieceBytes; ++count) {
      bytes += ResultBytes(jobs[count], rows[count]);
    }
    ASSIGN_OR_RETURN(const std::vector<size_t> offsets,
                     LaunchJobs(context, rows.first(count), jobs.first(count), winners));
    std::vector<std::byte> bytes(offsets.back());
    RETURN_IF_ERROR(context.stream.Read(context.workspace.data(), bytes));
    UnpackAll(bytes.data(), offsets, results);
    rows = rows.subspan(count);
    jobs = jobs.subspan(count);
    if (winners != nullptr) winners += count;
  }
  return results;
}

}  // namespace

absl::StatusOr<std::vector<ProcessedRow>> ProcessLogits(Context& context,
                                                        std::span<const Tensor> rows,
                                                        std::span<const RowJob> jobs) {
  return ProcessInBatches(context, rows, jobs, /*winners=*/nullptr);
}

PendingRows StartLogits(Context& context, std::span<const Tensor> rows,
                        std::span<const RowJob> jobs, TokenId* winners) {
  size_t result_bytes = 0;
  for (size_t i = 0; i < jobs.size(); ++i) result_bytes += ResultBytes(jobs[i], rows[i]);
  if (jobs.empty() || result_bytes > Stream::kPieceBytes) {
    return [results = ProcessInBatches(context, rows, jobs, winners)] { return results; };
  }
  Stream& stream = context.stream;
  absl::StatusOr<std::vector<size_t>> offsets = LaunchJobs(context, rows, jobs, winners);
  if (offsets.ok()) stream.StartRead(context.workspace.data(), result_bytes);
  return [&stream, offsets = std::move(offsets)]() -> absl::StatusOr<std::vector<ProcessedRow>> {
    RETURN_IF_ERROR(offsets.status());
    ASSIGN_OR_RETURN(const std::byte* bytes, stream.FinishRead());
    std::vector<ProcessedRow> results;
    UnpackAll(bytes, *offsets, results);
    return results;
  };
}

}  // namespace tandem::cuda
