#include "worker/ranks/mirror.h"

#include <algorithm>
#include <unordered_map>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"

namespace tandem {
namespace {

// Calls travel as words: the kind, the arguments and, but for a pass, the leader's result.
using Word = int64_t;
enum Call : Word {
  kNewState,
  kDropState,
  kReserve,
  kForward,
  kCommit,
  kSnapshot,
  kDropBlock,
  kRestore,
  kDraft,
};

// Calls wait for the next pass, so that a step costs one message, unless they fill this many bytes.
constexpr size_t kMaxHeldBytes = 1 << 20;

// A step that all ranks refuse has changed nothing. After any other failure they are out of step,
// and the group ends.
absl::Status Settle(const absl::Status& pass, RankGroup& group) {
  if (pass.ok()) return pass;
  if (absl::IsInvalidArgument(pass) || absl::IsResourceExhausted(pass)) {
    const std::string own = pass.ToString();
    const absl::StatusOr<std::vector<std::string>> all = group.Exchange(own);
    if (all.ok() && std::ranges::count(*all, own) == group.size()) return absl::OkStatus();
  }
  group.Fail(pass);
  return group.AwaitEnd();
}

class Recorder {
 public:
  explicit Recorder(RankGroup& group) : group_(group) {}

  Word NewId() { return ++last_id_; }
  void Put(Word word) { bytes_.append(reinterpret_cast<const char*>(&word), sizeof(word)); }
  void PutList(const auto& words) {
    Put(words.size());
    for (const Word word : words) Put(word);
  }
  // Ends a call with these words.
  void Finish(std::initializer_list<Word> words) {
    for (const Word word : words) Put(word);
    if (bytes_.size() >= kMaxHeldBytes) Send().IgnoreError();  // The next pass fails too.
  }
  absl::Status Send() { return group_.SendWork(std::exchange(bytes_, {})); }

 private:
  RankGroup& group_;
  std::string bytes_;
  Word last_id_ = 0;
};

// A state or a block that the other ranks have too, and drop with it.
template <class Base, Call kDrop>
struct Mirrored : Base {
  Mirrored(std::unique_ptr<Base> own, Recorder& recorder)
      : own(std::move(own)), recorder(recorder), id(recorder.NewId()) {}
  ~Mirrored() override { recorder.Finish({kDrop, id}); }

  static const Mirrored& From(const Base& base) { return static_cast<const Mirrored&>(base); }

  const std::unique_ptr<Base> own;
  Recorder& recorder;
  const Word id;
};

struct LedState : Mirrored<SequenceState, kDropState> {
  using Mirrored::Mirrored;
  int length() const override { return own->length(); }
  int resumable_length() const override { return own->resumable_length(); }
};

struct LedBlock : Mirrored<StateBlock, kDropBlock> {
  using Mirrored::Mirrored;
  bool resumable() const override { return own->resumable(); }
  bool in_use() const override { return own->in_use(); }
};

class Leader : public Engine {
 public:
  Leader(std::unique_ptr<Engine> engine, RankGroup& group)
      : engine_(std::move(engine)), group_(group), recorder_(group) {}

  const EngineInfo& info() const override { return engine_->info(); }
  Backend& backend() override { return engine_->backend(); }
  int free_tokens() const override { return engine_->free_tokens(); }
  uint64_t progress() const override { return engine_->progress(); }

  absl::StatusOr<std::unique_ptr<SequenceState>> NewState() override {
    absl::StatusOr<std::unique_ptr<SequenceState>> own = engine_->NewState();
    if (!own.ok()) {
      recorder_.Finish({kNewState, 0, false});
      return own;
    }
    auto state = std::make_unique<LedState>(*std::move(own), recorder_);
    recorder_.Finish({kNewState, state->id, true});
    return state;
  }

  bool Reserve(SequenceState& state, int length) override {
    const auto& led = LedState::From(state);
    const bool reserved = engine_->Reserve(*led.own, length);
    recorder_.Finish({kReserve, led.id, length, reserved});
    return reserved;
  }

