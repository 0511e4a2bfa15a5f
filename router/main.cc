// tandem-router: tokenizes requests, has workers compute their logits, and draws each token.

#include <grpcpp/health_check_service_interface.h>
#include <grpcpp/impl/service_type.h>
#include <sys/resource.h>

#include <atomic>
#include <string>

#include "absl/log/log.h"
#include "absl/status/status_macros.h"
#include "proto/model_files/model_location.h"
#include "proto/runtime/admin_server.h"
#include "proto/runtime/logging.h"
#include "proto/runtime/serving.h"
#include "proto/runtime/serving_flags.h"
#include "router/api/grpc/grpc_service.h"
#include "router/api/http/http_server.h"
#include "router/api/routes.h"
#include "router/cluster/grpc_link.h"
#include "router/memory_setup.h"
#include "router/router.h"
#include "router/sampling/grammar/compile_server.h"

namespace tandem {
namespace {

struct Flags {
  ModelReference model;
  ServedModelOptions served;
  DispatcherOptions dispatch;
  ServingFlags serving;
  TlsFiles tls;
  std::string api_keys_file;
  std::string admin_keys_file;
  std::string updates_dir;
  OriginPolicy::Options origins;
  size_t memory_mib = 0;  // 0 takes it from the memory limit.
  std::string host = "127.0.0.1";
  int port = 50051;
  int http_port = 8000;
  int max_connections = HttpLimits().connections;
  std::chrono::seconds idle_time =
      std::chrono::duration_cast<std::chrono::seconds>(HttpLimits().idle_time);
};

void Declare(CLI::App& app, Flags& flags) {
  const CLI::Range ports(0, 65535);
  app.add_option("--model", flags.model.name, "A Hugging Face folder or hub name, or a GGUF file")
      ->required();
  app.add_option("--revision", flags.model.revision, "A branch, tag or commit on the hub");
  app.add_option("--workers", flags.dispatch.workers,
                 "HOST:PORT of each replica, or dns:///NAME:PORT for all of a name's addresses")
      ->required()
      ->delimiter(',');
  app.add_option_function<std::string>(
         "--draft", [&](const std::string& /*kind*/) { flags.served.ngram_drafts = true; },
         "ngram drafts from the prompt and the output so far")
      ->check(CLI::IsMember({"ngram"}));
  app.add_option("--draft-workers", flags.dispatch.draft_workers,
                 "The same for workers that serve a draft model")
      ->delimiter(',');
  app.add_option("--host", flags.host, "The address to listen on")->capture_default_str();
  app.add_option("--port", flags.port, "The gRPC port; 0 picks a free one")
      ->capture_default_str()
      ->check(ports);
  app.add_option("--http-port", flags.http_port, "The HTTP port; 0 picks a free one")
      ->capture_default_str()
      ->check(ports);
  app.add_option("--served-model-name", flags.served.name, "The model's name (default: --model)");
  app.add_option("--default-adapter", flags.served.default_adapter,
                 "The adapter for requests that name no model (default: none)");
  app.add_option("--chat-template", flags.served.chat_template,
                 "A Jinja file to use in place of the model's template");
  app.add_flag("--allow-special-tokens", flags.served.allow_special_tokens,
               "Let special tokens typed in chat messages count as such");
  TrainerDefaults& trainer = flags.served.trainer;
  app.add_option_function<std::string>(
         "--logprobs-mode",
         [&](const std::string& mode) { trainer.sampled_logprobs = mode == "processed_logprobs"; },
         "Whether HTTP gives the model's own log probabilities, or those that were sampled from")
      ->check(CLI::IsMember({"raw_logprobs", "processed_logprobs"}));
  app.add_flag("--return-sampling-mask", trainer.sampling_masks,
               "/inference/v1/generate gives the tokens that each was drawn from");
  app.add_flag("--enable-return-routed-experts", trainer.routed_experts,
               "HTTP gives the experts that each token chose");
  DispatcherOptions& dispatch = flags.dispatch;
  app.add_option("--weights-hash", dispatch.weights_hash,
                 "Use replicas whose weights have this hash, whatever the model's files say");
  ServingFlags::AddSeconds(app, "--replica-wait-seconds", dispatch.time_limits.replica_wait,
                           "How long a request waits while no worker is ready");
  ServingFlags::AddSeconds(app, "--slow-client-seconds", dispatch.time_limits.slow_client,
                           "How long a client may leave its stream unread");
  ServingFlags::AddSeconds(app, "--worker-timeout-seconds", dispatch.worker_timeout,
                           "How long a frozen or unreachable worker keeps its requests");
  app.add_option("--max-queue", dispatch.admission.max_queue,
                 "The most requests that wait for each replica")
      ->capture_default_str()
      ->check(CLI::PositiveNumber);
  app.add_option("--max-requests", dispatch.admission.max_requests,
                 "The most requests in this router")
      ->capture_default_str()
      ->check(CLI::PositiveNumber);
  app.add_option("--max-connections", flags.max_connections, "The most clients on each port")
      ->capture_default_str()
      ->check(CLI::PositiveNumber);
  ServingFlags::AddSeconds(app, "--idle-seconds", flags.idle_time,
                           "How long a connection without a request is kept");
  CLI::Option* certificate = app.add_option("--tls-cert", flags.tls.certificate,
                                            "A PEM certificate chain, for TLS on both ports");
  certificate->needs(app.add_option("--tls-key", flags.tls.key, "Its key")->needs(certificate));
  app.add_option("--api-keys-file", flags.api_keys_file,
                 "Lets in only these keys, one on each line");
  CLI::Option* updates =
      app.add_option("--updates-dir", flags.updates_dir,
                     "Lets clients pause, and load adapters and weights from this folder")
          ->type_name("DIR");
  app.add_option("--admin-keys-file", flags.admin_keys_file,
                 "Lets only these keys do so, one on each line")
      ->needs(updates);
  app.add_option("--allowed-origins", flags.origins.origins,
                 "Web pages that may call this server, such as https://chat.example.com; * for all")
      ->delimiter(',');
  app.add_option("--allowed-hosts", flags.origins.hosts,
                 "More names that a server on loopback answers to; * for all")
      ->delimiter(',');
  app.add_option("--memory-budget-mib", flags.memory_mib,
                 "The memory that all requests may take (default: from the memory limit)")
      ->check(CLI::Range(kMinBudgetMib, size_t{1} << 24));
  flags.serving.Declare(app);
}

// Each HTTP stream takes a descriptor, and the usual soft limit is 1,024.
void RaiseDescriptorLimit() {
  rlimit limit{};
  if (getrlimit(RLIMIT_NOFILE, &limit) != 0) return;
  limit.rlim_cur = limit.rlim_max;
  setrlimit(RLIMIT_NOFILE, &limit);
}

absl::StatusOr<ApiKeys> LoadAdminKeys(const Flags& flags) {
  if (!flags.updates_dir.empty() && flags.admin_keys_file.empty()) {
    if (!flags.api_keys_file.empty()) {
      return absl::InvalidArgumentError(
          "with API keys, --updates-dir needs --admin-keys-file, the keys that may update");
    }
    LOG_IF(WARNING, !IsLoopback(flags.host))
        << "whoever can reach this router can pause it and change its weights (see "
           "--admin-keys-file)";
  }
  return ApiKeys::Load(flags.admin_keys_file, "--admin-keys-file");
}

absl::Status Serve(Flags flags) {
  if (flags.served.name.empty()) flags.served.name = flags.model.name;
  TuneAllocator();
  RaiseDescriptorLimit();
  ASSIGN_OR_RETURN(const auto tls, TlsIdentity::Load(flags.tls, "--tls-"));
  ASSIGN_OR_RETURN(const auto cluster_tls,
                   TlsIdentity::Load(flags.serving.cluster_tls, "--cluster-"));
  ASSIGN_OR_RETURN(ApiKeys keys, ApiKeys::Load(flags.api_keys_file));
  ASSIGN_OR_RETURN(ApiKeys admin_keys, LoadAdminKeys(flags));
  flags.dispatch.admission.has_api_keys = keys.required();
  // A web page that uses DNS rebinding has neither an API key nor a certificate for its name, so
  // the Host field needs checking only when the router has neither.
  flags.origins.checks_host = !keys.required() && !tls && IsLoopback(flags.host);
  ASSIGN_OR_RETURN(const OriginPolicy origins, OriginPolicy::Make(flags.origins));
  ASSIGN_OR_RETURN(const auto admin, AdminServer::Start(flags.host, flags.serving.admin_port));
  ASSIGN_OR_RETURN(const std::filesystem::path folder, LocateModel(flags.model, ModelFiles::kText));
  ASSIGN_OR_RETURN(const ServedModel model, ServedModel::Load(folder, flags.served));
  ASSIGN_OR_RETURN(const size_t memory_bytes, ChooseMemoryBudget(flags.memory_mib));
  std::atomic<bool> ready_now = false;
  Dispatcher dispatcher(model, flags.dispatch, {.new_link = GrpcLinks(cluster_tls)});
  Router router(model, dispatcher,
                {std::move(keys), memory_bytes, flags.dispatch.admission.max_queue,
                 std::move(admin_keys), flags.updates_dir});
  const HttpLimits limits = {
      .idle_time = flags.idle_time, .connections = flags.max_connections, .origins = origins};
  Routes routes(router);
  ASSIGN_OR_RETURN(const std::unique_ptr<HttpServer> http,
                   HttpServer::Start(flags.host, flags.http_port, routes, limits, tls.get()));
  const std::unique_ptr<grpc::Service> service =
      NewGrpcService(router, routes, router.budget(), origins);
  const ListenOptions options = {.max_request_bytes = kMaxGrpcRequestBytes,
                                 .tls = tls.get(),
                                 .max_connections = flags.max_connections,
                                 .idle_time = flags.idle_time};
  ASSIGN_OR_RETURN(const Listener listener, Listen(flags.host, flags.port, *service, options));
  dispatcher.Start([&ready_now, health = listener.server->GetHealthCheckService()](bool ready) {
    ready_now = ready;
    health->SetServingStatus("tandem.v1.InferenceService", ready);
    health->SetServingStatus(ready);
  });
  Announce("http on " + JoinHostPort(flags.host, http->port()));
  // It is live if its dispatcher answers at all.
  const std::shared_ptr<void> vitals =
      admin->Attach({.ready = [&] { return ready_now.load(); },
                     .live = [&] { return dispatcher.GetModel().vocab_size() > 0; },
                     .metrics = [&] { return router.Metrics(); }});
  listener.AnnounceAndServe({.limit = flags.serving.drain_limit,
                             .begin = [&] { dispatcher.Drain(); },
                             .finished = [&] { return router.idle(); }});
  dispatcher.Stop();
  return absl::OkStatus();
}

}  // namespace
}  // namespace tandem

int main(int argc, char** argv) {
  tandem::RunIfCompileServer(argc, argv);
  CLI::App app("Tokenizes requests, has workers compute their logits, and draws each token.");
  tandem::Flags flags;
  tandem::Declare(app, flags);
  if (const std::optional<int> code = tandem::ParseFlags(app, argc, argv)) return *code;
  tandem::InitLogging(flags.serving.log_format == "json");
  return tandem::ExitCode(tandem::Serve(std::move(flags)));
}
