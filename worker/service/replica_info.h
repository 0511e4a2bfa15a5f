#pragma once

#include <string>

#include "engine/load.h"
#include "proto/model_files/model_identity.h"
#include "tandem/v1/worker.pb.h"

namespace tandem {

// What a replica tells each router first. Call it once, since it draws the process's id.
v1::ReplicaInfo DescribeReplica(const LoadedEngine& loaded, const ModelIdentity& identity);

// Sets the fields that depend on the weights.
void NameWeights(const std::string& numeric_class, const ModelIdentity& identity,
                 v1::ReplicaInfo& replica);

}  // namespace tandem
