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

// Its request wants every draft verified, whether or not that pays.
bool Insists(const Chunk& chunk) {
  return chunk.task->sequence->speculation() == v1::SPECULATION_ALWAYS;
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
      plan.chunks, [](const Chunk& chunk) { return chunk.task->sequence->masked(); });
  std::vector<Round> rounds;
  for (Chunk& chunk : plan.chunks) {
    const Sequence& sequence = *chunk.task->sequence;
    const int room = sequence.draft_room();
    if (room == 0 || chunk.rows > 1 || chunk.task->state->length() + 1 < sequence.tokens().size()) {
      continue;
    }
    if (Insists(chunk) || all_masked || !sequence.masked()) {
      rounds.push_back({&chunk, std::min(room, kMaxDraftTokens)});
    }
  }
  return rounds;
}

bool Speculator::WouldDraftAfterDraws(std::span<Task* const> tasks) const {
  std::vector<std::vector<float>> survivals;
  int plain_rows = 0;
  for (const Task* task : tasks) {
    if (task->ended || task->rows_in_flight == 0) continue;
    ++plain_rows;
    const Sequence& sequence = *task->sequence;
    if (sequence.draft_room() <= 1) continue;
    if (sequence.speculation() == v1::SPECULATION_ALWAYS) return true;
    // A guess starts with the token that is being drawn, which needs no row of its own.
    std::vector<float>& survival =
        survivals.emplace_back(BetterGuess(sequence).Survival(1 + kMaxDraftTokens));
    if (!survival.empty()) survival.erase(survival.begin());
  }
  if (survivals.empty()) return false;
  const EngineInfo& info = engine_.info();
  if (info.draft_block > 0 && balances_[LoadLevel(plain_rows)] > 0) return true;
  return ChooseLengths(survivals, plain_rows, info.max_logit_rows - plain_rows, costs_).rows > 0;
}

bool Speculator::WantsDrafter(std::span<Task* const> running) const {
  if (engine_.info().draft_block == 0) return false;
  int streams = 0;
  bool may_speculate = false;
  bool has_prompt = false;
  for (const Task* task : running) {
    if (!task->decodes()) {
      has_prompt |= task->rows_wanted() > 1;
      continue;
    }
    ++streams;
    if (task->sequence->draft_room() == 0) continue;
    if (task->sequence->speculation() == v1::SPECULATION_ALWAYS) return true;
    may_speculate = true;
  }
  return may_speculate && !has_prompt && balances_[LoadLevel(streams)] > 0;
}

PassFacts Speculator::AddDrafts(PassPlan& plan, std::span<Task* const> running, bool may_draft) {
  const EngineInfo& info = engine_.info();
  PassFacts facts = {
      .plain_rows = plan.rows(),
      .load = plan.rows() + static_cast<int>(std::ranges::count_if(running, &Task::awaits_logits)),
      .has_forced_drafts = std::ranges::any_of(plan.chunks, Insists)};
  // Rounds that await Commit break up the journal of fixed state. Its largest gap is at least this.
  const int held =
      info.max_sequences > 0 ? std::ranges::count_if(running, &Task::awaits_commit) : 0;
  const int gap = (info.max_tentative_rows - held * (kMaxDraftTokens + 1)) / (held + 1);
  int spare_rows = std::min({plan.rows_left, plan.logit_rows_left, gap});
  std::vector<Round> rounds = Rounds(plan);
  if (rounds.empty() || spare_rows <= 0) return facts;
  if (info.draft_block > 0 && may_draft) facts.drafter_time = RunDrafter(rounds, facts.load);

  std::vector<std::vector<float>> survivals;
  std::erase_if(rounds, [&](const Round& round) {
    const Guess& guess = BetterGuess(*round.chunk->task->sequence);
    if (Insists(*round.chunk)) {
      spare_rows -= Attach(round, guess, std::min({guess.size(), round.most, spare_rows}));
      return true;
    }
    survivals.push_back(guess.Survival(round.most));
    return false;
  });
  const DraftLengths chosen = ChooseLengths(survivals, plan.rows(), spare_rows, costs_);
  for (size_t i = 0; i < rounds.size(); ++i) {
    Attach(rounds[i], BetterGuess(*rounds[i].chunk->task->sequence), chosen.lengths[i]);
  }
  const int forced_rows = plan.rows() - facts.plain_rows - chosen.rows;
  facts.expected_draft_tokens = chosen.tokens + forced_rows;
  return facts;
}

Seconds Speculator::RunDrafter(std::span<const Round> rounds, int load) {
  const EngineInfo& info = engine_.info();
  const bool pays = balances_[LoadLevel(load)] > 0;
  std::vector<DraftRequest> requests;
  std::vector<Sequence*> owners;
  for (const Round& round : rounds) {
    const Task& task = *round.chunk->task;
    const int end = task.state->length() + info.draft_block;
    const bool wanted =
        (pays || Insists(*round.chunk)) && FirstChance(task.sequence->offered()) < kGoodOffer;
    if (!wanted || requests.size() == info.max_drafts() || end > info.context_length ||
        !prefixes_.Reserve(*task.state, end)) {
      continue;
    }
    requests.push_back(
        {task.state.get(), task.sequence->tokens().back(), task.sequence->DraftJob()});
    owners.push_back(task.sequence.get());
  }
  if (requests.empty()) return Seconds::zero();

  const TimePoint start = clock_();
  const absl::StatusOr<std::vector<DraftBlock>> blocks = engine_.Draft(requests);
  const Seconds time = clock_() - start;
  if (!blocks.ok()) {
    LOG_EVERY_N_SEC(WARNING, 10) << "the drafter failed: " << blocks.status().message();
    return time;
  }
  for (size_t i = 0; i < owners.size(); ++i) {
    const auto& [tokens, confidence] = (*blocks)[i];
    Guess& guess = owners[i]->own_guess();
    guess.Restart(drafter_rates_);
    for (size_t at = 0; at < tokens.size(); ++at) guess.Add(tokens[at], confidence[at]);
  }
  return time;
}

// A draft is never worth preempting a sequence for.
int Speculator::Attach(const Round& round, const Guess& guess, int length) {
  SequenceState& state = *round.chunk->task->state;
  if (length == 0 || !prefixes_.Reserve(state, state.length() + 1 + length)) return 0;
  round.chunk->draft = guess.First(length);
  return length;
}

void Speculator::Observe(const PassFacts& pass, Seconds time) {
  if (pass.prompt_rows == 0) {
    costs_.Observe(pass.rows, time.count());
  } else {
    costs_.Interrupt();
  }
  double gain = kAllowance;
  // A request that insists pays for its own drafts.
  if (pass.drafter_time.count() > 0 && !pass.has_forced_drafts) {
    // Both as multiples of what the pass would have been without drafts. A pipeline would then have
    // run its rows as one pass for each stage, side by side.
    const int stages = engine_.info().stages;
    const double tokens = 1 + pass.expected_draft_tokens / pass.plain_rows;
    const double cost = costs_.Of(pass.rows) / costs_.Of((pass.plain_rows + stages - 1) / stages) *
                        (1 + pass.drafter_time / time);
    gain = std::max(tokens - cost, -1.0);
  }
  double& balance = balances_[LoadLevel(pass.load)];
  balance = std::min(balance + gain, kMostCredit);
}

size_t Speculator::LoadLevel(int load) const {
  return std::min<size_t>(std::bit_width<unsigned>(load), balances_.size() - 1);
}

}  // namespace tandem
