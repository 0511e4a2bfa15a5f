#include "deploy/cli/bench.h"

#include <algorithm>
#include <chrono>
#include <iostream>
#include <nlohmann/json.hpp>
#include <numeric>
#include <random>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "deploy/cli/client.h"
#include "deploy/cli/latency.h"
#include "proto/runtime/files.h"

namespace tandem {
namespace {

constexpr int kDefaultRequestsPerStream = 4;
constexpr uint32_t kMaxVocabulary = 1 << 24;

struct Measurement {
  double seconds = 0;
  int64_t prompt_tokens = 0;
  int64_t cached_tokens = 0;
  int64_t output_tokens = 0;
  Latencies latencies;
  // The tokens that came while all streams were decoding: from when each has had a token until the
  // first ends.
  int64_t steady_tokens = 0;
  double steady_seconds = 0;
};

// A closed loop: each request that ends starts the next.
class LoadGenerator {
 public:
  // Every field of `options` must be set.
  LoadGenerator(Client& client, const BenchOptions& options, uint32_t vocab_size)
      : client_(client), options_(options), random_(*options.seed), first_tokens_(vocab_size) {
    std::iota(first_tokens_.begin(), first_tokens_.end(), 0);
    std::ranges::shuffle(first_tokens_, random_);
  }

  absl::StatusOr<Measurement> Run() {
    start_ = std::chrono::steady_clock::now();
    for (int i = 0; i < options_.streams; ++i) StartNext();
    while (client_.open_streams() > 0) client_.Poll(absl::Seconds(1));
    RETURN_IF_ERROR(status_);
    result_.seconds = Milliseconds() / 1000;
    return std::move(result_);
  }

 private:
  double Milliseconds() const {
    const auto elapsed = std::chrono::steady_clock::now() - start_;
    return std::chrono::duration<double, std::milli>(elapsed).count();
  }

  v1::GenerateRequest NextRequest() {
    v1::GenerateRequest request;
    v1::TokenIds& prompt = *request.mutable_tokens();
    prompt.add_ids(first_tokens_[started_++ % first_tokens_.size()]);
    while (prompt.ids_size() < options_.prompt_tokens) {
      prompt.add_ids(random_() % first_tokens_.size());
    }
    request.mutable_sampling()->set_temperature(0);
    request.mutable_stopping()->set_max_tokens(options_.output_tokens);
    request.mutable_stopping()->set_ignore_eos(true);
    return request;
  }

  void StartNext() {
    if (started_ == *options_.requests) return;
    const v1::GenerateRequest request = NextRequest();
    result_.prompt_tokens += options_.prompt_tokens;
    auto record =
        [this, timer = StreamTimer(Milliseconds())](const v1::GenerateResponse& response) mutable {
          CountSteady(response.tokens_size());
          timer.Record(Milliseconds(), response.tokens_size(), result_.latencies);
          result_.output_tokens += response.tokens_size();
          result_.cached_tokens += response.usage().cached_tokens();
        };
    client_.Start(request, {record, [this](const absl::Status& status) { OnEnd(status); }});
  }

  void CountSteady(int tokens) {
    if (any_ended_) return;
    if (result_.latencies.first_token.size() < options_.streams) {
      steady_start_ = Milliseconds();
    } else {
      result_.steady_tokens += tokens;
      result_.steady_seconds = (Milliseconds() - steady_start_) / 1000;
    }
  }

  void OnEnd(const absl::Status& status) {
    any_ended_ = true;
    if (!status_.ok()) return;
    status_ = status;
    if (status_.ok()) {
      StartNext();
    } else {
      client_.CancelAll();
    }
  }

  Client& client_;
  const BenchOptions& options_;
  std::mt19937_64 random_;
  std::vector<uint32_t> first_tokens_;  // The shuffled vocabulary: no two prompts begin alike.
  std::chrono::steady_clock::time_point start_;
  int started_ = 0;
  double steady_start_ = 0;
  bool any_ended_ = false;
  absl::Status status_;
  Measurement result_;
};

Json ToJson(const std::optional<Distribution>& times) {
  if (!times) return nullptr;
  return {{"mean", times->mean}, {"p50", times->p50}, {"p99", times->p99}};
}

void PrintJson(const BenchOptions& options, const std::string& model, const Measurement& result) {
  const Json report = {
      {"model", model},
      {"streams", options.streams},
      {"requests", *options.requests},
      {"seed", *options.seed},
      {"seconds", result.seconds},
      {"prompt_tokens", result.prompt_tokens},
      {"cached_tokens", result.cached_tokens},
      {"output_tokens", result.output_tokens},
      {"requests_per_second", *options.requests / result.seconds},
      {"prompt_tokens_per_second", result.prompt_tokens / result.seconds},
      {"output_tokens_per_second", result.output_tokens / result.seconds},
      {"steady_tokens_per_second",
       result.steady_tokens > 0 ? Json(result.steady_tokens / result.steady_seconds) : Json()},
      {"first_token_ms", ToJson(Summarize(result.latencies.first_token))},
      {"between_tokens_ms", ToJson(Summarize(result.latencies.between_tokens))},
  };
  std::cout << report.dump(2) << '\n';
}

void PrintTable(const BenchOptions& options, const std::string& model, const Measurement& result) {
  std::cout << absl::StrFormat(
      "%s: %d requests, %d at a time, in %.2f s (seed %d)\n"
      "Prompt tokens        %9.1f /s   (%d, of which %d cached)\n"
      "Output tokens        %9.1f /s   (%d)\n",
      model, *options.requests, options.streams, result.seconds, *options.seed,
      result.prompt_tokens / result.seconds, result.prompt_tokens, result.cached_tokens,
      result.output_tokens / result.seconds, result.output_tokens);
  const auto print = [](const char* label, const std::optional<Distribution>& times) {
    if (!times) return;
    std::cout << absl::StrFormat("%-20s %9.2f ms p50 %9.2f ms p99\n", label, times->p50,
                                 times->p99);
  };
  print("Time to first token", Summarize(result.latencies.first_token));
  print("Time between tokens", Summarize(result.latencies.between_tokens));
}

absl::Status CheckFit(const BenchOptions& options, const v1::GetModelResponse& model) {
  if (model.vocab_size() == 0 || model.vocab_size() > kMaxVocabulary) {
    return absl::FailedPreconditionError(absl::StrCat(options.server, " reports a vocabulary of ",
                                                      model.vocab_size(), " tokens; is it ready?"));
  }
  const int64_t length = int64_t{options.prompt_tokens} + options.output_tokens;
  if (model.context_length() > 0 && length > model.context_length()) {
    return absl::InvalidArgumentError(absl::StrCat("--prompt-tokens and --output-tokens add up to ",
                                                   length, "; the model's context is ",
                                                   model.context_length()));
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status Bench(const BenchOptions& options) {
  ASSIGN_OR_RETURN(const auto client, Client::Connect(options.server, options.client));
  ASSIGN_OR_RETURN(const v1::GetModelResponse model, client->GetModel());
  RETURN_IF_ERROR(CheckFit(options, model));
  BenchOptions run = options;
  run.requests = options.requests.value_or(kDefaultRequestsPerStream * options.streams);
  run.streams = std::min(options.streams, *run.requests);
  run.seed = options.seed.value_or(std::random_device()());
  ASSIGN_OR_RETURN(const Measurement result, LoadGenerator(*client, run, model.vocab_size()).Run());
  (run.json ? PrintJson : PrintTable)(run, model.name(), result);
  return absl::OkStatus();
}

}  // namespace tandem
