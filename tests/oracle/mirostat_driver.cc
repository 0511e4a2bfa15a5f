// Usage: mirostat_driver MODEL ROWS TAU ETA TEMPERATURE SEED PROMPT_ID...
//
// Generates with Mirostat as a worker and a router do between them. For each row it writes the raw
// logits (float32), a byte for each token that tells whether it was kept, and then the token and mu
// (float64).

#include <array>
#include <iostream>
#include <string>

#include "engine/load.h"
#include "kernels/cpu/cpu_backend.h"
#include "router/sampling/policies.h"
#include "tests/status_helpers.h"

namespace tandem {
namespace {

template <class Values>
void Write(const Values& values) {
  std::cout.write(reinterpret_cast<const char*>(values.data()), values.size() * sizeof(values[0]));
}

void Generate(const std::vector<std::string>& arguments) {
  const auto engine = Must(LoadEngine(arguments[0], NewCpuBackend(Precision::kBFloat16, 0))).engine;
  std::vector<TokenId> tokens;
  for (size_t i = 6; i < arguments.size(); ++i) tokens.push_back(std::stoi(arguments[i]));
  MirostatSampler sampler = Must(
      MirostatSampler::Create({.temperature = std::stof(arguments[4]),
                               .mirostat = {{std::stof(arguments[2]), std::stof(arguments[3])}}},
                              {.seed = std::stoull(arguments[5]), .prompt = tokens}));

  const auto state = Must(engine->NewState());
  for (int row = 0; row < std::stoi(arguments[1]); ++row) {
    const StackedStep step = {.groups = {{RowState::kShared, {state.get()}, tokens}},
                              .logit_rows = {static_cast<int>(tokens.size()) - 1}};
    const Tensor logits = Must(engine->Forward(step)).logits;
    std::array jobs = {sampler.state().NextJob(), sampler.state().NextJob()};
    jobs[1].candidates = engine->vocab_size();
    const auto rows = Must(engine->backend().ProcessLogits(std::array{logits, logits}, jobs));
    const Candidate drawn = sampler.SampleProcessed(rows[0]).value();
    CHECK_OK(sampler.CommitToken(drawn, rows[0]));
    tokens = {drawn.token};

    std::vector<char> kept(engine->vocab_size());
    for (const Candidate& candidate : rows[1].candidates) kept[candidate.token] = 1;
    Write(Must(engine->backend().Download(logits)));
    Write(kept);
    Write(std::array{static_cast<double>(drawn.token), sampler.mu()});
  }
}

}  // namespace
}  // namespace tandem

int main(int argc, char** argv) {
  CHECK_GT(argc, 7);
  tandem::Generate({argv + 1, argv + argc});
}
