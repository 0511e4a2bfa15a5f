// Generates at random under constraints, for tests/router/sampling/grammar/test_random_walks.py and
// for timing. Usage: grammar_driver TOKENIZER_FOLDER WALKS. Each line of input is a JSON object
// with a json_schema, regex, grammar or structural tag; each line of output has an error, or the
// texts that finished. A line that also has `texts` gets `matches`, which says which of them are
// allowed, and `checks`, the error that each gets when it is checked as a whole output, or "". A
// line that has
// `"timed": true` gets `compile_cpu_ms`.

#include <algorithm>
#include <bit>
#include <chrono>
#include <ctime>
#include <future>
#include <iostream>
#include <nlohmann/json.hpp>
#include <random>

#include "absl/log/check.h"
#include "proto/runtime/files.h"
#include "router/sampling/grammar/compile_server.h"
#include "router/sampling/grammar/grammar_compiler.h"
#include "router/sampling/grammar/xgrammar_adapter.h"
#include "router/sampling/schema/output_schemas.h"
#include "router/text/tokenizer/detokenizer.h"

namespace tandem {
namespace {

using Clock = std::chrono::steady_clock;

constexpr int kMaxTokens = 300;

// Processor time, which a busy machine distorts less than wall time.
double ThreadMicroseconds() {
  timespec now;
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
  return now.tv_sec * 1e6 + now.tv_nsec / 1e3;
}

// A third of the draws are among the tokens that could close something, so that walks finish.
TokenId Draw(const Tokenizer& tokenizer, const std::vector<uint32_t>& mask, std::mt19937& random) {
  std::vector<TokenId> allowed, closing;
  for (size_t word = 0; word < mask.size(); ++word) {
    for (uint32_t bits = mask[word]; bits != 0; bits &= bits - 1) {
      const TokenId token = word * 32 + std::countr_zero(bits);
      allowed.push_back(token);
      const std::string_view piece = tokenizer.Piece(token);
      if (piece.empty() || std::string_view("\"]},@").find(piece[0]) != std::string_view::npos) {
        closing.push_back(token);
      }
    }
  }
  CHECK(!allowed.empty()) << "a dead end";
  const std::vector<TokenId>& pool = !closing.empty() && random() % 3 == 0 ? closing : allowed;
  return pool[random() % pool.size()];
}

bool MatchesWhole(const Tokenizer& tokenizer, const GrammarState& start, std::string_view text) {
  std::vector<TokenId> tokens = tokenizer.EncodeBareText(text).value();
  tokens.push_back(tokenizer.size());  // The end token.
  const std::unique_ptr<GrammarState> state = start.Clone();
  return std::ranges::all_of(tokens, [&](TokenId token) {
    const bool allowed = (state->Mask()[token / 32] >> (token % 32) & 1) != 0;
    CHECK_EQ(state->Accept(token), allowed) << "token " << token << " of " << text;
    return allowed;
  });
}

// Compiles and loads the grammar again in this thread, whose processor time can be read.
double CompileCpuMilliseconds(const Tokenizer& tokenizer, const GrammarSpec& spec) {
  static const XGrammarAdapter adapter(
      GrammarVocabulary::Of(tokenizer, tokenizer.size() + 1, {tokenizer.size()}), /*mask_bytes=*/0,
      std::make_shared<MemoryAccount>(SIZE_MAX));
  const double before = ThreadMicroseconds();
  CHECK_OK(adapter.Load(adapter.Compile(spec).value()));
  return std::round((ThreadMicroseconds() - before) / 100) / 10;
}

Json Answer(const Tokenizer& tokenizer, GrammarCompiler& compiler, const Json& request, int walks) {
  GrammarSpec spec;
  if (request.contains("regex")) spec.kind = GrammarSpec::Kind::kRegex;
  if (request.contains("grammar")) spec.kind = GrammarSpec::Kind::kEbnf;
  if (request.contains("tag")) spec.kind = GrammarSpec::Kind::kStructuralTag;
  spec.text = spec.kind == GrammarSpec::Kind::kJsonSchema ? request.front().dump()
                                                          : request.front().get<std::string>();

  const Clock::time_point began = Clock::now();
  auto promise = std::make_shared<std::promise<absl::StatusOr<std::unique_ptr<GrammarState>>>>();
  compiler.Compile(spec, /*tenant=*/"",
                   [promise](auto state) { promise->set_value(std::move(state)); });
  const auto start = promise->get_future().get();
  if (!start.ok()) return {{"error", start.status().message()}};
  Json answer = {
      {"compile_ms",
       std::round(std::chrono::duration<double, std::milli>(Clock::now() - began).count())}};

  if (request.value("timed", false))
    answer["compile_cpu_ms"] = CompileCpuMilliseconds(tokenizer, spec);

  if (request.contains("texts")) {
    for (const std::string text : request["texts"]) {
      answer["matches"].push_back(MatchesWhole(tokenizer, **start, text));
      if (const std::shared_ptr<const OutputSchemas> schemas = (*start)->strict_schemas()) {
        StepBudget budget;
        answer["checks"].push_back(schemas->Check(/*tool=*/"", text, budget).message());
      }
    }
    return answer;
  }

  std::mt19937 random(0);
  std::vector<double> times;
  std::vector<std::string> texts;
  for (int walk = 0; walk < walks; ++walk) {
    const std::unique_ptr<GrammarState> state = (*start)->Clone();
    Detokenizer detokenizer(tokenizer, {});
    std::string text;
    for (int step = 0; step < kMaxTokens && !state->complete(); ++step) {
      const double before = ThreadMicroseconds();
      const std::vector<uint32_t> mask = state->Mask();
      times.push_back(std::round(ThreadMicroseconds() - before));
      if (!state->status().ok()) return {{"error", state->status().message()}};
      const TokenId token = Draw(tokenizer, mask, random);
      CHECK(state->Accept(token)) << "token " << token << " after " << text;
      if (token < tokenizer.size()) text += detokenizer.Add(token);
    }
    if (state->complete()) texts.push_back(text + detokenizer.Finish());
  }
  std::ranges::sort(times);
  if (!times.empty()) {
    answer["mask_us"] = {{"median", times[times.size() / 2]},
                         {"p99", times[times.size() * 99 / 100]}};
  }
  answer["texts"] = texts;
  return answer;
}

}  // namespace
}  // namespace tandem

int main(int argc, char** argv) {
  tandem::RunIfCompileServer(argc, argv);
  CHECK_EQ(argc, 3) << "usage: grammar_driver TOKENIZER_FOLDER WALKS";
  const auto tokenizer = tandem::Tokenizer::Load(argv[1]);
  CHECK_OK(tokenizer);
  const int end_token = (*tokenizer)->size();
  tandem::GrammarCompiler compiler(**tokenizer, end_token + 1, {end_token},
                                   {.cpu_time = std::chrono::minutes(2)});
  for (std::string line; std::getline(std::cin, line);) {
    std::cout << tandem::Answer(**tokenizer, compiler, tandem::Json::parse(line),
                                std::stoi(argv[2]))
              << '\n'
              << std::flush;
  }
}
