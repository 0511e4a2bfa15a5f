#include "worker/scheduler/speculation/speculator.h"

#include <algorithm>
#include <bit>

#include "absl/log/log.h"

namespace tandem {
namespace {

// With its anchor, a round stays short enough to be replayed as a CUDA graph.
constexpr int kMaxDraftTokens = 15;
// A router's draft whose first token is this likely makes the engine's drafter needless.
constexpr float kGoodOffer = 0.7F;
// The share of every plain pass that may be spent on finding out whether the drafter pays by now.
constexpr double kAllowance = 0.004;
constexpr double kMostCredit = 3;

bool Insists(const Chunk& chunk) {
  return chunk.slot->sequence->speculation() == v1::SPECULATION_ALWAYS;
}

float FirstChance(const Guess& guess) { return guess.size() == 0 ? 0 : guess.Survival(1)[0]; }

const Guess& BetterGuess(const Sequence& sequence) {
  const Guess& offered = sequence.offered();
  const Guess& own = sequence.own_guess();
  return own.size() == 0 || FirstChance(offered) > FirstChance(own) ? offered : own;
}

}  // namespace

// Each row of a masked round waits for a mask of its own, and gets at most one in a pass. So drafts
// gain it nothing while unmasked sequences keep the passes coming.
std::vector<Speculator::Round> Speculator::Rounds(PassPlan& plan) const {
  const bool all_masked = std::ranges::all_of(
      plan.chunks, [](const Chunk& chunk) { return chunk.slot->sequence->masked(); });
  std::vector<Round> rounds;
  for (Chunk& chunk : plan.chunks) {
    const Sequence& sequence = *chunk.slot->sequence;
    const int room = sequence.draft_room();
    if (room == 0 || chunk.rows > 1 || chunk.slot->state->length() + 1 < sequence.tokens().size()) {
      continue;
    }
    if (Insists(chunk) || all_masked || !sequence.masked()) {
      rounds.push_back({&chunk, std::min(room, kMaxDraftTokens)});
    }
  }
  return rounds;
}

void Speculator::Extend(PassPlan& plan, int pending) {
  const EngineInfo& info = engine_.info();
  plain_rows_ = plan.rows();
  expected_tokens_ = 0;
  drafter_time_ = {};
  // Rounds that await Commit break up the journal of fixed state. Its largest gap is at least this.
  const int held = info.max_sequences > 0 ? pending : 0;
  const int gap = (info.max_tentative_rows - held * (kMaxDraftTokens + 1)) / (held + 1);
  int spare_rows = std::min({plan.rows_left, plan.logit_rows_left, gap});
  std::vector<Round> rounds = Rounds(plan);
  if (rounds.empty() || spare_rows <= 0) return;
  if (info.draft_block > 0) RunDrafter(rounds, plain_rows_);

  std::vector<std::vector<float>> survivals;
  std::erase_if(rounds, [&](const Round& round) {
    const Guess& guess = BetterGuess(*round.chunk->slot->sequence);
    if (Insists(*round.chunk)) {
      spare_rows -= Attach(round, guess, std::min({guess.size(), round.most, spare_rows}));
      return true;
    }
    survivals.push_back(guess.Survival(round.most));
    return false;
  });
  const DraftLengths chosen = ChooseLengths(survivals, plan.rows(), spare_rows, costs_);
  for (size_t i = 0; i < rounds.size(); ++i) {
    Attach(rounds[i], BetterGuess(*rounds[i].chunk->slot->sequence), chosen.lengths[i]);
  }
  expected_tokens_ = chosen.tokens + (plan.rows() - plain_rows_ - chosen.rows);
}

void Speculator::RunDrafter(std::span<const Round> rounds, int plain_rows) {
  const EngineInfo& info = engine_.info();
  const bool pays = Balance(plain_rows) > 0;
  std::vector<DraftRequest> requests;
  std::vector<Sequence*> owners;
  for (const Round& round : rounds) {
    const Slot& slot = *round.chunk->slot;
    const int end = slot.state->length() + info.draft_block;
    const bool wanted =
        (pays || Insists(*round.chunk)) && FirstChance(slot.sequence->offered()) < kGoodOffer;
    if (!wanted || requests.size() == info.max_drafts() || end > info.context_length ||
        !prefixes_.Reserve(*slot.state, end)) {
      continue;
    }
    requests.push_back(
        {slot.state.get(), slot.sequence->tokens().back(), slot.sequence->DraftJob()});
    owners.push_back(slot.sequence.get());
  }
  if (requests.empty()) return;

  const auto start = std::chrono::steady_clock::now();
  const absl::StatusOr<std::vector<DraftBlock>> blocks = engine_.Draft(requests);
  drafter_time_ = std::chrono::steady_clock::now() - start;
  if (!blocks.ok()) {
    LOG_EVERY_N_SEC(WARNING, 10) << "the drafter failed: " << blocks.status().message();
    return;
  }
  for (size_t i = 0; i < owners.size(); ++i) {
    const auto& [tokens, confidence] = (*blocks)[i];
    Guess& guess = owners[i]->own_guess();
    guess.Restart(drafter_rates_);
    for (size_t at = 0; at < tokens.size(); ++at) guess.Add(tokens[at], confidence[at]);
  }
}

// Returns the tokens that it added. A draft is never worth preempting a sequence for.
int Speculator::Attach(const Round& round, const Guess& guess, int length) {
  SequenceState& state = *round.chunk->slot->state;
  if (length == 0 || !prefixes_.Reserve(state, state.length() + 1 + length)) return 0;
  round.chunk->draft = guess.First(length);
  return length;
}

void Speculator::Observe(const PassPlan& plan, std::chrono::duration<double> time) {
  const int rows = plan.rows();
  if (std::ranges::all_of(plan.chunks, [](const Chunk& chunk) { return chunk.rows == 1; })) {
    costs_.Observe(rows, time.count());
  } else {
    costs_.Interrupt();
  }
  double gain = kAllowance;
  // A request that insists pays for its own drafts.
  if (drafter_time_.count() > 0 && std::ranges::none_of(plan.chunks, Insists)) {
    const double cost = costs_.Of(rows) / costs_.Of(plain_rows_) * (1 + drafter_time_ / time);
    gain = std::max(1 + expected_tokens_ / plain_rows_ - cost, -1.0);
  }
  double& balance = Balance(plain_rows_);
  balance = std::min(balance + gain, kMostCredit);
}

double& Speculator::Balance(int plain_rows) {
  return balances_[std::min<size_t>(std::bit_width<unsigned>(plain_rows), balances_.size() - 1)];
}

}  // namespace tandem
