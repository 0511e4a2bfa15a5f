#include "engine/parallel/group_communicator.h"

#include <algorithm>
#include <utility>

#include "absl/strings/numbers.h"
#include "kernels/transport.h"

namespace tandem {
namespace {

// Slices are multiples of this many values, which keeps them aligned for vector loads.
constexpr int kSliceAlignment = 32;

size_t RoundDownToSlice(size_t values) { return values / kSliceAlignment * kSliceAlignment; }

class GroupCommunicator : public Communicator {
 public:
  GroupCommunicator(ProcessGroup& group, const CommunicatorSizes& sizes)
      : group_(group), sizes_(sizes), max_part_(RoundDownToSlice(sizes.buffer / group.size())) {}

  absl::Status Connect(Backend& backend) {
    ASSIGN_OR_RETURN(transport_, group_.Connect(backend));
    ASSIGN_OR_RETURN(parts_, backend.Allocate(sizeof(float) * size() * max_part_));
    ASSIGN_OR_RETURN(slice_, backend.Allocate(sizeof(float) * max_part_));
    return transport_->connects_on_first_use() ? RunEveryCollective(backend) : absl::OkStatus();
  }

  int rank() const override { return group_.rank(); }
  int size() const override { return group_.size(); }

  // Goes through `values` in pieces that fit the buffers. Whole or in slices, each value is summed
  // by SumParts in rank order, so its bits do not depend on the piece that it falls in.
  absl::Status Sum(Backend& backend, Tensor values) override {
    size_t done = 0;
    while (done < values.size()) {
      const size_t left = values.size() - done;
      const int slice = std::min<size_t>(RoundDownToSlice(left / size()), max_part_);
      // Two ranks would move as much in slices as they do whole.
      const bool in_slices = size() > 2 && left > sizes_.small_sum && slice > 0;
      if (in_slices) {
        const Tensor piece = {values.data + done, size(), slice};
        RETURN_IF_ERROR(SumSlices(backend, piece));
        done += piece.size();
      } else {
        const int count = std::min<size_t>(left, max_part_);
        RETURN_IF_ERROR(SumWhole(backend, {values.data + done, 1, count}));
        done += count;
      }
    }
    return absl::OkStatus();
  }

  absl::Status JoinColumns(Backend& backend, Tensor whole) override {
    const Tensor own = {whole.data, whole.rows, Cover(whole.columns, rank()).count};
    const int rows_at_once = max_part_ / own.columns;
    if (rows_at_once == 0) {
      return absl::UnimplementedError(absl::StrCat("ranks cannot join rows of ", whole.columns,
                                                   " values; the most is ", size() * max_part_));
    }
    // This rank's shares are packed at the start of `whole`, where a joined row overwrites the
    // shares of later rows. So the last rows are joined first.
    for (int end = whole.rows; end > 0; end -= rows_at_once) {
      const int rows = std::min(end, rows_at_once);
      const Tensor parts = parts_->View(size(), rows * own.columns);
      RETURN_IF_ERROR(transport_->Gather(own.Rows(end - rows, rows), parts));
      if (rank() != 0) continue;
      for (int from = 0; from < size(); ++from) {
        backend.CopyColumns({parts.row(from), rows, own.columns}, 0, whole.Rows(end - rows, rows),
                            Cover(whole.columns, from).first, own.columns);
      }
    }
    return absl::OkStatus();
  }

  absl::Status CopyFromLeader(Backend& backend, Tensor values) override {
    for (int first = 0; first < values.columns; first += max_part_) {
      const int count = std::min(values.columns - first, max_part_);
      const Tensor parts = parts_->View(size(), count);
      RETURN_IF_ERROR(transport_->AllGather({values.data + first, 1, count}, parts));
      backend.CopyColumns(parts.Rows(0, 1), 0, values, first, count);
    }
    return absl::OkStatus();
  }

  absl::StatusOr<std::vector<uint64_t>> Exchange(uint64_t value) override {
    ASSIGN_OR_RETURN(const std::vector<std::string> texts, group_.Exchange(absl::StrCat(value)));
    std::vector<uint64_t> values(size());
    for (int from = 0; from < size(); ++from) {
      if (!absl::SimpleAtoi(texts[from], &values[from])) {
        return absl::InternalError(absl::StrCat("rank ", from, " is out of step"));
      }
    }
    return values;
  }

 private:
  // Makes all connections now, before the cache takes the memory and a request waits for them.
  // Many sizes are run, since NCCL picks its algorithm and its channels by a message's size.
  absl::Status RunEveryCollective(Backend& backend) {
    ASSIGN_OR_RETURN(const auto zeros, backend.Allocate(sizeof(float) * size() * max_part_));
    for (int count = max_part_; count > 0; count /= 4) {
      const Tensor parts = parts_->View(size(), count);
      RETURN_IF_ERROR(transport_->AllGather(zeros->View(1, count), parts));
      RETURN_IF_ERROR(transport_->Gather(zeros->View(1, count), parts));
      RETURN_IF_ERROR(transport_->AllToAll(zeros->View(size(), count), parts));
    }
    return backend.Synchronize();
  }

  // Every rank sums all of `values`, which is one row.
  absl::Status SumWhole(Backend& backend, Tensor values) {
    const Tensor parts = parts_->View(size(), values.columns);
    RETURN_IF_ERROR(transport_->AllGather(values, parts));
    backend.SumParts(parts, values);
    return absl::OkStatus();
  }

  // Rank r sums row r of `values`.
  absl::Status SumSlices(Backend& backend, Tensor values) {
    const Tensor parts = parts_->View(size(), values.columns);
    const Tensor slice = slice_->View(1, values.columns);
    RETURN_IF_ERROR(transport_->AllToAll(values, parts));
    backend.SumParts(parts, slice);
    return transport_->AllGather(slice, values);
  }

  ProcessGroup& group_;
  const CommunicatorSizes sizes_;
  const int max_part_;             // The most values that come from one rank at once.
  std::unique_ptr<Buffer> parts_;  // [ranks, max_part_]
  std::unique_ptr<Buffer> slice_;  // [max_part_]
  std::shared_ptr<Transport> transport_;
};

}  // namespace

absl::StatusOr<std::shared_ptr<Communicator>> NewGroupCommunicator(ProcessGroup& group,
                                                                   Backend& backend,
                                                                   const CommunicatorSizes& sizes) {
  auto communicator = std::make_shared<GroupCommunicator>(group, sizes);
  RETURN_IF_ERROR(communicator->Connect(backend));
  return communicator;
}

}  // namespace tandem
