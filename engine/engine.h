#pragma once

#include <memory>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "kernels/backend.h"
#include "proto/sampling/token.h"

namespace tandem {

// Whose carried state (keys and values, convolution history, recurrent memory) a group of rows
// updates.
enum class RowState {
  kPerSequence,  // Batched decode: each row is the next token of its own sequence.
  kShared,       // Prefill chunk or draft check: the rows update one sequence, in order.
};

// What an engine remembers of one sequence. Destroying it frees that; it must not outlive the
// engine.
class SequenceState {
 public:
  virtual ~SequenceState() = default;
  // Committed positions.
  virtual int length() const = 0;
  // Where the last of its blocks that Snapshot would give as resumable ends, or 0.
  virtual int resumable_length() const = 0;
};

// An immutable share of one block of a sequence's state, which keeps that memory alive.
class StateBlock {
 public:
  virtual ~StateBlock() = default;
  // Whether a sequence can go on from the end of this block. State that cannot be truncated is
  // saved only at some boundaries, and the engine may take a saved one back to make room.
  virtual bool resumable() const = 0;
  // Whether a sequence holds it too, so that destroying this share would free nothing.
  virtual bool in_use() const = 0;
};

struct RowGroup {
  RowState row_state = RowState::kShared;
  std::vector<SequenceState*> states;  // One for each row, or one for them all.
  std::vector<TokenId> tokens;         // One for each row.
  int tentative_rows = 0;              // The last ones of a kShared group. They await Commit.
  // The rows end in the middle of a prompt, so the boundary that they save is the first to be taken
  // back once the sequence has saved a later one.
  bool waypoint = false;
};

// The work of one forward pass. Rows are numbered through the groups in order.
struct StackedStep {
  std::vector<RowGroup> groups;  // No sequence appears twice.
  std::vector<int> logit_rows;
  std::vector<int> tap_layers;  // Layers whose outputs are wanted.
};

// Views of the backend's memory, valid until the next pass.
struct StepOutputs {
  Tensor logits;             // [logit_rows, vocab_size]
  std::vector<Tensor> taps;  // Each [rows, width]
};

struct DraftRequest {
  SequenceState* state = nullptr;  // Room for info().draft_block more positions must be reserved.
  TokenId anchor = 0;              // The token that follows the state's last position.
  // How the token after the anchor will be drawn. Drafts are drawn alike, with the same noise.
  // Without settings nothing is drawn, as on the ranks that only lend their shards.
  RowJob job;
};

struct DraftBlock {
  std::vector<TokenId> tokens;
  std::vector<float> confidence;  // That each token is right if those before it are.
};

struct EngineInfo {
  std::string architecture;
  int vocab_size = 0;
  int context_length = 0;
  int cache_tokens = 0;        // Positions that all sequences together can hold.
  int block_tokens = 0;        // Positions in a StateBlock.
  int max_rows = 0;            // In one pass.
  int max_logit_rows = 0;      // In one pass.
  int max_tentative_rows = 0;  // In one pass. With fixed state, less any that await Commit.
  int max_sequences = 0;       // States alive at one time. 0 means any number.
  int draft_block = 0;         // Tokens that Draft gives for a sequence. 0 without a drafter.

  // Sequences in one call of Draft.
  int max_drafts() const { return draft_block > 0 ? max_logit_rows / (draft_block + 1) : 0; }
};

// A loaded model of any architecture. The logits of a position depend on the tokens up to it alone,
// bit for bit, however they were grouped into passes. One thread at a time.
class Engine {
 public:
  virtual ~Engine() = default;

  virtual const EngineInfo& info() const = 0;
  int vocab_size() const { return info().vocab_size; }
  virtual Backend& backend() = 0;
  // Positions that no sequence or block holds.
  virtual int free_tokens() const = 0;
  // A count that moves with every layer of a pass, or more often. Thread-safe.
  virtual uint64_t progress() const { return 0; }

  // Fails with kResourceExhausted while info().max_sequences states are alive.
  virtual absl::StatusOr<std::unique_ptr<SequenceState>> NewState() = 0;
  // Sets memory aside for the sequence to reach `length` positions: all of it, or none.
  [[nodiscard]] virtual bool Reserve(SequenceState& state, int length) = 0;

  // Enqueues all groups of the step as one pass, reading each weight once. It reserves what is not
  // reserved yet. An invalid step advances no sequence. Fixed state is saved at the last block
  // boundary before each sequence's last committed row.
  virtual absl::StatusOr<StepOutputs> Forward(const StackedStep& step) = 0;
  // Keeps the first `rows` tentative rows of the sequence's last pass. Nothing older is ever
  // undone.
  virtual absl::Status Commit(SequenceState& state, int rows) = 0;

  // Guesses how the sequences go on, from the hidden states that their passes left with the
  // drafter. It advances no sequence, and ends the life of the last pass's outputs.
  virtual absl::StatusOr<std::vector<DraftBlock>> Draft(std::span<const DraftRequest> requests);

  // Shares block `index`, which must be wholly committed.
  virtual std::unique_ptr<StateBlock> Snapshot(const SequenceState& state, int index) = 0;
  // Starts a new state from a sequence's first blocks, the last of which must be resumable.
  virtual absl::Status Restore(SequenceState& state, std::span<const StateBlock* const> blocks) = 0;

  // One row, for tests and embedders. `position` must be the state's length.
  absl::StatusOr<std::vector<float>> ForwardToken(TokenId token, int position,
                                                  SequenceState& state);
};

}  // namespace tandem
