// The `tandem` program: its flags, and the choice of a command.

#include <algorithm>
#include <cstdlib>
#include <functional>
#include <iostream>
#include <limits>

#include "absl/log/initialize.h"
#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "deploy/cli/bench.h"
#include "deploy/cli/converse.h"
#include "deploy/cli/key_arguments.h"
#include "deploy/cli/pull.h"
#include "deploy/cli/records/batch.h"
#include "deploy/cli/records/verify.h"
#include "deploy/cli/serve.h"
#include "deploy/cli/status.h"
#include "deploy/cli/vllm_flags.h"
#include "proto/model_files/hub_cache.h"
#include "proto/runtime/flags.h"
#include "proto/runtime/logging.h"

namespace tandem {
namespace {

constexpr char kDefaultServer[] = "127.0.0.1:50051";
constexpr char kModelHelp[] =
    "A Hugging Face folder, a GGUF file, a LoRA adapter, or a hub name such as Qwen/Qwen3-0.6B or "
    "REPO:Q4_K_M";
constexpr char kServingGroup[] = "Serving the model";
constexpr int kInterruptedExit = 130;

CLI::Validator Between(int min, int max) { return CLI::Range(min, max).description(""); }
CLI::Validator Count() { return Between(1, std::numeric_limits<int>::max()); }
CLI::Validator Port() { return Between(0, 65535); }
CLI::Validator OneOf(const std::vector<std::string>& names) {
  const auto check = [names](const std::string& value) {
    if (std::ranges::count(names, value) > 0) return std::string();
    return absl::StrCat(value, " is not one of ", absl::StrJoin(names, ", "));
  };
  return {check, ""};
}

// Takes vLLM's name for a value too.
std::function<std::string(std::string)> Synonym(const char* theirs, const char* ours) {
  return [=](const std::string& value) { return value == theirs ? ours : value; };
}

// Bound to a vector, CLI11 would read a value such as "[INST]" as a list.
CLI::Option* AddRepeatable(CLI::App& command, const char* flag, std::vector<std::string>& values,
                           const char* help) {
  const CLI::callback_t set = [&values](const CLI::results_t& given) {
    values = given;
    return true;
  };
  return command.add_option(flag, set, help)->take_all();
}

void AddRevision(CLI::App& command, ModelReference& model) {
  command.add_option("--revision", model.revision, "Branch, tag or commit of a hub model")
      ->capture_default_str();
}

void AddServerAddress(CLI::App& command, std::string& address, ClientOptions& client) {
  address = kDefaultServer;
  command.add_option("--server", address, "A router's gRPC address")
      ->type_name("HOST:PORT")
      ->capture_default_str();
  command.add_option("--api-key", client.api_key,
                     "The server's key; its variable hides it from ps");
  command.add_flag("--tls", client.tls, "Use TLS, and trust the system's authorities");
  command.add_option("--tls-ca", client.tls_authority, "Use TLS, and trust this PEM file")
      ->type_name("FILE");
}

// The flags that `serve` shares with every private server.
void AddServingFlags(CLI::App& command, ServerOptions& options) {
  command.option_defaults()->group(kServingGroup);
  AddRevision(command, options.model);
  command
      .add_option("--chat-template", options.router_flags["--chat-template"],
                  "A Jinja file to use instead of the model's own template")
      ->type_name("FILE")
      ->transform([](const std::string& path) { return ExpandHome(path).string(); });
  command.add_flag("--allow-special-tokens", options.allow_special_tokens,
                   "Read special tokens in messages as such, not as text");
  command
      .add_option("--tensor-parallel", options.ranks_per_stage,
                  "Workers that share each layer of a replica")
      ->check(Between(1, 256))
      ->capture_default_str();
  command
      .add_option("--pipeline-parallel", options.stages,
                  "Stages that each hold a run of the layers, on --tensor-parallel workers")
      ->check(Between(1, 256))
      ->capture_default_str();
  command
      .add_option("--draft", options.draft,
                  "Speculate with ngram, mtp (the model's own draft layer), a DSpark drafter, or a "
                  "small model of the same vocabulary")
      ->type_name("ngram|MODEL");
  const auto worker_flag = [&](const char* flag, const char* type, const char* help) {
    return command.add_option(flag, options.worker_flags[flag], help)->type_name(type);
  };
  worker_flag("--device", "NAME", "auto, cpu or cuda")->check(OneOf({"auto", "cpu", "cuda"}));
  worker_flag("--gpu-memory-fraction", "X", "The share of a GPU's memory that may be in use")
      ->check(CLI::Range(0.01, 1.0).description(""));
  worker_flag("--cuda-module", "FILE", "The CUDA backend's library");
  worker_flag("--dtype", "NAME", "auto, float32 or bfloat16")
      ->transform(Synonym("float", "float32"))
      ->check(OneOf({"auto", "float32", "bfloat16"}));
  worker_flag("--kv-cache-dtype", "NAME", "auto, or fp8, which nearly halves the KV cache")
      ->transform(Synonym("fp8_e4m3", "fp8"))
      ->check(OneOf({"auto", "fp8"}));
  command.add_flag("--fp8-arithmetic", options.fp8_arithmetic,
                   "On an sm_90 GPU, multiply in FP8; it changes answers");
  worker_flag("--quantize", "NAME", "int8 or int4 rounds the matrices as they are loaded");
  worker_flag("--threads", "N", "Threads of each worker; by default workers share out the cores")
      ->check(Count());
  worker_flag("--vector-target", "NAME", "The CPU's kernels, such as avx2; by default the fastest");
  worker_flag("--context", "N", "Most tokens in one sequence")->check(Count());
  worker_flag("--cache-tokens", "N", "Most tokens in each worker's cache")->check(Count());
  worker_flag("--max-sequences", "N", "Most sequences that run at once")->check(Count());
  worker_flag("--max-batch-tokens", "N", "Most tokens in one forward pass")->check(Count());
}

// The rest of the flags of `serve`, which `batch` and `verify` have too.
void AddDeploymentFlags(CLI::App* command, ServerOptions& options) {
  command->add_option("--host", options.host, "Address to listen on")->capture_default_str();
  command->add_option("--port", options.port, "gRPC port; 0 picks a free one")
      ->check(Port())
      ->capture_default_str();
  command
      ->add_option("--http-port", options.router_flags["--http-port"],
                   "HTTP port; 0 picks a free one")
      ->type_name("INT")
      ->check(Port());
  command->add_option("--replicas", options.replicas, "Copies of the model")
      ->check(Between(1, 256))
      ->capture_default_str();
  command->add_option("--served-model-name", options.served_model_name,
                      "What clients call the model; MODEL by default");
  AddRepeatable(*command, "--lora-modules", options.lora_modules,
                "LoRA adapters, by folder or hub name; a request picks one by its NAME")
      ->type_name("NAME=PATH")
      ->allow_extra_args();
  const auto router_flag = [&](const char* flag, const char* type, const char* help) {
    return command->add_option(flag, options.router_flags[flag], help)->type_name(type);
  };
  router_flag("--tls-cert", "FILE", "A PEM certificate chain, for TLS on both ports");
  router_flag("--tls-key", "FILE", "Its key");
  router_flag("--api-keys-file", "FILE", "Let in only these keys, one on each line");
  router_flag("--allowed-origins", "LIST", "Web pages that may call this server; * for all");
  router_flag("--allowed-hosts", "LIST", "More names that a server on loopback answers to");
  router_flag("--memory-budget-mib", "N", "The memory that all requests may take");
  router_flag("--admin-port", "INT", "A plain HTTP port for probes and metrics")->check(Port());
  router_flag("--max-queue", "N", "Most requests that wait for each replica");
  router_flag("--max-connections", "N", "Most clients on each port");
  router_flag("--idle-seconds", "N", "How long a connection without a request is kept");
  router_flag("--log-format", "NAME", "text, or json, which gives a line for each request")
      ->check(OneOf({"text", "json"}));
  router_flag("--logprobs-mode", "NAME",
              "raw_logprobs, or processed_logprobs for those that were sampled from")
      ->check(OneOf({"raw_logprobs", "processed_logprobs"}));
  command->add_flag("--return-sampling-mask", options.return_sampling_mask,
                    "/inference/v1/generate gives the tokens that each was drawn from");
  command->add_flag("--enable-return-routed-experts", options.return_routed_experts,
                    "HTTP gives the experts that each token chose");
}

CLI::App* AddServe(CLI::App& app, ServerOptions& options) {
  CLI::App* command = app.add_subcommand("serve", "Run a router and workers on this machine");
  command->add_option("MODEL", options.model.name, kModelHelp)->required();
  AddDeploymentFlags(command, options);
  AddRepeatable(*command, "--api-key", options.api_keys, "Let in only this key; may be repeated")
      ->type_name("KEY");
  const auto set_updates_dir = [&options](const std::string& folder) {
    options.router_flags["--updates-dir"] = options.worker_flags["--updates-dir"] = folder;
  };
  command
      ->add_option_function<std::string>("--updates-dir", set_updates_dir,
                                         "Let clients load adapters and weights from this folder")
      ->type_name("DIR");
  command
      ->add_option("--admin-keys-file", options.router_flags["--admin-keys-file"],
                   "Let only these keys do so, one on each line")
      ->type_name("FILE");
  AddServingFlags(*command, options);
  command->footer(DescribeVllmFlags());
  return command;
}

// A private server takes free ports, unless it is given others.
void AddServerChoice(CLI::App& command, ServerChoice& choice) {
  AddServerAddress(command, choice.server, choice.client);
  command
      .add_option("--model", choice.private_server.model.name,
                  "Start a private server for this folder or hub name, instead of --server")
      ->type_name("MODEL");
  choice.private_server.port = 0;
  choice.private_server.router_flags["--http-port"] = "0";
}

// What `batch` and `verify` share.
void AddRecordFlags(CLI::App& command, ServerChoice& choice, int& concurrency) {
  command.add_option("--concurrency", concurrency, "Requests in flight; 256 a replica by default")
      ->check(Between(1, 65536));
  AddServerChoice(command, choice);
  AddServingFlags(command, choice.private_server);
  AddDeploymentFlags(&command, choice.private_server);
}

CLI::App* AddBatch(CLI::App& app, BatchOptions& options) {
  CLI::App* command = app.add_subcommand("batch", "Answer a file of requests, and record how");
  command->add_option("INPUT", options.input, "Requests in OpenAI's batch format")->required();
  command->add_option("-o,--output", options.output, "The records; a run goes on from those in it")
      ->type_name("FILE")
      ->required();
  AddRecordFlags(*command, options.server, options.concurrency);
  return command;
}

CLI::App* AddVerify(CLI::App& app, VerifyOptions& options) {
  CLI::App* command = app.add_subcommand("verify", "Check that recorded answers are the model's");
  command->add_option("RECORDS", options.records, "From `batch` or `generate --json`")->required();
  AddRecordFlags(*command, options.server, options.concurrency);
  return command;
}

CLI::App* AddConverse(CLI::App& app, const char* name, const char* help, ConverseOptions& options) {
  CLI::App* command = app.add_subcommand(name, help);
  AddServerChoice(*command, options.server);
  command->add_option("--system", options.system, "The system message");
  command->option_defaults()->group("Sampling (the server decides what is not given)");
  command->add_option("--max-tokens", options.max_tokens, "Most tokens in an answer")
      ->check(Count());
  command->add_option("--temperature", options.temperature, "0 is greedy");
  command->add_option("--top-k", options.top_k, "Keep the K likeliest tokens");
  command->add_option("--top-p", options.top_p, "Keep the likeliest tokens that add up to P");
  command->add_option("--min-p", options.min_p, "Keep tokens at least P times the likeliest");
  command->add_option("--seed", options.seed, "The same seed gives the same answer");
  AddRepeatable(*command, "--stop", options.stop, "End before this text; may be repeated")
      ->type_name("TEXT");
  AddServingFlags(*command, options.server.private_server);
  return command;
}

CLI::App* AddBench(CLI::App& app, BenchOptions& options) {
  CLI::App* command = app.add_subcommand("bench", "Measure a server's throughput and latency");
  AddServerAddress(*command, options.server, options.client);
  command->option_defaults()->always_capture_default();
  command->add_option("--streams", options.streams, "Requests in flight at once")
      ->check(Between(1, 100'000));
  command->add_option("--requests", options.requests, "Requests in all; 4 a stream by default")
      ->check(Count());
  command->add_option("--prompt-tokens", options.prompt_tokens, "Random tokens in each prompt")
      ->check(Between(1, 1 << 24));
  command->add_option("--output-tokens", options.output_tokens, "Tokens in each answer")
      ->check(Count());
  command->add_option("--seed", options.seed, "Of the prompts; random by default");
  command->add_flag("--json", options.json, "Print the results as JSON");
  return command;
}

std::vector<std::string> VariablesOf(const CLI::App& app) {
  std::vector<std::string> names;
  for (const CLI::App* command : app.get_subcommands({})) {
    for (const CLI::Option* option : command->get_options()) names.push_back(option->get_envname());
  }
  return names;
}

bool OnCommandLine(const CLI::Option& option) {
  return option.count() > 0 && FirstVariable({option.get_envname().c_str()}) != option.results()[0];
}

// Decides between --server and --model. One on the command line beats the other's environment
// variable.
absl::Status ChooseServer(const CLI::App& command, ServerChoice& options) {
  const CLI::Option& server = *command.get_option("--server");
  const CLI::Option& model = *command.get_option("--model");
  ServerOptions& own = options.private_server;
  if (server.count() > 0 && model.count() > 0) {
    if (OnCommandLine(server) == OnCommandLine(model)) {
      return absl::InvalidArgumentError("give either --server or --model, not both");
    }
    if (OnCommandLine(server)) own.model.name.clear();
  }
  for (const CLI::Option* option : command.get_options()) {
    if (own.model.name.empty() && option->get_group() == kServingGroup && OnCommandLine(*option)) {
      return absl::InvalidArgumentError(option->get_name() +
                                        " needs --model; a running server has its own settings");
    }
  }
  // The variables that say where a server listens, and whom it lets in, are meant for `serve`.
  const auto given = [&](const char* flag) {
    const CLI::Option* option = command.get_option_no_throw(flag);
    return option != nullptr && OnCommandLine(*option);
  };
  if (!given("--host")) own.host = ServerOptions().host;
  if (!given("--port")) own.port = 0;
  if (!given("--http-port")) own.router_flags["--http-port"] = "0";
  for (const char* flag : {"--admin-port", "--tls-cert", "--tls-key", "--api-keys-file"}) {
    if (!given(flag)) own.router_flags[flag].reset();
  }
  return absl::OkStatus();
}

// Decides between --api-key and --api-keys-file. TANDEM_API_KEY may be meant for a client, so it
// gives way to a file.
absl::Status ChooseKeys(const CLI::App& command, ServerOptions& options) {
  const CLI::Option& key = *command.get_option("--api-key");
  const CLI::Option& file = *command.get_option("--api-keys-file");
  if (key.count() == 0 || file.count() == 0) return absl::OkStatus();
  if (!OnCommandLine(key)) {
    options.api_keys.clear();
    return absl::OkStatus();
  }
  return absl::InvalidArgumentError("give either --api-key or --api-keys-file, not both");
}

int Main(int argc, char** argv) {
  CLI::App app("Tandem, an inference server for language models.", "tandem");
  app.require_subcommand(0, 1);

  ServerOptions serve_options;
  const CLI::App* serve = AddServe(app, serve_options);

  ConverseOptions converse;
  GenerateOptions one_prompt;
  CLI::App* generate = AddConverse(app, "generate", "Stream the answer to one prompt", converse);
  generate->option_defaults()->group("OPTIONS");
  generate->add_option("PROMPT", one_prompt.prompt, "Read from standard input if absent");
  generate
      ->add_flag("--raw", one_prompt.raw,
                 "Continue the prompt as plain text, with no chat template")
      ->excludes("--system");
  generate->add_flag("--json", one_prompt.json, "Print a record that `tandem verify` can check");
  const CLI::App* chat = AddConverse(app, "chat", "Hold a conversation", converse);

  BatchOptions batch_options;
  const CLI::App* batch = AddBatch(app, batch_options);
  VerifyOptions verify_options;
  const CLI::App* verify = AddVerify(app, verify_options);

  BenchOptions bench_options;
  const CLI::App* bench = AddBench(app, bench_options);

  std::string asked;
  ClientOptions asker;
  bool as_json = false;
  CLI::App* report = app.add_subcommand("status", "Show a router's load and its replicas");
  AddServerAddress(*report, asked, asker);
  report->add_flag("--json", as_json, "Print it as JSON");

  ModelReference pulled;
  bool text_only = false;
  CLI::App* pull = app.add_subcommand("pull", "Download a model and print its path");
  pull->add_option("MODEL", pulled.name,
                   "A hub name such as Qwen/Qwen3-0.6B, or REPO:Q4_K_M for a GGUF file")
      ->required();
  AddRevision(*pull, pulled);
  pull->add_flag("--text-only", text_only, "Leave out the weights, which a router does not need");
  bool adapter_only = false;
  pull->add_flag("--adapter", adapter_only, "Take only the LoRA adapter of a repository");

  const CommandLine given = {.arguments = {argv + 1, argv + argc}};
  CommandLine line = given;
  absl::StatusOr<std::vector<std::string>> notes = std::vector<std::string>();
  if (argc > 1 && given.arguments[0] == "serve") notes = TranslateVllmFlags(line);
  if (!notes.ok()) return ReportUsageError(given, notes.status().message());
  if (const std::optional<int> code = ParseFlags(app, line)) return *code;
  if (app.get_subcommands().empty()) {
    std::cerr << app.help();
    return 2;
  }
  if (const CLI::Option* keys = app.get_subcommands()[0]->get_option_no_throw("--api-key")) {
    HideKeys(keys->results(), std::span(argv + 1, argv + argc));
  }
  if (*serve && serve_options.router_flags["--log-format"] == "json") LogAsJson();
  std::ranges::for_each(*notes, PrintNote);
  serve_options.own_variables = VariablesOf(app);
  for (ServerChoice* choice : {&converse.server, &batch_options.server, &verify_options.server}) {
    choice->private_server.own_variables = serve_options.own_variables;
  }
  Verdict verdict = Verdict::kNone;

  const absl::Status status = [&]() -> absl::Status {
    if (*serve) {
      RETURN_IF_ERROR(ChooseKeys(*serve, serve_options));
      return Serve(serve_options);
    }
    if (*bench) return Bench(bench_options);
    if (*report) return PrintStatus(asked, asker, as_json);
    if (*pull && adapter_only) return Pull(pulled, ModelFiles::kAdapter);
    if (*pull) return Pull(pulled, text_only ? ModelFiles::kText : ModelFiles::kAll);
    if (*batch) {
      RETURN_IF_ERROR(ChooseServer(*batch, batch_options.server));
      return RunBatch(batch_options);
    }
    if (*verify) {
      RETURN_IF_ERROR(ChooseServer(*verify, verify_options.server));
      ASSIGN_OR_RETURN(verdict, Verify(verify_options));
      return absl::OkStatus();
    }
    RETURN_IF_ERROR(ChooseServer(*chat ? *chat : *generate, converse.server));
    return *chat ? Chat(converse) : Generate(converse, one_prompt);
  }();
  if (IsInterruption(status)) return kInterruptedExit;
  if (!status.ok()) PrintError(status.message());
  if (*verify) return static_cast<int>(verdict);
  return status.ok() ? EXIT_SUCCESS : EXIT_FAILURE;
}

}  // namespace
}  // namespace tandem

int main(int argc, char** argv) {
  absl::InitializeLog();
  return tandem::Main(argc, argv);
}
