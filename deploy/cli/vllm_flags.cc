#include "deploy/cli/vllm_flags.h"

#include <algorithm>
#include <cmath>
#include <optional>
#include <string_view>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"

namespace tandem {
namespace {

enum class Treatment {
  kRename,         // It has a value, and `text` is our flag.
  kDropSwitch,     // It has no value, and `text` says why it is not needed.
  kDropWithValue,  // Likewise, with a value.
  kRefuse,         // `text` is the way out.
};

struct VllmFlag {
  std::string_view names;  // With spaces between.
  Treatment treatment;
  std::string_view text;
  std::string_view harmless_value;  // With kRefuse: a value that asks for what Tandem does anyway.
};

constexpr VllmFlag kVllmFlags[] = {
    {"--max-model-len", Treatment::kRename, "--context"},
    {"--tensor-parallel-size -tp", Treatment::kRename, "--tensor-parallel"},
    {"--pipeline-parallel-size -pp", Treatment::kRename, "--pipeline-parallel"},
    {"--data-parallel-size -dp", Treatment::kRename, "--replicas"},
    {"--gpu-memory-utilization", Treatment::kRename, "--gpu-memory-fraction"},
    {"--max-num-seqs", Treatment::kRename, "--max-sequences"},
    {"--max-num-batched-tokens", Treatment::kRename, "--max-batch-tokens"},
    {"--ssl-certfile", Treatment::kRename, "--tls-cert"},
    {"--ssl-keyfile", Treatment::kRename, "--tls-key"},

    {"--enable-auto-tool-choice", Treatment::kDropSwitch, "tools are always on"},
    {"--tool-call-parser --reasoning-parser", Treatment::kDropWithValue,
     "the format is read from the model's chat template"},
    {"--trust-remote-code --no-trust-remote-code", Treatment::kDropSwitch,
     "no code from a model's folder is ever run"},
    {"--enable-prefix-caching --no-enable-prefix-caching", Treatment::kDropSwitch,
     "the prefix cache is always on, and never changes an answer"},
    {"--enable-chunked-prefill --no-enable-chunked-prefill", Treatment::kDropSwitch,
     "prefill is always chunked, which never changes an answer"},
    {"--enforce-eager --no-enforce-eager", Treatment::kDropSwitch,
     "nothing is compiled at start, and CUDA graphs never change an answer"},
    {"--async-scheduling --no-async-scheduling", Treatment::kDropSwitch,
     "on a GPU, scheduling always overlaps the last pass"},
    {"--language-model-only", Treatment::kDropSwitch, "only the language model is ever loaded"},
    {"--enable-expert-parallel -ep", Treatment::kDropSwitch,
     "--tensor-parallel splits the experts too"},
    {"--distributed-executor-backend", Treatment::kDropWithValue,
     "each rank is a tandem-worker process"},
    {"--block-size", Treatment::kDropWithValue, "the size of the KV cache's blocks is fixed"},
    {"--swap-space", Treatment::kDropWithValue,
     "a preempted request is computed again, and not swapped out"},
    {"--disable-log-requests --no-enable-log-requests --disable-log-stats", Treatment::kDropSwitch,
     "only --log-format json logs requests, and never their text"},
    {"--enable-prompt-tokens-details", Treatment::kDropSwitch, "usage always has cached_tokens"},
    {"--enable-scale-out", Treatment::kDropSwitch, "/inference/v1/generate is always served"},
    {"--enable-lora --no-enable-lora", Treatment::kDropSwitch,
     "adapters cost nothing until a request names one"},
    {"--fully-sharded-loras", Treatment::kDropSwitch,
     "each rank holds its share of an adapter's outputs"},
    {"--max-loras --max-cpu-loras --max-lora-rank", Treatment::kDropWithValue,
     "a pass takes any mix of up to 256 adapters, each of a rank up to 512"},
    {"--lora-dtype", Treatment::kDropWithValue, "adapters are held in the precision of --dtype"},

    {"--model", Treatment::kRefuse, "give the model without a flag: tandem serve MODEL"},
    {"--speculative-config --speculative-model", Treatment::kRefuse,
     "use --draft ngram, --draft mtp, or --draft with a drafter's folder or hub name"},
    {"--quantization -q", Treatment::kRefuse,
     "a quantised checkpoint needs no flag, and --quantize int8 or int4 rounds any other as it "
     "loads"},
    {"--default-chat-template-kwargs", Treatment::kRefuse,
     "send chat_template_kwargs in each request, or set them in a --chat-template of your own"},
    {"--generation-config --override-generation-config", Treatment::kRefuse,
     "edit the model's generation_config.json, or send the settings in each request", "auto"},
    {"--hf-overrides --rope-scaling", Treatment::kRefuse,
     "edit config.json in a copy of the model's folder"},
    {"--tokenizer --tokenizer-mode", Treatment::kRefuse,
     "the tokenizer is the one in the model's folder", "auto"},
    {"--load-format", Treatment::kRefuse, "weights are read from safetensors", "auto"},
    {"--max-logprobs", Treatment::kRefuse, "up to 20 alternatives are given", "20"},
    {"--seed", Treatment::kRefuse, "send a seed in each request"},
    {"--limit-mm-per-prompt", Treatment::kRefuse, "only text is served, so leave it out"},
    {"--cpu-offload-gb", Treatment::kRefuse,
     "use more GPUs with --tensor-parallel or --pipeline-parallel, or --device cpu", "0"},
    {"--download-dir", Treatment::kRefuse, "set the variable HF_HUB_CACHE"},
    {"--hf-token", Treatment::kRefuse, "set the variable HF_TOKEN"},
};

std::vector<std::string> NamesOf(const VllmFlag& flag) { return absl::StrSplit(flag.names, ' '); }

// vLLM takes a member of a JSON value as in --speculative-config.method.
const VllmFlag* FindVllmFlag(std::string_view name) {
  for (const VllmFlag& flag : kVllmFlags) {
    if (std::ranges::count(NamesOf(flag), name.substr(0, name.find('.'))) > 0) return &flag;
  }
  return nullptr;
}

// To vLLM, 8k tokens are 8000 and 8K are 8192. Any other text is left for the flag's own check.
std::string InDigits(const std::string& count) {
  constexpr std::pair<char, double> kUnits[] = {
      {'k', 1e3}, {'K', 1 << 10}, {'m', 1e6}, {'M', 1 << 20}};
  for (const auto& [letter, factor] : kUnits) {
    double number = 0;
    if (count.ends_with(letter) && absl::SimpleAtod(count.substr(0, count.size() - 1), &number)) {
      return absl::StrFormat("%.0f", std::round(number * factor));
    }
  }
  return count;
}

class VllmTranslator {
 public:
  explicit VllmTranslator(CommandLine& line)
      : line_(line), given_(std::exchange(line.arguments, {})) {}

