#include "engine/parallel/group_communicator.h"

#include <algorithm>
#include <functional>
#include <utility>

#include "absl/strings/numbers.h"
#include "kernels/transport.h"

namespace tandem {
namespace {

// A rank that has its stage to itself.
class PipelineCommunicator : public Communicator {
 public:
  explicit PipelineCommunicator(ProcessGroup& group) : group_(group) {}

  virtual absl::Status Connect(Backend& backend, int buffer) {
    if (stages() == 1) return absl::OkStatus();
    ASSIGN_OR_RETURN(links_, group_.ConnectPipeline(backend));
    return links_->connects_on_first_use() ? PassOnEverySize(backend, buffer) : absl::OkStatus();
  }

  int stage() const override { return StageOfRank(group_.rank(), size(), stages()); }
  int stages() const override { return group_.stages(); }

  absl::Status SendOn(Tensor values) override { return links_->Send(values, place() - 1); }
  absl::Status Receive(Tensor values) override { return links_->Receive(values, place() + 1); }

  absl::StatusOr<std::vector<uint64_t>> Exchange(uint64_t value) override {
    ASSIGN_OR_RETURN(const std::vector<std::string> texts, group_.Exchange(absl::StrCat(value)));
    std::vector<uint64_t> values(group_.size());
    for (int from = 0; from < group_.size(); ++from) {
      if (!absl::SimpleAtoi(texts[from], &values[from])) {
        return absl::InternalError(absl::StrCat("rank ", from, " is out of step"));
      }
    }
    return values;
  }

  absl::StatusOr<std::vector<std::string>> ExchangeText(const std::string& text) override {
    return group_.Exchange(text);
  }

  absl::Status Agree(const absl::Status& own) override {
    ASSIGN_OR_RETURN(const std::vector<uint64_t> codes, Exchange(own.raw_code()));
    const int failed = std::ranges::find_if(codes, std::identity()) - codes.begin();
    if (failed == group_.size()) return absl::OkStatus();
    ASSIGN_OR_RETURN(const std::vector<std::string> messages, group_.Exchange(own.message()));
    const std::string where = failed == 0 ? "" : absl::StrCat("rank ", failed, ": ");
    return {static_cast<absl::StatusCode>(codes[failed]), where + messages[failed]};
  }

 protected:
  ProcessGroup& group() const { return group_; }

 private:
  // Among the ranks of `links_`.
  int place() const { return group_.rank() / size(); }

  // As RunEveryCollective.
  absl::Status PassOnEverySize(Backend& backend, int most) {
    ASSIGN_OR_RETURN(const auto zeros, backend.Allocate(sizeof(float) * most));
    for (int count = most; count > 0; count /= 4) {
      if (stage() > 0) {
        RETURN_IF_ERROR(Receive(zeros->View(1, count)));
      }
      if (place() > 0) {
        RETURN_IF_ERROR(SendOn(zeros->View(1, count)));
      }
    }
    return backend.Synchronize();
  }

  ProcessGroup& group_;
  std::shared_ptr<Transport> links_;  // Null if there is one stage.
};

// A rank that shares its stage with others.
class ShardCommunicator : public PipelineCommunicator {
 public:
  using PipelineCommunicator::PipelineCommunicator;

  absl::Status Connect(Backend& backend, int buffer) override {
    RETURN_IF_ERROR(PipelineCommunicator::Connect(backend, buffer));
    max_part_ = buffer / size();
    ASSIGN_OR_RETURN(transport_, group().ConnectStage(backend));
    ASSIGN_OR_RETURN(parts_, backend.Allocate(sizeof(float) * size() * max_part_));
    return transport_->connects_on_first_use() ? RunEveryCollective(backend) : absl::OkStatus();
  }

  int rank() const override { return group().rank() % size(); }
  int size() const override { return group().size() / stages(); }

  absl::Status Join(Backend& backend, Tensor own, Tensor whole) override {
    // The shares of a single row arrive side by side already.
    const bool divides = whole.columns == size() * own.columns;
    if (whole.rows == 1 && divides && !whole.operand && own.columns <= max_part_) {
      return transport_->AllGather(own, {whole.data, size(), own.columns});
    }
    return JoinRows(backend, own, whole, /*on_leader_only=*/false);
  }

  absl::Status JoinOnLeader(Backend& backend, Tensor whole) override {
    const Tensor own = {whole.data, whole.rows, Cover(whole.columns).count};
    return JoinRows(backend, own, whole, /*on_leader_only=*/true);
  }

  absl::Status Merge(Backend& backend, Tensor values) override {
    for (size_t first = 0; first < values.size(); first += max_part_) {
      const int count = std::min<size_t>(values.size() - first, max_part_);
      const Tensor piece = {values.data + first, 1, count};
      const Tensor parts = parts_->View(size(), count);
      RETURN_IF_ERROR(transport_->AllGather(piece, parts));
      backend.MergeParts(parts, piece);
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

 private:
  // Makes all connections now, before the cache takes the memory and a request waits for them.
  // Many sizes are run, since NCCL picks its algorithm and its channels by a message's size.
  absl::Status RunEveryCollective(Backend& backend) {
    ASSIGN_OR_RETURN(const auto zeros, backend.Allocate(sizeof(float) * max_part_));
    for (int count = max_part_; count > 0; count /= 4) {
      const Tensor parts = parts_->View(size(), count);
      RETURN_IF_ERROR(transport_->AllGather(zeros->View(1, count), parts));
      RETURN_IF_ERROR(transport_->Gather(zeros->View(1, count), parts));
    }
    return backend.Synchronize();
  }

  absl::Status JoinRows(Backend& backend, Tensor own, Tensor whole, bool on_leader_only) {
    const int rows_at_once = max_part_ / own.columns;
    if (rows_at_once == 0) {
      return absl::UnimplementedError(absl::StrCat("ranks cannot join rows of ", whole.columns,
                                                   " values; the most is ", size() * max_part_));
    }
    // `own` may lie at the start of `whole`, where a joined row overwrites the shares of later
    // rows. So the last rows are joined first.
    for (int end = whole.rows; end > 0; end -= rows_at_once) {
      const int rows = std::min(end, rows_at_once);
      const Tensor piece = own.Rows(end - rows, rows);
      const Tensor parts = parts_->View(size(), rows * own.columns);
      RETURN_IF_ERROR(on_leader_only ? transport_->Gather(piece, parts)
                                     : transport_->AllGather(piece, parts));
      if (!on_leader_only || rank() == 0) backend.JoinParts(parts, whole.Rows(end - rows, rows));
    }
    return absl::OkStatus();
  }

  int max_part_ = 0;               // The most values that come from one rank at once.
  std::unique_ptr<Buffer> parts_;  // [ranks, max_part_]
  std::shared_ptr<Transport> transport_;
};

}  // namespace

absl::StatusOr<std::shared_ptr<Communicator>> NewGroupCommunicator(ProcessGroup& group,
                                                                   Backend& backend, int buffer) {
  std::shared_ptr<PipelineCommunicator> communicator =
      group.size() > group.stages() ? std::make_shared<ShardCommunicator>(group)
                                    : std::make_shared<PipelineCommunicator>(group);
  RETURN_IF_ERROR(communicator->Connect(backend, buffer));
  return communicator;
}

}  // namespace tandem
