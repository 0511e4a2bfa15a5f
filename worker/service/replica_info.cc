#include "worker/service/replica_info.h"

#include <bit>
#include <random>

#include "absl/log/log.h"
#include "absl/strings/str_cat.h"
#include "proto/fingerprint.h"

namespace tandem {
namespace {

constexpr int kSmallestRoundedContext = 8192;

// The context is part of the fingerprint, and a cache that fills the free memory differs a little
// from one machine to the next. So a large one is rounded down, by less than an eighth.
int ServedContext(const EngineInfo& info) {
  if (info.context_length <= info.cache_tokens) return info.context_length;
  if (info.cache_tokens < kSmallestRoundedContext) return info.cache_tokens;
  const auto step = static_cast<int>(std::bit_floor<unsigned>(info.cache_tokens) / 8);
  return info.cache_tokens / step * step;
}

}  // namespace

v1::ReplicaInfo DescribeReplica(const LoadedEngine& loaded, const ModelIdentity& identity) {
  const EngineInfo& info = loaded.engine->info();
  const int context = ServedContext(info);
  LOG(INFO) << "the model has the hash " << identity.hash()
            << " (its weights alone, for --weights-hash: " << identity.weights << ")";
  LOG_IF(WARNING, context < info.context_length)
      << "serving a context of " << context << " tokens, not " << info.context_length
      << ", since the cache holds " << info.cache_tokens << " (see --cache-tokens and --context)";
  v1::ReplicaInfo replica;
  replica.set_protocol_version(v1::PROTOCOL_VERSION_CURRENT);
  replica.set_architecture(info.architecture);
  replica.set_vocab_size(info.vocab_size);
  replica.set_context_length(context);
  replica.set_cache_tokens(info.cache_tokens);
  NameWeights(loaded.numeric_class, identity, replica);
  replica.set_draft_block(info.draft_block);
  replica.mutable_settings()->insert(identity.settings.begin(), identity.settings.end());
  replica.mutable_weight_files()->insert(identity.files.begin(), identity.files.end());
  std::random_device random;
  replica.set_process_id(std::uniform_int_distribution<uint64_t>(1)(random));
  return replica;
}

void NameWeights(const std::string& numeric_class, const ModelIdentity& identity,
                 v1::ReplicaInfo& replica) {
  replica.set_numeric_class(
      absl::StrCat(numeric_class, "-model_", identity.hash().substr(0, kHashDigitsInFingerprint)));
  replica.set_weights_hash(identity.weights);
}

}  // namespace tandem
