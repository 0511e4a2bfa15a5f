// tandem-router: tokenizes requests, has workers compute their logits, and draws each token.

#include <grpcpp/health_check_service_interface.h>
#include <grpcpp/impl/service_type.h>

#include <iostream>
#include <string>

#include "absl/status/status_macros.h"
#include "proto/serving.h"
#include "proto/support/flags.h"
#include "proto/support/model_location.h"
#include "router/api/grpc_service.h"
#include "router/api/http/http_server.h"
#include "router/generation/router.h"

namespace tandem {
namespace {

constexpr int kMaxRequestBytes = 32 << 20;

struct Flags {
  ModelReference model;
  ServedModelOptions served;
  DispatcherOptions dispatch;
  std::string host = "127.0.0.1";
  int port = 50051;
  int http_port = 8000;
};

void Declare(CLI::App& app, Flags& flags) {
  const CLI::Range ports(0, 65535);
  app.add_option("--model", flags.model.name, "A Hugging Face folder or hub name")->required();
  app.add_option("--revision", flags.model.revision, "A branch, tag or commit on the hub");
  app.add_option("--workers", flags.dispatch.workers, "HOST:PORT of each replica")
      ->required()
      ->delimiter(',');
  app.add_option_function<std::string>(
         "--draft", [&](const std::string& /*kind*/) { flags.served.ngram_drafts = true; },
         "ngram drafts from the prompt and the output so far")
      ->check(CLI::IsMember({"ngram"}));
  app.add_option("--draft-workers", flags.dispatch.draft_workers,
                 "HOST:PORT of each worker that serves a draft model")
      ->delimiter(',');
  app.add_option("--host", flags.host, "The address to listen on")->capture_default_str();
  app.add_option("--port", flags.port, "The gRPC port; 0 picks a free one")
      ->capture_default_str()
      ->check(ports);
  app.add_option("--http-port", flags.http_port, "The HTTP port; 0 picks a free one")
      ->capture_default_str()
      ->check(ports);
  app.add_option("--served-model-name", flags.served.name, "The model's name (default: --model)");
  app.add_option("--chat-template", flags.served.chat_template,
                 "A Jinja file to use in place of the model's template");
  app.add_flag("--allow-special-tokens", flags.served.allow_special_tokens,
               "Let special tokens typed in chat messages count as such");
  const auto add_seconds = [&](const char* name, std::chrono::seconds& value, const char* help) {
    app.add_option_function<int>(
           name, [&value](int seconds) { value = std::chrono::seconds(seconds); }, help)
        ->default_str(std::to_string(value.count()))
        ->check(CLI::Range(1, 86400));
  };
  add_seconds("--replica-wait-seconds", flags.dispatch.replica_wait,
              "How long a request waits while no worker is ready");
  add_seconds("--slow-client-seconds", flags.dispatch.slow_client_limit,
              "How long a client may leave its stream unread");
  add_seconds("--worker-timeout-seconds", flags.dispatch.worker_timeout,
              "How long a frozen or unreachable worker keeps its requests");
}

absl::Status Serve(Flags flags) {
  if (flags.served.name.empty()) flags.served.name = flags.model.name;
  ASSIGN_OR_RETURN(const std::filesystem::path folder, LocateModel(flags.model, ModelFiles::kText));
  ASSIGN_OR_RETURN(const ServedModel model, ServedModel::Load(folder, flags.served));
  Dispatcher dispatcher(model, flags.dispatch);
  Router router(model, dispatcher);
  ASSIGN_OR_RETURN(const std::unique_ptr<HttpServer> http,
                   HttpServer::Start(flags.host, flags.http_port, router));
  const std::unique_ptr<grpc::Service> service = NewGrpcService(router);
  ASSIGN_OR_RETURN(const Listener listener,
                   Listen(flags.host, flags.port, *service, kMaxRequestBytes));
  dispatcher.Start([health = listener.server->GetHealthCheckService()](bool ready) {
    health->SetServingStatus("tandem.v1.InferenceService", ready);
    health->SetServingStatus(ready);
  });
  std::cout << "http on " << JoinHostPort(flags.host, http->port()) << '\n';
  listener.AnnounceAndServe();
  dispatcher.Stop();
  return absl::OkStatus();
}

}  // namespace
}  // namespace tandem

int main(int argc, char** argv) {
  CLI::App app("Tokenizes requests, has workers compute their logits, and draws each token.");
  tandem::Flags flags;
  tandem::Declare(app, flags);
  if (const std::optional<int> code = tandem::ParseFlags(app, argc, argv)) return *code;
  tandem::InitLogging();
  return tandem::ExitCode(tandem::Serve(std::move(flags)));
}