  absl::StatusOr<std::vector<std::string>> Run() {
    while (next_ < given_.size() && given_[next_] != "--") RETURN_IF_ERROR(TranslateNext());
    line_.arguments.insert(line_.arguments.end(), given_.begin() + next_, given_.end());
    return notes_;
  }

 private:
  absl::Status TranslateNext() {
    const std::string& argument = given_[next_++];
    const size_t equals = std::min(argument.find('='), argument.size());
    const std::string spelt = argument.substr(0, equals);
    const std::string name =
        spelt.starts_with("--") ? absl::StrReplaceAll(spelt, {{"_", "-"}}) : spelt;
    const VllmFlag* flag = FindVllmFlag(name);
    if (flag == nullptr) {
      line_.arguments.push_back(name + argument.substr(equals));
      if (line_.arguments.back() == "--api-key") CopyKeys();
      return absl::OkStatus();
    }
    std::optional<std::string> value;
    if (equals < argument.size()) {
      value = argument.substr(equals + 1);
    } else if (flag->treatment != Treatment::kDropSwitch && next_ < given_.size() &&
               !given_[next_].starts_with("--")) {
      value = given_[next_++];
    }
    return Apply(*flag, spelt, value);
  }

  // vLLM takes several keys after one --api-key. Unless MODEL came first, the next word may be it.
  void CopyKeys() {
    if (next_ < given_.size()) line_.arguments.push_back(given_[next_++]);
    if (given_[1].starts_with('-')) return;
    while (next_ < given_.size() && !given_[next_].starts_with('-')) {
      line_.arguments.insert(line_.arguments.end(), {"--api-key", given_[next_++]});
    }
  }

  absl::Status Apply(const VllmFlag& flag, const std::string& spelt,
                     const std::optional<std::string>& value) {
    if (flag.treatment == Treatment::kRefuse) {
      if (!flag.harmless_value.empty() && value == flag.harmless_value) return absl::OkStatus();
      return absl::InvalidArgumentError(absl::StrCat(spelt, " is not supported; ", flag.text));
    }
    if (flag.treatment != Treatment::kDropSwitch && !value) {
      return absl::InvalidArgumentError(absl::StrCat(spelt, " needs a value"));
    }
    if (flag.treatment != Treatment::kRename) {
      notes_.push_back(absl::StrCat(spelt, " is not needed: ", flag.text));
      return absl::OkStatus();
    }
    // The longest context that fits is the default.
    if (flag.text == "--context" && (value == "auto" || value == "-1")) return absl::OkStatus();
    const bool counts_tokens = flag.text == "--context" || flag.text == "--max-batch-tokens";
    line_.arguments.emplace_back(flag.text);
    line_.arguments.push_back(counts_tokens ? InDigits(*value) : *value);
    line_.renamed.emplace_back(flag.text, spelt);
    return absl::OkStatus();
  }

  CommandLine& line_;
  const std::vector<std::string> given_;
  size_t next_ = 0;
  std::vector<std::string> notes_;
};

}  // namespace

std::string DescribeVllmFlags() {
  std::string text = "These flags of vLLM work too. Its others say what to do instead.";
  for (const VllmFlag& flag : kVllmFlags) {
    if (flag.treatment == Treatment::kRename)
      absl::StrAppend(&text, "\n", NamesOf(flag)[0], " is ", flag.text);
  }
  return text;
}

absl::StatusOr<std::vector<std::string>> TranslateVllmFlags(CommandLine& line) {
  for (const VllmFlag& flag : kVllmFlags) {
    if (flag.treatment != Treatment::kRefuse) line.more_flags.push_back(NamesOf(flag)[0]);
  }
  return VllmTranslator(line).Run();
}

}  // namespace tandem
