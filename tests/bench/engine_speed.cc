// Times the engine called directly, with greedy logit processing but no router or scheduler.
// It prints one JSON object.

#include <algorithm>
#include <iostream>

#include "absl/flags/parse.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "engine/load.h"
#include "tests/bench/device_flags.h"
#include "tests/engine/random_adapter.h"

ABSL_FLAG(std::string, model, "", "A model folder");
ABSL_FLAG(bool, synthetic, false, "Make the weights up");
ABSL_FLAG(bool, int8, false, "Round them to 8 bits");
ABSL_FLAG(std::vector<std::string>, cases, {"1x512"},
          "STREAMSxPROMPT_TOKENS, separated by commas. Their decode steps take turns. A case such "
          "as 16x512+8 gives each stream an adapter of its own, of rank 8.");
ABSL_FLAG(int, steps, 32, "Decode steps to time in each case");
ABSL_FLAG(int, chunk, 512, "The most rows in one pass");
ABSL_FLAG(bool, apart, false,
          "Run each case alone, in a cache that fills the device. One that does not fit has no "
          "step_seconds.");

namespace tandem {
namespace {

// Until graphs are captured and clocks have risen.
constexpr int kWarmUpSteps = 3;

// Runs the step, and returns each logit row's best token.
std::vector<TokenId> Run(Engine& engine, const StackedStep& step) {
  const Tensor logits = Must(engine.Forward(step)).logits;
  const SamplingSettings greedy = {.temperature = 0};
  std::vector<Tensor> rows(logits.rows);
  for (int row = 0; row < logits.rows; ++row) rows[row] = logits.Rows(row, 1);
  std::vector<TokenId> tokens;
  for (const ProcessedRow& row :
       Must(engine.backend().ProcessLogits(rows, std::vector(rows.size(), RowJob{&greedy})))) {
    CHECK(row.fault == RowFault::kNone) << Describe(row.fault);
    tokens.push_back(row.candidates[0].token);
  }
  return tokens;
}

struct Case {
  explicit Case(const std::string& name)
      : streams(std::stoi(name)), prompt_tokens(std::stoi(name.substr(name.find('x') + 1))) {
    if (const size_t plus = name.find('+'); plus != name.npos) rank = std::stoi(name.substr(plus));
  }

  int CacheTokens(int steps) const { return streams * (prompt_tokens + steps + 256); }

  void Prefill(Engine& engine) {
    uint32_t random = prompt_tokens;
    for (int stream = 0; stream < streams; ++stream) {
      const AdapterId adapter =
          rank == 0 ? kNoAdapter
                    : Must(engine.LoadAdapter(RandomAdapter(engine, rank, stream + 1)));
      SequenceState* state = states.emplace_back(Must(engine.NewState(adapter))).get();
      while (state->length() < prompt_tokens) {
        const int rows = std::min(engine.info().max_rows, prompt_tokens - state->length());
        RowGroup chunk = {RowState::kShared, {state}, std::vector<TokenId>(rows)};
        for (TokenId& token : chunk.tokens)
          token = (random = random * 69069 + 1) % engine.vocab_size();
        prefill_seconds += SecondsFor([&] { Run(engine, {{chunk}, {rows - 1}}); });
      }
      decode.groups[0].states.push_back(state);
      decode.groups[0].tokens.push_back(stream % engine.vocab_size());
      decode.logit_rows.push_back(stream);
    }
  }

  int streams;
  int prompt_tokens;
  int rank = 0;  // Of the adapters, if there are any.
  std::vector<std::unique_ptr<SequenceState>> states;
  StackedStep decode = {.groups = {{RowState::kPerSequence}}};
  double prefill_seconds = 0;
  std::vector<double> step_seconds;
};

void RunInTurns(Engine& engine, std::span<Case> cases, int steps) {
  for (Case& one : cases) one.Prefill(engine);
  for (int step = 0; step < steps; ++step) {
    for (Case& one : cases) {
      const double seconds =
          SecondsFor([&] { one.decode.groups[0].tokens = Run(engine, one.decode); });
      if (step >= kWarmUpSteps) one.step_seconds.push_back(seconds);
    }
  }
  for (Case& one : cases) one.states.clear();
}

void Measure() {
  const int steps = kWarmUpSteps + absl::GetFlag(FLAGS_steps);
  LoadOptions options = {.limits = {.max_batch_tokens = absl::GetFlag(FLAGS_chunk)},
                         .synthetic_weights = absl::GetFlag(FLAGS_synthetic)};
  if (absl::GetFlag(FLAGS_int8)) options.matrix_type = DType::kInt8;
  LoadedEngine loaded;
  std::vector<Case> cases;
  const bool apart = absl::GetFlag(FLAGS_apart);
  options.limits.fill_memory = apart;
  for (const std::string& name : absl::GetFlag(FLAGS_cases)) {
    const Case& added = cases.emplace_back(name);
    if (!apart) options.limits.cache_tokens += added.CacheTokens(steps);
  }
  const std::string folder = absl::GetFlag(FLAGS_model);
  const std::shared_ptr<Backend> backend = OpenFlaggedDevice();
  const ModelPlan plan = Must(PlanModel(folder, *backend, options, 1));
  const double load_seconds =
      SecondsFor([&] { loaded = Must(LoadEngine(folder, backend, options)); });

  Engine& engine = *loaded.engine;
  if (apart) {
    for (Case& one : cases) {
      if (one.CacheTokens(steps) <= engine.cache().free_tokens())
        RunInTurns(engine, {&one, 1}, steps);
    }
  } else {
    RunInTurns(engine, cases, steps);
  }
  std::cout
      << absl::StrFormat(
             R"({"class": "%s", "weight_bytes": %d, "page_bytes": %d, "load_seconds": %g, "cases": [%s]})",
             loaded.numeric_class, plan.weights.bytes, plan.sizes.cache.total_page_bytes(),
             load_seconds,
             absl::StrJoin(cases, ", ",
                           [](std::string* out, const Case& one) {
                             absl::StrAppendFormat(
                                 out, R"({"prefill_seconds": %g, "step_seconds": [%s]})",
                                 one.prefill_seconds, absl::StrJoin(one.step_seconds, ", "));
                           }))
      << "\n";
}

}  // namespace
}  // namespace tandem

int main(int argc, char** argv) {
  absl::ParseCommandLine(argc, argv);
  tandem::Measure();
}
