#pragma once

#include <memory>

#include "proto/runtime/tls.h"
#include "router/cluster/replica_link.h"

namespace tandem {

// Makes links whose sessions are gRPC streams, with mutual TLS unless `tls` is null.
LinkFactory GrpcLinks(std::shared_ptr<const TlsIdentity> tls);

}  // namespace tandem
