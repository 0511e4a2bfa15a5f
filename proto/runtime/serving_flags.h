#pragma once

#include <chrono>
#include <string>

#include "proto/runtime/flags.h"
#include "proto/runtime/tls.h"

namespace tandem {

// The flags that a router and a worker both have.
struct ServingFlags {
  void Declare(CLI::App& app) {
    app.add_option("--admin-port", admin_port,
                   "A plain HTTP port for probes and metrics; 0 picks a free one (default: none)")
        ->check(CLI::Range(0, 65535));
    app.add_option("--log-format", log_format, "json also gives a line for each request")
        ->capture_default_str()
        ->check(CLI::IsMember({"text", "json"}));
    AddSeconds(app, "--drain-seconds", drain_limit, "How long SIGTERM waits for running requests");
    CLI::Option* certificate = app.add_option(
        "--cluster-cert", cluster_tls.certificate,
        "A certificate for the name 'tandem', for mutual TLS among routers and ranks");
    CLI::Option* key = app.add_option("--cluster-key", cluster_tls.key, "Its key");
    CLI::Option* authority =
        app.add_option("--cluster-ca", cluster_tls.authority, "Who signs such certificates");
    certificate->needs(key->needs(authority->needs(certificate)));
  }

  static CLI::Option* AddSeconds(CLI::App& app, const char* name, std::chrono::seconds& value,
                                 const char* help) {
    return app
        .add_option_function<int>(
            name, [&value](int seconds) { value = std::chrono::seconds(seconds); }, help)
        ->default_str(std::to_string(value.count()))
        ->check(CLI::Range(1, 86400));
  }

  int admin_port = -1;
  std::string log_format = "text";
  std::chrono::seconds drain_limit{300};
  TlsFiles cluster_tls;
};

}  // namespace tandem
