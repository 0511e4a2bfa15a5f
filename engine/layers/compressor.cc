#include "engine/layers/compressor.h"

#include <vector>

#include "absl/status/status_macros.h"

namespace tandem {

void RotateEnds(const Pass& pass, Heads heads, Tensor rotation) {
  const Heads ends = heads.Columns(heads.width - rotation.columns, rotation.columns);
  pass.backend.heads().Rotate(ends, rotation, Pairing::kAdjacent, ends);
}

absl::StatusOr<Compressor> Compressor::Load(const HyperSource& source, const std::string& name,
                                            const CompressorConfig& config) {
  WeightLoader& loader = source.loader;
  const int gates = config.overlap ? 2 * config.width : config.width;
  Compressor layer;
  ASSIGN_OR_RETURN(layer.values_and_gates_,
                   Linear::Load(loader,
                                {{source.Name(name, ".wkv", ".kv_proj"), Slice::All(gates)},
                                 {source.Name(name, ".wgate", ".gate_proj"), Slice::All(gates)}},
                                config.hidden, /*bias=*/false));
  ASSIGN_OR_RETURN(
      const std::vector<float> bias,
      loader.ReadFloats(source.Name(name, ".ape", ".position_bias"), {config.ratio, gates}));
  ASSIGN_OR_RETURN(layer.gate_bias_, loader.MakeVector(bias));
  ASSIGN_OR_RETURN(layer.norm_, RmsNorm::Load(loader, source.Name(name, ".norm", ".kv_norm"),
                                              config.width, config.norm_epsilon));
  layer.pooling_ = {
      config.ratio, config.overlap, {layer.gate_bias_.values.data, config.ratio, gates}};
  layer.pending_ =
      source.layout.AddRing({.span = layer.pooling_.span(), .width = 2 * gates, .exact = true});
  layer.entries_ = source.layout.AddEntries(config.width, config.ratio);
  return layer;
}

EntryCache Compressor::Append(Tensor x, Tensor rotation, Pass pass) const {
  const Tensor tokens = values_and_gates_(pass, x);
  const Tensor pooled = pass.Take(entries_.width);
  pass.backend.hyper().Pool(pooling_, tokens, pending_.In(pass), pooled);
  pending_.Keep(pass, tokens);
  norm_.Into(pass, pooled, pooled);
  RotateEnds(pass, Heads::Of(pooled), rotation);
  const EntryCache cache = entries_.In(pass);
  pass.backend.latent().Store(Heads::Of(pooled), cache);
  return cache;
}

}  // namespace tandem
