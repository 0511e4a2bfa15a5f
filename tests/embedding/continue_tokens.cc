// Usage: continue_tokens MODEL_FOLDER TOKEN...
// Prints the tokens that a server would give for this prompt with Mirostat and seed 7.

#include <iostream>
#include <string>
#include <vector>

#include "absl/status/status_macros.h"
#include "engine/load.h"
#include "kernels/cpu/cpu_backend.h"
#include "router/sampling/policies.h"

namespace {

constexpr int kOutputTokens = 16;

absl::Status Continue(const std::string& folder, const std::vector<tandem::TokenId>& prompt) {
  ASSIGN_OR_RETURN(
      const tandem::LoadedEngine loaded,
      tandem::LoadEngine(folder, tandem::NewCpuBackend(tandem::Precision::kBFloat16, 0)));
  ASSIGN_OR_RETURN(const auto state, loaded.engine->NewState());
  ASSIGN_OR_RETURN(auto sampler,
                   tandem::MirostatSampler::Create({}, {.seed = 7, .prompt = prompt}));

  std::vector<float> logits;
  for (const tandem::TokenId token : prompt) {
    ASSIGN_OR_RETURN(logits, loaded.engine->ForwardToken(token, state->length(), *state));
  }
  for (int i = 0; i < kOutputTokens; ++i) {
    ASSIGN_OR_RETURN(const tandem::TokenId token, sampler.Sample(logits));
    std::cout << token << '\n';
    ASSIGN_OR_RETURN(logits, loaded.engine->ForwardToken(token, state->length(), *state));
  }
  return absl::OkStatus();
}

}  // namespace

int main(int argc, char** argv) {
  if (argc < 3) {
    std::cerr << "usage: continue_tokens MODEL_FOLDER TOKEN...\n";
    return 2;
  }
  std::vector<tandem::TokenId> prompt;
  for (int i = 2; i < argc; ++i) prompt.push_back(std::stoi(argv[i]));
  const absl::Status status = Continue(argv[1], prompt);
  if (!status.ok()) std::cerr << "error: " << status.message() << '\n';
  return status.ok() ? 0 : 1;
}
