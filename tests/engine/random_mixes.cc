#include "tests/engine/random_mixes.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <deque>
#include <filesystem>
#include <map>
#include <random>

#include "engine/checkpoint/config.h"
#include "tests/engine/random_adapter.h"
#include "tests/status_helpers.h"
#include "tests/temporary_folder.h"

namespace tandem {
namespace {

constexpr int kTracks = kTinyLimits.max_sequences;
constexpr int kMaxChunk = 30;
constexpr int kMaxLength = 300;  // Past two of the largest blocks.
constexpr size_t kMaxPrefixes = 6;

using Logits = std::vector<float>;

// Committed rows.
struct History {
  AdapterId adapter = kNoAdapter;
  std::vector<TokenId> tokens;
  std::vector<Logits> logits;
  std::map<int, DraftBlock> drafts;  // By the length at which each was made.
};

// With its anchor always token 0.
DraftRequest GreedyDraft(SequenceState& state) {
  static const SamplingSettings kGreedy = {.temperature = 0};
  return {&state, 0, {.settings = &kGreedy}};
}

struct Track {
  std::unique_ptr<SequenceState> state;
  History history;  // It ends with the tentative rows.
  int tentative_rows = 0;
};

struct Prefix {
  std::vector<const StateBlock*> Chain() const {
    std::vector<const StateBlock*> chain(blocks.size());
    std::ranges::transform(blocks, chain.begin(), [](auto& block) { return block.get(); });
    return chain;
  }

  std::vector<std::unique_ptr<StateBlock>> blocks;
  History history;
};

History Head(History history, int length) {
  history.tokens.resize(length);
  history.logits.resize(length);
  history.drafts.erase(history.drafts.upper_bound(length), history.drafts.end());
  return history;
}

class Mixer {
 public:
  // `plain` is a second engine of the same model. Both have the adapters from 1 to `adapters`.
  Mixer(Engine& engine, Engine& plain, int adapters)
      : engine_(engine), plain_(plain), adapters_(adapters) {
    for (Track& track : tracks_) StartEmpty(track);
  }

  void RunPass() {
    StackedStep step;
    std::vector<Track*> drafting;
    std::vector<Track*> owners;  // Of each row.
    for (Track& track : tracks_) {
      if (track.tentative_rows > 0 && !OneIn(4)) Commit(track);
      if (track.history.tokens.size() > kMaxLength - kMaxChunk || OneIn(40)) Restart(track);
      if (track.tentative_rows > 0) continue;
      if (OneIn(3)) Remember(track);
      if (engine_.info().draft_block > 0 && OneIn(2)) drafting.push_back(&track);
      owners.insert(owners.end(), AddRows(track, step), &track);
    }
    if (owners.empty()) return;
    if (!drafting.empty()) Draft(drafting);
    for (size_t row = 0; row < owners.size(); ++row) step.logit_rows.push_back(row);
    const Logits all = Must(engine_.backend().Download(Must(engine_.Forward(step)).logits));
    auto next = all.begin();
    for (Track* owner : owners) {
      owner->history.logits.emplace_back(next, next + engine_.vocab_size());
      next += engine_.vocab_size();
    }
  }

  bool covered() const { return restores_ > 0 && partial_commits_ > 0; }

  void Finish() {
    for (const Track& track : tracks_) Compare(track.history);
    EXPECT_TRUE(covered());
  }

 private:
  int Below(int end) { return random_() % end; }
  bool OneIn(int count) { return Below(count) == 0; }

  // Neighbours that decode share a group. Returns the number of rows.
  int AddRows(Track& track, StackedStep& step) {
    const int rows = OneIn(3) ? 1 : 1 + Below(kMaxChunk);
    const RowState kind = rows == 1 ? RowState::kPerSequence : RowState::kShared;
    if (rows > 1 || step.groups.empty() || step.groups.back().row_state != kind) {
      step.groups.push_back({kind});
    }
    RowGroup& group = step.groups.back();
    group.states.push_back(track.state.get());
    for (int row = 0; row < rows; ++row) {
      group.tokens.push_back(track.history.tokens.emplace_back(Below(engine_.vocab_size())));
    }
    if (rows > 1 && OneIn(2)) track.tentative_rows = group.tentative_rows = 1 + Below(rows);
    group.mid_prompt = rows > 1 && track.tentative_rows == 0 && OneIn(2);
    return rows;
  }

  void Draft(const std::vector<Track*>& tracks) {
    std::vector<DraftRequest> requests(tracks.size());
    std::ranges::transform(tracks, requests.begin(),
                           [](Track* track) { return GreedyDraft(*track->state); });
    const std::vector<DraftBlock> blocks = Must(engine_.Draft(requests));
    for (size_t i = 0; i < tracks.size(); ++i) {
      tracks[i]->history.drafts[tracks[i]->state->length()] = blocks[i];
    }
  }

  void Commit(Track& track) {
    const int kept = Below(track.tentative_rows + 1);
    if (kept > 0 && kept < track.tentative_rows) ++partial_commits_;
    EXPECT_EQ(ErrorOf(engine_.cache().Commit(*track.state, kept)), "");
    const int length = std::ssize(track.history.tokens) - track.tentative_rows + kept;
    EXPECT_EQ(track.state->length(), length);
    track.history = Head(std::move(track.history), length);
    track.tentative_rows = 0;
  }