  absl::StatusOr<StepOutputs> Forward(const StackedStep& step) override {
    recorder_.Put(kForward);
    recorder_.Put(free_tokens());
    const StackedStep own = WriteStep(step);
    RETURN_IF_ERROR(recorder_.Send());
    absl::StatusOr<StepOutputs> outputs = engine_->Forward(own);
    RETURN_IF_ERROR(Settle(outputs.status(), group_));
    return outputs;
  }

  absl::Status Commit(SequenceState& state, int rows) override {
    const auto& led = LedState::From(state);
    const absl::Status status = engine_->Commit(*led.own, rows);
    recorder_.Finish({kCommit, led.id, rows, status.ok()});
    return status;
  }

  // The others run the blocks with it. Only this rank has the logits, and draws from them.
  absl::StatusOr<std::vector<DraftBlock>> Draft(std::span<const DraftRequest> requests) override {
    std::vector<DraftRequest> own(requests.begin(), requests.end());
    recorder_.Put(kDraft);
    recorder_.Put(own.size());
    for (DraftRequest& request : own) {
      recorder_.Put(LedState::From(*request.state).id);
      recorder_.Put(request.anchor);
      request.state = LedState::From(*request.state).own.get();
    }
    RETURN_IF_ERROR(recorder_.Send());
    absl::StatusOr<std::vector<DraftBlock>> blocks = engine_->Draft(own);
    RETURN_IF_ERROR(Settle(blocks.status(), group_));
    return blocks;
  }

  std::unique_ptr<StateBlock> Snapshot(const SequenceState& state, int index) override {
    const auto& led = LedState::From(state);
    auto block = std::make_unique<LedBlock>(engine_->Snapshot(*led.own, index), recorder_);
    recorder_.Finish({kSnapshot, led.id, index, block->id});
    return block;
  }

  absl::Status Restore(SequenceState& state, std::span<const StateBlock* const> blocks) override {
    const auto& led = LedState::From(state);
    std::vector<const StateBlock*> own;
    std::vector<Word> ids;
    for (const StateBlock* block : blocks) {
      own.push_back(LedBlock::From(*block).own.get());
      ids.push_back(LedBlock::From(*block).id);
    }
    const absl::Status status = engine_->Restore(*led.own, own);
    recorder_.Put(kRestore);
    recorder_.PutList(ids);
    recorder_.Finish({led.id, status.ok()});
    return status;
  }

 private:
  // Returns the step in terms of this rank's own states.
  StackedStep WriteStep(StackedStep step) {
    recorder_.Put(step.groups.size());
    for (RowGroup& group : step.groups) {
      recorder_.Put(static_cast<Word>(group.row_state));
      recorder_.Put(group.states.size());
      for (SequenceState*& state : group.states) {
        recorder_.Put(LedState::From(*state).id);
        state = LedState::From(*state).own.get();
      }
      recorder_.PutList(group.tokens);
      recorder_.Put(group.tentative_rows);
      recorder_.Put(group.waypoint);
    }
    recorder_.PutList(step.logit_rows);
    recorder_.PutList(step.tap_layers);
    return step;
  }

  std::unique_ptr<Engine> engine_;
  RankGroup& group_;
  Recorder recorder_;
};

class Follower {
 public:
  Follower(Engine& engine, RankGroup& group) : engine_(engine), group_(group) {}

  absl::Status Run() {
    for (;;) {
      ASSIGN_OR_RETURN(const std::string work, group_.ReceiveWork());
      for (unread_ = work; !unread_.empty();) RETURN_IF_ERROR(Repeat(Next()));
    }
  }

