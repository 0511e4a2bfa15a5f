#pragma once

#include "absl/status/status.h"
#include "engine/parallel/communicator.h"

namespace tandem {

// The values that one pass carries from a pipeline stage to the next: its residual, and whatever
// else later layers read. They travel as one message between passes, so that a GPU can replay the
// pass as a graph. Each rank passes on only its share of the columns.
//
// A stage takes tensors of the shapes that the one before it gave, in the same order.
class Handoff {
 public:
  // For a pass of so many rows. The memory must have room for all that is taken and given.
  Handoff(Backend& backend, Communicator& ranks, int rows, float* incoming, float* outgoing)
      : backend_(backend), ranks_(ranks), incoming_{incoming, rows}, outgoing_{outgoing, rows} {}

  // The tensors may have several rows for each of the pass's. Their bits are copied.
  absl::Status Take(Tensor whole) {
    const Tensor own = NextShare(whole, incoming_);
    if (own.columns < whole.columns) return ranks_.Join(backend_, own, whole);
    backend_.CopyColumns(own, 0, whole, 0, own.columns);
    return absl::OkStatus();
  }

  void Give(Tensor whole) {
    const Tensor own = NextShare(whole, outgoing_);
    backend_.CopyColumns(whole, ranks_.Cover(whole.columns).first, own, 0, own.columns);
  }

  // The messages' values for each row of the pass, so far.
  int incoming_columns() const { return incoming_.columns; }
  int outgoing_columns() const { return outgoing_.columns; }

 private:
  // Lengthens the message. As in the scratch, every tensor starts at a multiple of 16 bytes.
  Tensor NextShare(Tensor whole, Tensor& message) const {
    const Tensor own = {message.data + message.size(), whole.rows,
                        ranks_.Cover(whole.columns).count};
    message.columns += (own.rows / message.rows * own.columns + 3) / 4 * 4;
    return own;
  }

  Backend& backend_;
  Communicator& ranks_;
  Tensor incoming_;
  Tensor outgoing_;
};

}  // namespace tandem
