// Times each layer of a decode step on the CPU, at several lengths of context, and prints one JSON
// object. The weights are synthetic, and the cache is filled with noise in place of a long prefill.

#include <bit>
#include <chrono>
#include <iostream>
#include <numeric>
#include <random>

#include "absl/flags/flag.h"
#include "absl/flags/parse.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "engine/load.h"
#include "kernels/cpu/cpu_backend.h"
#include "tests/status_helpers.h"

ABSL_FLAG(std::string, model, "", "A folder with a config.json");
ABSL_FLAG(std::vector<std::string>, contexts, {"2000"}, "Their steps take turns");
ABSL_FLAG(int, steps, 32, "Decode steps to time at each context");
ABSL_FLAG(int, threads, 0, "0 is one for each core");

namespace tandem {
namespace {

using Clock = std::chrono::steady_clock;

// Values between -1 and 1, whether they are read as float32 or as bfloat16.
std::unique_ptr<Buffer> Noise(Backend& backend, size_t bytes) {
  std::unique_ptr<Buffer> buffer = Must(backend.Allocate(bytes + sizeof(float)));
  std::mt19937 random(1);
  const Tensor values = buffer->View(1, bytes / sizeof(float));
  for (float& value : std::span(values.data, values.size())) {
    value = std::bit_cast<float>(static_cast<uint32_t>(random() & 0x80FF80FF) | 0x3E003E00);
  }
  return buffer;
}

void Measure() {
  std::vector<int> contexts;
  for (const std::string& text : absl::GetFlag(FLAGS_contexts)) contexts.push_back(std::stoi(text));
  const int steps = absl::GetFlag(FLAGS_steps);
  const auto backend = NewCpuBackend(Precision::kBFloat16, absl::GetFlag(FLAGS_threads));
  const LoadOptions options = {.synthetic_weights = true};
  const LoadedModel model = Must(LoadWeights(absl::GetFlag(FLAGS_model), *backend, options));
  const ModelSizes& sizes = model.sizes;

  const int blocks = (std::ranges::max(contexts) + steps) / sizes.block_tokens + 1;
  std::vector<int32_t> pages(blocks * sizes.block_tokens / kPageTokens);
  std::iota(pages.begin(), pages.end(), 0);
  const auto cache = Noise(*backend, pages.size() * sizes.cache.page_bytes);
  const auto slot = Noise(*backend, sizes.slot_bytes);
  const auto scratch = Must(backend->Allocate(sizeof(float) * sizes.scratch_columns));
  const auto logits = Must(backend->Allocate(sizeof(float) * sizes.shape.vocab_size));

  std::vector<std::string> records;
  for (int step = -1; step < steps; ++step) {
    for (const int context : contexts) {
      const TokenId token = (step + 1) * 97 % sizes.shape.vocab_size;
      const RowRange range = {0, 1, context + step, pages};
      std::vector<double> seconds;  // Each layer, then the head.
      Clock::time_point last = Clock::now();
      const Pass::Tap lap = [&](int /*layer*/, Tensor /*output*/) {
        const Clock::time_point now = Clock::now();
        seconds.push_back(std::chrono::duration<double>(now - std::exchange(last, now)).count());
      };
      backend->BeginPass({&range, 1});
      CHECK_OK(model.model->Forward({.backend = *backend,
                                     .ranks = *options.ranks,
                                     .tokens = {&token, 1},
                                     .ranges = {&range, 1},
                                     .cache = {cache->data(), &sizes.cache},
                                     .scratch = scratch->View(1, sizes.scratch_columns),
                                     .slots = {slot->data()},
                                     .tap = &lap},
                                    std::array{0}, logits->View(1, sizes.shape.vocab_size)));
      backend->EndPass();
      lap(sizes.shape.layers, {});
      CHECK(std::isfinite(*logits->View(1, 1).data));
      if (step < 0) continue;  // It warms up.
      records.push_back(absl::StrFormat(R"({"context": %d, "seconds": [%s]})", context,
                                        absl::StrJoin(seconds, ", ")));
    }
  }
  std::cout << absl::StrFormat(R"({"class": "%s", "steps": [%s]})", backend->numeric_class(),
                               absl::StrJoin(records, ", "))
            << "\n";
}

}  // namespace
}  // namespace tandem

int main(int argc, char** argv) {
  absl::ParseCommandLine(argc, argv);
  tandem::Measure();
}