 private:
  absl::Status Repeat(Word call) {
    switch (call) {
      case kNewState: {
        absl::StatusOr<std::unique_ptr<SequenceState>> state = engine_.NewState();
        const bool made = state.ok();
        if (const Word id = Next(); made) states_[id] = *std::move(state);
        return Expect("a new state", made);
      }
      case kDropState:
        states_.erase(Next());
        return absl::OkStatus();
      case kReserve: {
        ASSIGN_OR_RETURN(SequenceState* const state, Find(states_));
        return Expect("a reservation", engine_.Reserve(*state, Next()));
      }
      case kForward: {
        RETURN_IF_ERROR(Expect("the free cache", engine_.free_tokens()));
        ASSIGN_OR_RETURN(const StackedStep step, ReadStep());
        return AwaitPass(engine_.Forward(step).status());
      }
      case kCommit: {
        ASSIGN_OR_RETURN(SequenceState* const state, Find(states_));
        return Expect("a commit", engine_.Commit(*state, Next()).ok());
      }
      case kSnapshot: {
        ASSIGN_OR_RETURN(const SequenceState* const state, Find(states_));
        const Word index = Next();
        if (index < 0 || index >= state->length() / engine_.info().block_tokens) {
          return absl::InternalError(absl::StrCat("out of step: the leader shares block ", index,
                                                  " of a sequence with ", state->length(),
                                                  " tokens here"));
        }
        std::unique_ptr<StateBlock> block = engine_.Snapshot(*state, index);
        blocks_[Next()] = std::move(block);
        return absl::OkStatus();
      }
      case kDropBlock:
        blocks_.erase(Next());
        return absl::OkStatus();
      case kRestore: {
        std::vector<const StateBlock*> blocks(NextCount());
        for (const StateBlock*& block : blocks) {
          ASSIGN_OR_RETURN(block, Find(blocks_));
        }
        ASSIGN_OR_RETURN(SequenceState* const state, Find(states_));
        return Expect("a restored state", engine_.Restore(*state, blocks).ok());
      }
      case kDraft: {
        std::vector<DraftRequest> requests(NextCount());
        for (DraftRequest& request : requests) {
          ASSIGN_OR_RETURN(request.state, Find(states_));
          request.anchor = Next();
        }
        return AwaitPass(engine_.Draft(requests).status());
      }
      default:
        return absl::InternalError(absl::StrCat("the leader made the unknown call ", call));
    }
  }

  // A follower reads no results, so only a wait shows it that its device has failed. The others
  // would hang in this pass, and no next one would come.
  absl::Status AwaitPass(const absl::Status& started) {
    return Settle(started.ok() ? engine_.backend().Synchronize() : started, group_);
  }

  absl::StatusOr<StackedStep> ReadStep() {
    StackedStep step = {.groups = std::vector<RowGroup>(NextCount())};
    for (RowGroup& group : step.groups) {
      group.row_state = static_cast<RowState>(Next());
      group.states.resize(NextCount());
      for (SequenceState*& state : group.states) {
        ASSIGN_OR_RETURN(state, Find(states_));
      }
      group.tokens = NextList();
      group.tentative_rows = Next();
      group.waypoint = Next() != 0;
    }
    step.logit_rows = NextList();
    step.tap_layers = NextList();
    return step;
  }

  // Zeros follow the end.
  Word Next() {
    Word word = 0;
    unread_.remove_prefix(unread_.copy(reinterpret_cast<char*>(&word), sizeof(word)));
    return word;
  }

  size_t NextCount() {
    const size_t count = Next();
    return std::min(count, unread_.size() / sizeof(Word));
  }

  std::vector<int> NextList() {
    std::vector<int> list(NextCount());
    for (int& each : list) each = Next();
    return list;
  }

  // What the next word names.
  template <class T>
  absl::StatusOr<T*> Find(const std::unordered_map<Word, std::unique_ptr<T>>& things) {
    const auto found = things.find(Next());
    if (found == things.end()) return absl::InternalError("the leader named an unknown state");
    return found->second.get();
  }

  // Compares this rank's result with the leader's, which is the next word.
  absl::Status Expect(std::string_view what, Word own) {
    const Word leaders = Next();
    if (own == leaders) return absl::OkStatus();
    return absl::InternalError(
        absl::StrCat("out of step: ", what, " is ", own, " here but ", leaders, " on rank 0"));
  }

  Engine& engine_;
  RankGroup& group_;
  std::string_view unread_;
  std::unordered_map<Word, std::unique_ptr<StateBlock>> blocks_;
  std::unordered_map<Word, std::unique_ptr<SequenceState>> states_;
};

}  // namespace

std::unique_ptr<Engine> Lead(std::unique_ptr<Engine> engine, RankGroup& group) {
  return std::make_unique<Leader>(std::move(engine), group);
}

absl::Status Follow(Engine& engine, RankGroup& group) {
  group.Fail(Follower(engine, group).Run());
  return group.AwaitEnd();
}

}  // namespace tandem
