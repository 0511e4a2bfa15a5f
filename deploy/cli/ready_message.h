#pragma once

#include <string>
#include <vector>

#include "proto/runtime/host_port.h"

namespace tandem {

struct ReadyServer {
  std::string model;                 // What clients call it.
  std::vector<std::string> devices;  // Of each worker.
  HostPort http;
  HostPort grpc;
  int admin_port = -1;
  bool tls = false;
  bool has_keys = false;
};

// Says on standard error that the server is ready and how to reach it: in a block for people, or in
// one line of a JSON log.
void PrintReady(const ReadyServer& server);

// The address at which this machine reaches one that may be a wildcard.
HostPort LocalAddressOf(const HostPort& address);

}  // namespace tandem
