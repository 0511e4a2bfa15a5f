#include "worker/ranks/group_communicator.h"

#include <algorithm>
#include <utility>

#include "absl/strings/numbers.h"
#include "kernels/transport.h"

namespace tandem {
namespace {

// Slices are multiples of this many values, which keeps them aligned for vector loads.
constexpr int kGranule = 32;

class GroupCommunicator : public Communicator {
 public:
  GroupCommunicator(RankGroup& group, const CommunicatorSizes& sizes)
      : group_(group), sizes_(sizes), most_(sizes.buffer / group.size() / kGranule * kGranule) {}

  absl::Status Connect(Backend& backend) {
    ASSIGN_OR_RETURN(transport_, group_.Connect(backend));
    ASSIGN_OR_RETURN(parts_, backend.Allocate(sizeof(float) * size() * most_));
    ASSIGN_OR_RETURN(slice_, backend.Allocate(sizeof(float) * most_));
    return transport_->connects_on_first_use() ? RunEveryCollective(backend) : absl::OkStatus();
  }

  int rank() const override { return group_.rank(); }
  int size() const override { return group_.size(); }

  // Either way each value is summed by SumParts, so its bits do not depend on which is taken.
  absl::Status Sum(Backend& backend, Tensor values) override {
    float* next = values.data;
    for (size_t left = values.size(); left > 0; left = values.data + values.size() - next) {
      const int slice = std::min<size_t>(left / size() / kGranule * kGranule, most_);
      // Two ranks would move as much in slices as they do whole.
      const bool sliced = size() > 2 && left > sizes_.small_sum && slice > 0;
      const Tensor piece = sliced
                               ? Tensor{next, size(), slice}
                               : Tensor{next, 1, static_cast<int>(std::min<size_t>(left, most_))};
      RETURN_IF_ERROR(sliced ? SumSlices(backend, piece) : SumWhole(backend, piece));
      next += piece.size();
    }
    return absl::OkStatus();
  }

  absl::Status JoinColumns(Backend& backend, Tensor whole) override {
    const Tensor own = {whole.data, whole.rows, Cover(whole.columns, rank()).count};
    const int most_rows = most_ / own.columns;
    if (most_rows == 0) {
      return absl::UnimplementedError(absl::StrCat("ranks cannot join rows of ", whole.columns,
                                                   " values; the most is ", size() * most_));
    }
    // From the last rows back, since a whole row overwrites the shares of later ones.
    for (int end = whole.rows; end > 0; end -= most_rows) {
      const int rows = std::min(end, most_rows);
      const Tensor parts = parts_->View(size(), rows * own.columns);
      RETURN_IF_ERROR(transport_->Gather(own.Rows(end - rows, rows), parts));
      for (int from = 0; rank() == 0 && from < size(); ++from) {
        backend.CopyColumns({parts.row(from), rows, own.columns}, 0, whole.Rows(end - rows, rows),
                            Cover(whole.columns, from).first, own.columns);
      }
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
  // NCCL picks its algorithm and its channels by a message's size.
  absl::Status RunEveryCollective(Backend& backend) {
    ASSIGN_OR_RETURN(const auto zeros, backend.Allocate(sizeof(float) * size() * most_));
    for (int count = most_; count > 0; count /= 4) {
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

  RankGroup& group_;
  const CommunicatorSizes sizes_;
  const int most_;                 // Values from one rank at once.
  std::unique_ptr<Buffer> parts_;  // [ranks, most_]
  std::unique_ptr<Buffer> slice_;  // [most_]
  std::shared_ptr<Transport> transport_;
};

}  // namespace

absl::StatusOr<std::shared_ptr<Communicator>> NewGroupCommunicator(RankGroup& group,
                                                                   Backend& backend,
                                                                   const CommunicatorSizes& sizes) {
  auto communicator = std::make_shared<GroupCommunicator>(group, sizes);
  RETURN_IF_ERROR(communicator->Connect(backend));
  return communicator;
}

}  // namespace tandem
