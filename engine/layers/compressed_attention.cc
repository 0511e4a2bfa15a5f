#include "engine/layers/compressed_attention.h"

#include <cmath>
#include <cstdint>
#include <utility>

#include "absl/status/status_macros.h"

namespace tandem {
namespace {

constexpr int kAddressColumns = sizeof(void*) / sizeof(float);
constexpr int kAlignmentColumns = 16;

// Takes up to kAlignmentColumns more than `columns`, so that the result starts a cache line.
Tensor TakeAligned(Pass& pass, int columns) {
  const Tensor taken = pass.Take(columns + kAlignmentColumns);
  const uintptr_t past =
      reinterpret_cast<uintptr_t>(taken.data) / sizeof(float) % kAlignmentColumns;
  return {taken.data + (kAlignmentColumns - past), taken.rows, columns};
}

Tensor NormalizeColumns(Pass& pass, const RmsNorm& norm, Tensor x, int first, int columns) {
  const Tensor y = pass.Take(columns);
  pass.backend.heads().Normalize(Heads::Of(x).Columns(first, columns), norm.weight.values,
                                 /*bias=*/{}, norm.epsilon, Heads::Of(y));
  return y;
}

}  // namespace

absl::StatusOr<CompressedAttention> CompressedAttention::Load(
    const HyperSource& source, const std::string& name, const CompressedAttentionConfig& config) {
  CompressedAttention layer;
  layer.config_ = config;
  RETURN_IF_ERROR(layer.LoadProjections(source, name));
  ASSIGN_OR_RETURN(layer.latent_norm_,
                   RmsNorm::Load(source.loader, source.Name(name, ".q_norm", ".q_a_norm"),
                                 config.query_rank, config.norm_epsilon));
  // The second is what save_pretrained makes of the released name.
  const std::string key_norm = source.loader.Spelling({name + ".kv_norm", name + ".norm"});
  ASSIGN_OR_RETURN(layer.key_norm_,
                   RmsNorm::Load(source.loader, key_norm, config.head_dim, config.norm_epsilon));
  layer.window_ = source.layout.AddRing(
      {.span = config.window, .width = config.head_dim, .block = config.block});
  if (config.compression != Compression::kNone) {
    ASSIGN_OR_RETURN(layer.compressor_, Compressor::Load(source, name + ".compressor",
                                                         layer.CompressorOf(config.head_dim)));
  }
  if (config.compression == Compression::kSparse) {
    RETURN_IF_ERROR(
        layer.LoadIndexer(source, source.Name(name, ".indexer", ".compressor.indexer")));
  }
  return layer;
}

absl::Status CompressedAttention::LoadProjections(const HyperSource& source,
                                                  const std::string& name) {
  WeightLoader& loader = source.loader;
  const int group_heads = config_.heads / config_.groups;
  ASSIGN_OR_RETURN(const Slice groups, source.ranks.Share("o_groups", config_.groups));
  const Slice heads = groups.Times(group_heads);
  const Slice group_outputs = groups.Times(config_.group_rank);
  const int hidden = config_.hidden;
  const Slice latent = Slice::All(config_.query_rank);
  heads_ = heads.count;
  ASSIGN_OR_RETURN(
      latent_and_key_,
      Linear::Load(loader,
                   {{source.Name(name, ".wq_a", ".q_a_proj"), latent},
                    {source.Name(name, ".wkv", ".kv_proj"), Slice::All(config_.head_dim)}},
                   hidden, /*bias=*/false));
  ASSIGN_OR_RETURN(
      queries_,
      Linear::Load(loader,
                   {{source.Name(name, ".wq_b", ".q_b_proj"), heads.Times(config_.head_dim)}},
                   latent.whole, /*bias=*/false));
  ASSIGN_OR_RETURN(sinks_, loader.LoadVector({{source.Name(name, ".attn_sink", ".sinks"), heads}}));
  ASSIGN_OR_RETURN(
      by_group_,
      Linear::Load(loader, {{source.Name(name, ".wo_a", ".o_a_proj"), group_outputs}},
                   group_heads * config_.head_dim, /*bias=*/false, {.count = groups.count}));
  ASSIGN_OR_RETURN(output_,
                   OutputLinear::Load(loader, source.ranks, source.Name(name, ".wo_b", ".o_b_proj"),
                                      hidden, group_outputs.whole));
  return absl::OkStatus();
}

absl::Status CompressedAttention::LoadIndexer(const HyperSource& source, const std::string& name) {
  const Slice heads = Slice::All(config_.index_heads);
  Indexer& indexer = indexer_.emplace(Indexer{});
  ASSIGN_OR_RETURN(indexer.keys, Compressor::Load(source, source.Name(name, ".compressor", ""),
                                                  CompressorOf(config_.index_head_dim)));
  ASSIGN_OR_RETURN(
      indexer.queries,
      Linear::Load(source.loader,
                   {{source.Name(name, ".wq_b", ".q_b_proj"), heads.Times(config_.index_head_dim)}},
                   config_.query_rank, /*bias=*/false));
  ASSIGN_OR_RETURN(
      indexer.head_weights,
      Linear::Load(source.loader,
                   {{source.Name(name, ".weights_proj", ".scorer.weights_proj"), heads}},
                   config_.hidden, /*bias=*/false));
  return absl::OkStatus();
}

CompressorConfig CompressedAttention::CompressorOf(int width) const {
  return {.hidden = config_.hidden,
          .width = width,
          .ratio = config_.ratio,
          .overlap = config_.compression == Compression::kSparse,
          .norm_epsilon = config_.norm_epsilon};
}

absl::StatusOr<Tensor> CompressedAttention::OwnColumns(Pass& pass, Tensor x,
                                                       const Rotations& rotations) const {
  LatentOps& ops = pass.backend.latent();
  const int dim = config_.head_dim;
  const Tensor projected = latent_and_key_(pass, x);
  const Tensor latent = NormalizeColumns(pass, latent_norm_, projected, 0, config_.query_rank);
  const Tensor keys = Keys(pass, projected, rotations.forward);
  const Heads queries = Heads::Of(queries_(pass, latent), heads_);
  ops.Normalize(queries, /*weight=*/{}, /*bias=*/{}, config_.norm_epsilon, queries);
  RotateEnds(pass, queries, rotations.forward);

  LatentAttendArgs args = {.queries = queries,
                           .scale = 1 / std::sqrt(static_cast<float>(dim)),
                           .cache = {.width = dim, .ratio = 0},
                           .listed = Window(pass, keys),
                           .sinks = sinks_.values,
                           .out = Heads::Of(pass.Take(heads_ * dim), heads_)};
  if (compressor_) args.cache = compressor_->Append(x, rotations.entry, pass);
  if (indexer_) {
    args.selection = Selection::In(pass.Take(config_.index_top));
    Select(pass, x, latent, rotations, args.selection);
  }
  ops.Attend(args);
  if (config_.block == 0) window_.Keep(pass, keys);
  return Output(pass, args.out.tensor, rotations.backward);
}

Tensor CompressedAttention::Keys(Pass& pass, Tensor projected, Tensor rotation) const {
  const Tensor keys =
      NormalizeColumns(pass, key_norm_, projected, config_.query_rank, config_.head_dim);
  RotateEnds(pass, Heads::Of(keys), rotation);
  return keys;
}

void CompressedAttention::StoreContext(Tensor x, Tensor rotation, Pass pass) const {
  const Tensor keys = Keys(pass, latent_and_key_(pass, x), rotation);
  window_.Keep(pass, keys);
}

void CompressedAttention::Replay(const Pass& pass) const {
  window_.Replay(pass);
  if (compressor_) compressor_->Replay(pass);
  if (indexer_) indexer_->keys.Replay(pass);
}

ListedEntries CompressedAttention::Window(Pass& pass, Tensor keys) const {
  const Tensor copies = TakeAligned(pass, keys.columns);
  auto* addresses = reinterpret_cast<const void**>(
      TakeAligned(pass, window_.ring.listed() * kAddressColumns).data);
  pass.backend.hyper().ListWindow(keys, window_.In(pass), copies, addresses);
  return {addresses, window_.ring.listed()};
}

// The reference scales the scores by positive constants, which cannot change the choice.
void CompressedAttention::Select(Pass pass, Tensor x, Tensor latent, const Rotations& rotations,
                                 Selection out) const {
  const EntryCache keys = indexer_->keys.Append(x, rotations.entry, pass);
  const Heads queries = Heads::Of(indexer_->queries(pass, latent), config_.index_heads);
  RotateEnds(pass, queries, rotations.forward);
  pass.backend.latent().Select(queries, Heads::Of(indexer_->head_weights(pass, x)), keys, out);
}

// The values are rotated keys, so their mean is turned back to depend on distances alone.
absl::StatusOr<Tensor> CompressedAttention::Output(Pass& pass, Tensor attended,
                                                   Tensor backward) const {
  RotateEnds(pass, Heads::Of(attended, heads_), backward);
  return output_(pass, by_group_(pass, attended));
}

}  // namespace tandem