  void Remember(const Track& track) {
    const int block_tokens = engine_.info().block_tokens;
    Prefix prefix;
    for (int index = 0; index < track.state->length() / block_tokens; ++index) {
      prefix.blocks.push_back(engine_.cache().Share(*track.state, index));
    }
    prefix.blocks.resize(engine_.cache().CountResumable(prefix.Chain()));
    if (prefix.blocks.empty()) return;
    EXPECT_TRUE(prefix.blocks.back()->in_use());
    prefix.history = Head(track.history, prefix.blocks.size() * block_tokens);
    prefixes_.push_back(std::move(prefix));
    if (prefixes_.size() > kMaxPrefixes) prefixes_.pop_front();
  }

  void StartEmpty(Track& track) {
    track.history.adapter = ++empty_starts_ % (adapters_ + 1);
    track.state = Must(engine_.NewState(track.history.adapter));
  }

  // Drops the sequence, tentative rows and all, and starts one that is empty or has a prefix.
  void Restart(Track& track) {
    Compare(track.history);
    track = {};
    if (prefixes_.empty() || (restores_ > 0 && OneIn(3))) return StartEmpty(track);
    const Prefix& prefix = prefixes_[Below(prefixes_.size())];
    track.state = Must(engine_.NewState(prefix.history.adapter));
    std::vector<const StateBlock*> chain = prefix.Chain();
    chain.resize(std::min<size_t>(chain.size(), (kMaxLength - 100) / engine_.info().block_tokens));
    chain.resize(engine_.cache().CountResumable(chain));
    EXPECT_EQ(ErrorOf(engine_.cache().Restore(*track.state, chain)), "");
    track.history = Head(prefix.history, chain.size() * engine_.info().block_tokens);
    if (!chain.empty()) ++restores_;
  }

  void Compare(const History& history) {
    const std::unique_ptr<SequenceState> state = Must(plain_.NewState(history.adapter));
    for (int at = 0; at < history.tokens.size(); ++at) {
      if (const auto made = history.drafts.find(at); made != history.drafts.end()) {
        const DraftBlock expected = Must(plain_.Draft(std::array{GreedyDraft(*state)}))[0];
        // An MTP layer needs a position before the anchor.
        if (at > 0) {
          ASSERT_EQ(expected.tokens.size(), plain_.info().draft_block);
        }
        ASSERT_EQ(made->second.tokens, expected.tokens) << "at position " << at;
        ASSERT_EQ(made->second.confidence, expected.confidence) << "at position " << at;
      }
      const Logits expected = Must(plain_.ForwardToken(history.tokens[at], at, *state));
      // In so many rows, two logits may be equal by chance.
      ASSERT_FALSE(expected[0] == expected[1] && expected[1] == expected[2])
          << "the logits say nothing";
      ASSERT_EQ(history.logits[at], expected) << "at position " << at;
    }
  }

  Engine& engine_;
  Engine& plain_;
  const int adapters_;
  int empty_starts_ = 0;
  std::mt19937 random_{1};
  std::array<Track, kTracks> tracks_;
  std::deque<Prefix> prefixes_;
  int restores_ = 0;
  int partial_commits_ = 0;
};

}  // namespace

std::vector<std::string> TinyConfigs() {
  std::vector<std::string> names;
  for (const auto& file : std::filesystem::directory_iterator(TANDEM_TINY_CONFIGS)) {
    names.push_back(file.path().stem());
  }
  std::ranges::sort(names);
  return names;
}

std::unique_ptr<Engine> LoadTinyConfig(const std::string& config,
                                       const std::shared_ptr<Backend>& backend,
                                       const EngineLimits& limits) {
  return LoadTinyConfigWith(config, backend, {.limits = limits});
}

std::unique_ptr<Engine> LoadTinyConfigWith(const std::string& config,
                                           const std::shared_ptr<Backend>& backend,
                                           LoadOptions options) {
  const TemporaryFolder folder;
  const TemporaryFolder draft;
  const std::filesystem::path configs(TANDEM_TINY_CONFIGS);
  std::filesystem::copy(configs / (config + ".json"), folder.path() / "config.json");
  options.synthetic_weights = true;
  if (const auto drafter = configs / "../drafters" / (config + ".json"); exists(drafter)) {
    std::filesystem::copy(drafter, draft.path() / "config.json");
    options.draft = draft.path();
  }
  const Config text = Must(Config::Read(folder.path() / "config.json")).Text();
  options.drafts_with_mtp =
      text.Has("num_nextn_predict_layers") || text.Has("mtp_num_hidden_layers");
  // The limit is there to keep the slots of fixed state few.
  if (Must(PlanModel(folder.path(), *backend, options, 1)).sizes.slot_bytes == 0) {
    options.limits.max_sequences = 0;
  }
  return Must(LoadEngine(folder.path(), backend, options)).engine;
}

void CheckRandomMixes(const std::string& config, const std::shared_ptr<Backend>& backend,
                      int passes, int adapters) {
  CheckRandomMixes(*LoadTinyConfig(config, backend), *LoadTinyConfig(config, backend), passes,
                   adapters);
}

void CheckRandomMixes(Engine& engine, Engine& plain, int passes, int adapters) {
  for (AdapterId id = 1; id <= adapters; ++id) {
    const LoraAdapter adapter = RandomAdapter(engine, /*rank=*/7 * id - 4, id, /*step=*/id);
    for (Engine* one : {&engine, &plain}) ASSERT_EQ(Must(one->LoadAdapter(adapter)), id);
  }
  {
    Mixer mixer(engine, plain, adapters);
    for (int pass = 0; pass < 10 * passes && !testing::Test::HasFailure(); ++pass) {
      if (pass >= passes && mixer.covered()) break;
      mixer.RunPass();
    }
    mixer.Finish();
  }
  EXPECT_EQ(engine.cache().free_tokens(), engine.info().cache_tokens);
}

}  // namespace tandem
