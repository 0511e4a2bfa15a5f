#include "engine/layers/latent_attention.h"

#include <cmath>

#include "absl/status/status_macros.h"

namespace tandem {

LatentAttentionConfig LatentAttentionConfig::Read(const Config& config) {
  const LatentAttentionConfig attention = {.hidden = config.Int("hidden_size"),
                                           .heads = config.Int("num_attention_heads"),
                                           .query_rank = config.Int("q_lora_rank", 0),
                                           .latent = config.Int("kv_lora_rank"),
                                           .nope = config.Int("qk_nope_head_dim"),
                                           .rope = config.Int("qk_rope_head_dim"),
                                           .value = config.Int("v_head_dim")};
  if (attention.rope % 2 != 0) config.Refuse("qk_rope_head_dim", "it must be even");
  if (attention.latent + attention.rope > kMaxEntryWidth) {
    config.Refuse("kv_lora_rank",
                  absl::StrCat("with qk_rope_head_dim it may be at most ", kMaxEntryWidth));
  }
  const int64_t head_columns = attention.nope + attention.value + kMaxEntryWidth;
  if (attention.heads * head_columns > kMaxHeadColumns) {
    config.Refuse("num_attention_heads", "that is too many for heads of this size");
  }
  if (config.Bool("attention_bias", false)) {
    config.Refuse("attention_bias", "latent attention with biases is not supported");
  }
  return attention;
}

absl::StatusOr<LatentAttention> LatentAttention::Load(const ModelSource& source,
                                                      const std::string& name,
                                                      const LatentAttentionConfig& config) {
  WeightLoader& loader = source.loader;
  LatentAttention layer;
  layer.config_ = config;
  ASSIGN_OR_RETURN(layer.heads_, source.ranks.Share("num_attention_heads", config.heads));
  std::vector<Part> down = {{name + ".kv_a_proj_with_mqa", Slice::All(layer.entry_width())}};
  if (config.query_rank > 0) down.push_back({name + ".q_a_proj", Slice::All(config.query_rank)});
  ASSIGN_OR_RETURN(layer.down_, Linear::Load(loader, down, config.hidden, false));
  ASSIGN_OR_RETURN(layer.entry_norm_, RmsNorm::Load(loader, name + ".kv_a_layernorm", config.latent,
                                                    config.norm_epsilon));
  if (config.indexer) {
    ASSIGN_OR_RETURN(layer.indexer_, Indexer::Load(loader, name + ".indexer", *config.indexer,
                                                   config.hidden, config.query_rank));
  }
  RETURN_IF_ERROR(layer.LoadQueries(loader, name));
  RETURN_IF_ERROR(layer.LoadOutputs(loader, source.ranks, name));
  layer.fp8_cache_ = source.fp8_cache;
  layer.entry_bytes_ = source.backend.latent().BytesPerPage(layer.CacheIn({}));
  const size_t key_bytes = layer.indexer_ ? layer.indexer_->page_bytes(source.backend) : 0;
  layer.page_part_ = source.layout.AddPagePart({layer.entry_bytes_ + key_bytes});
  return layer;
}

std::vector<Part> LatentAttention::OfEachHead(const std::string& name, int size, int first,
                                              int count) const {
  std::vector<Part> parts;
  parts.reserve(heads_.count);
  for (int head = heads_.first; head < heads_.first + heads_.count; ++head) {
    parts.push_back({name, {heads_.whole * size, head * size + first, count}});
  }
  return parts;
}

absl::Status LatentAttention::LoadQueries(WeightLoader& loader, const std::string& name) {
  const int rank = config_.query_rank;
  const int nope = config_.nope;
  if (rank > 0) {
    ASSIGN_OR_RETURN(query_norm_,
                     RmsNorm::Load(loader, name + ".q_a_layernorm", rank, config_.norm_epsilon));
  }
  const auto load = [&](int first, int count) {
    const std::string up = name + (rank > 0 ? ".q_b_proj" : ".q_proj");
    return Linear::Load(loader, OfEachHead(up, nope + config_.rope, first, count),
                        rank > 0 ? rank : config_.hidden, false);
  };
  ASSIGN_OR_RETURN(query_nope_, load(0, nope));
  ASSIGN_OR_RETURN(query_rope_, load(nope, config_.rope));
  ASSIGN_OR_RETURN(
      absorb_, Linear::Load(loader, OfEachHead(name + ".kv_b_proj", nope + config_.value, 0, nope),
                            config_.latent, false, {.count = heads_.count, .transposed = true}));
  return absl::OkStatus();
}

absl::Status LatentAttention::LoadOutputs(WeightLoader& loader, const Communicator& ranks,
                                          const std::string& name) {
  const int value = config_.value;
  const int hidden = config_.hidden;
  ASSIGN_OR_RETURN(expand_, Linear::Load(loader,
                                         OfEachHead(name + ".kv_b_proj", config_.nope + value,
                                                    config_.nope, value),
                                         config_.latent, false, {.count = heads_.count}));
  if (config_.output_gate) {
    ASSIGN_OR_RETURN(
        gate_, Linear::Load(loader, {{name + ".g_proj", heads_.Times(value)}}, hidden, false));
  }
  ASSIGN_OR_RETURN(
      output_, OutputLinear::Load(loader, ranks, name + ".o_proj", hidden, heads_.whole * value));
  return absl::OkStatus();
}

void LatentAttention::StoreEntries(Heads down, Tensor rotation, KvView pages,
                                   LatentOps& ops) const {
  const Heads latent = down.Columns(0, config_.latent);
  const Heads rope = down.Columns(config_.latent, config_.rope);
  ops.Normalize(latent, entry_norm_.weight.values, /*bias=*/{}, entry_norm_.epsilon, latent);
  if (rotation.data != nullptr) ops.Rotate(rope, rotation, config_.pairing, rope);
  ops.Store(down.Columns(0, entry_width()), CacheIn(pages));
}

void LatentAttention::StoreContext(Tensor x, Tensor rotation, Pass pass) const {
  LatentOps& ops = pass.backend.latent();
  const Heads down = Heads::Of(down_(pass, x));
  const Tensor key = indexer_ ? indexer_->Key(pass, x) : Tensor();
  const KvView pages = pass.Pages(page_part_);
  StoreEntries(down, rotation, pages, ops);
  if (indexer_) indexer_->StoreKeys(key, rotation, IndexerPages(pages), ops);
}

absl::StatusOr<Tensor> LatentAttention::OwnColumns(Pass& pass, Tensor x, Tensor rotation,
                                                   Selection selection, bool only_reads) const {
  LatentOps& ops = pass.backend.latent();
  const bool selects = indexer_ && !only_reads;

  // Products of the same rows come one after another, so that a GPU can start them together.
  const Heads down = Heads::Of(down_(pass, x));
  Indexer::Inputs index = selects ? indexer_->FromHidden(pass, x) : Indexer::Inputs();
  const Tensor gates = gate_ ? (*gate_)(pass, x) : Tensor();
  const KvView pages = pass.Pages(page_part_);
  if (!only_reads) StoreEntries(down, rotation, pages, ops);

  Tensor query_input = x;
  if (config_.query_rank > 0) {
    query_input = pass.TakeOperand(config_.query_rank);
    ops.Normalize(down.Columns(entry_width(), config_.query_rank), query_norm_.weight.values,
                  /*bias=*/{}, query_norm_.epsilon, Heads::Of(query_input));
  }
  const Tensor nope = query_nope_.Into(pass, query_input, pass.TakeOperand(query_nope_.outputs()));
  const Heads rope = Heads::Of(query_rope_(pass, query_input), heads_.count);
  if (selects) index.queries = indexer_->Queries(pass, query_input);
  if (rotation.data != nullptr) ops.Rotate(rope, rotation, config_.pairing, rope);
  if (selects) {
    indexer_->StoreKeys(index.key, rotation, IndexerPages(pages), ops);
    indexer_->Select(index, rotation, IndexerPages(pages), config_.skipped_keys, ops, selection);
  }

  EntryCache cache = CacheIn(pages);
  cache.skipped = config_.skipped_keys;
  const Tensor absorbed = absorb_(pass, nope);
  const Tensor attended = pass.TakeOperand(absorbed.columns);
  ops.Attend({.queries = Heads::Of(absorbed, heads_.count),
              .query_ends = rope,
              .scale = config_.softmax_gain / std::sqrt(1.0F * (config_.nope + config_.rope)),
              .cache = cache,
              .selection = selection,
              .out = Heads::Of(attended, heads_.count)});

  const Tensor memory = pass.Take(expand_.outputs());
  const Tensor values =
      expand_.Into(pass, attended, gate_ ? memory : pass.AsShareOfOperand(memory));
  if (gate_) ops.Gate(Heads::Of(gates), Heads::Of(values));
  return output_(pass, values);
}

}  // namespace tandem
