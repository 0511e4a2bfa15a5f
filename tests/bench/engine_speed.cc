// Usage: engine_speed FOLDER THREADS STREAMS PROMPT_TOKENS STEPS [REPEATS]
//
// Times the engine called directly, with no router, scheduler or sampling: for tuning kernels.

#include <algorithm>
#include <chrono>
#include <iostream>
#include <string>

#include "absl/strings/str_format.h"
#include "engine/load.h"
#include "kernels/cpu/cpu_backend.h"
#include "tests/status_helpers.h"

namespace tandem {
namespace {

double Seconds(Engine& engine, const StackedStep& step) {
  const auto start = std::chrono::steady_clock::now();
  Must(engine.Forward(step));
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

void Measure(Engine& engine, int streams, int prompt_tokens, int steps) {
  std::vector<std::unique_ptr<SequenceState>> states;
  StackedStep decode = {.groups = {{RowState::kPerSequence}}};
  double prefill_seconds = 0;
  for (int stream = 0; stream < streams; ++stream) {
    SequenceState* state = states.emplace_back(Must(engine.NewState())).get();
    while (state->length() < prompt_tokens) {
      const int rows = std::min(engine.info().max_rows, prompt_tokens - state->length());
      const RowGroup chunk = {RowState::kShared, {state}, std::vector<TokenId>(rows, stream)};
      prefill_seconds += Seconds(engine, {.groups = {chunk}, .logit_rows = {rows - 1}});
    }
    decode.groups[0].states.push_back(state);
    decode.groups[0].tokens.push_back(stream);
    decode.logit_rows.push_back(stream);
  }
  double decode_seconds = 0;
  for (int step = 0; step < steps; ++step) decode_seconds += Seconds(engine, decode);
  std::cout << absl::StrFormat("prefill %.0f tokens/s, decode %.1f tokens/s\n",
                               streams * prompt_tokens / prefill_seconds,
                               streams * steps / decode_seconds);
}

}  // namespace
}  // namespace tandem

int main(int argc, char** argv) {
  if (argc != 6 && argc != 7) {
    std::cerr << "usage: engine_speed FOLDER THREADS STREAMS PROMPT_TOKENS STEPS [REPEATS]\n";
    return 2;
  }
  const auto number = [&](int index) { return index < argc ? std::stoi(argv[index]) : 3; };
  const tandem::LoadedEngine loaded = tandem::Must(
      tandem::LoadEngine(argv[1], NewCpuBackend(tandem::Precision::kBFloat16, number(2))));
  for (int repeat = 0; repeat < number(6); ++repeat) {
    tandem::Measure(*loaded.engine, number(3), number(4), number(5));
  }
}
