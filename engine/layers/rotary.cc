#include "engine/layers/rotary.h"

#include <algorithm>
#include <cmath>
#include <numbers>

#include "absl/strings/str_cat.h"
#include "proto/sampling/portable_math.h"

namespace tandem {
namespace {

constexpr double kTurn = 2 * std::numbers::pi;
constexpr char kOriginalContext[] = "original_max_position_embeddings";
constexpr char kPartialFactor[] = "partial_rotary_factor";
constexpr int kMaxContext = 1 << 26;
constexpr float kMaxFrequency = 1 << 20;  // In radians a token. Released models stay within 1.

double YarnGain(double factor, double weight) {
  return factor <= 1 ? 1 : 0.1 * weight * portable::Log(factor) + 1;
}

}  // namespace

Rotary::Rotary(const Config& config, int head_dim, std::optional<double> partial_factor,
               RotaryOptions options) {
  const Config rope = ParametersIn(config);
  options.theta = config.Child("rope_parameters")
                      .Positive("rope_theta", config.Positive("rope_theta", options.theta));
  const Config& place = rope.Has(kPartialFactor) ? rope : config;
  const double factor = place.Positive(kPartialFactor, partial_factor.value_or(1));
  const int columns = static_cast<int>(head_dim * std::min(factor, 1.0));
  if (!partial_factor && factor != 1) {
    place.Refuse(kPartialFactor, "only 1 is supported");
  } else if (factor > 1 || columns == 0 || columns % 2 != 0) {
    place.Refuse(kPartialFactor, "it must leave an even part of a head");
  }
  for (const char* layer_type : {"full_attention", "sliding_attention"}) {
    if (rope.Has(layer_type)) rope.Refuse(layer_type, "RoPE by layer type is not supported");
  }
  Read(config, rope, options, columns, std::nullopt);
}

Rotary::Rotary(const Config& config, const Config& rope, double theta, int columns,
               std::optional<double> attention_factor) {
  Read(config, rope, {.theta = theta}, columns, attention_factor);
}

Rotary::Rotary(const Config& config, const Config& rope, const RotaryOptions& options,
               int columns) {
  Read(config, rope, options, columns, std::nullopt);
}

void Rotary::Read(const Config& config, const Config& rope, const RotaryOptions& options,
                  int columns, std::optional<double> attention_factor) {
  context_length_ = config.Int("max_position_embeddings", options.context_length);
  const double theta = rope.Positive("rope_theta", options.theta);
  // Rounded to float32 where transformers rounds, since the position multiplies any difference.
  for (int i = 0; i < columns; i += 2) {
    const float exponent = static_cast<float>(i) / static_cast<float>(columns);
    frequencies_.push_back(1 / static_cast<float>(portable::Exp(exponent * portable::Log(theta))));
  }

  const char* type_key = rope.Has("rope_type") ? "rope_type" : "type";
  const std::string type = rope.String(type_key, "default");
  // Early Phi-3 configs call LongRoPE by the other two names.
  if (options.served_context && (type == "longrope" || type == "su" || type == "yarn")) {
    ScaleAsLongRope(config, rope, *options.served_context);
  } else if (type == "longrope" && rope.Has("long_factor") &&
             rope.Positives("long_factor") == rope.Positives("short_factor")) {
    ScaleAsLongRope(config, rope, /*served_context=*/0);  // Any family can have a single list.
  } else if (options.proportional && type == "proportional") {
    StopSlowPairs(rope);
  } else if (type == "linear") {
    for (float& frequency : frequencies_) frequency /= static_cast<float>(rope.Positive("factor"));
  } else if (type == "llama3") {
    ScaleAsLlama3(rope);
  } else if (type == "yarn") {
    ScaleAsYarn(config, rope, theta, attention_factor);
  } else if (type != "default") {
    rope.Refuse(type_key, "default, linear, llama3 and yarn are supported");
  }
  if (!std::ranges::all_of(frequencies_, [](float radians) { return radians <= kMaxFrequency; })) {
    (rope.Has("rope_theta") ? rope : config)
        .Refuse("rope_theta", "with the other RoPE settings it gives no usable frequencies");
  }
  if (type != "default" && rope.Has("mscale_all_dim")) {
    const double gain = YarnGain(rope.Positive("factor", 1), rope.Positive("mscale_all_dim"));
    softmax_gain_ = static_cast<float>(gain * gain);
  }
}

// Slow waves are slowed by `factor`, fast ones are left, and those between are blended.
void Rotary::ScaleAsLlama3(const Config& rope) {
  const double factor = rope.Positive("factor");
  const double low = rope.Positive("low_freq_factor");
  const double high = rope.Positive("high_freq_factor");
  const int original = rope.Int(kOriginalContext, context_length_);
  for (float& frequency : frequencies_) {
    const double turns = original * static_cast<double>(frequency) / kTurn;
    const double kept = turns <= low ? 0 : (turns >= high ? 1 : (turns - low) / (high - low));
    frequency = static_cast<float>(frequency * (kept + (1 - kept) / factor));
  }
}

// Each pair is slowed by a factor of its own, from one list for short sequences and another for
// long ones. transformers goes by a sequence's length so far, so a token's keys change once the
// sequence has grown. Here the served context decides, once.
void Rotary::ScaleAsLongRope(const Config& config, const Config& rope, int served_context) {
  const int original = config.Int(kOriginalContext, rope.Int(kOriginalContext, context_length_), 2);
  const bool is_long = (served_context > 0 ? served_context : context_length_) > original;
  const char* key = is_long ? "long_factor" : "short_factor";
  const std::vector<double> factors = rope.Positives(key);
  if (factors.size() != frequencies_.size()) {
    return rope.Refuse(key, absl::StrCat("it must have ", frequencies_.size(), " numbers"));
  }
  for (size_t i = 0; i < factors.size(); ++i) frequencies_[i] /= static_cast<float>(factors[i]);

  const double growth = rope.Positive("factor", static_cast<double>(context_length_) / original);
  const double usual =
      growth <= 1 ? 1 : std::sqrt(1 + portable::Log(growth) / portable::Log(original));
  amplitude_ = static_cast<float>(rope.Positive("attention_factor", usual));
}

// Only the fastest share of the pairs turns.
void Rotary::StopSlowPairs(const Config& rope) {
  const double share = rope.Positive(kPartialFactor, 1);
  if (share > 1) return rope.Refuse(kPartialFactor, "it cannot be above 1");
  const auto turning = static_cast<size_t>(share * static_cast<double>(frequencies_.size()));
  const auto factor = static_cast<float>(rope.Positive("factor", 1));
  for (size_t i = 0; i < frequencies_.size(); ++i) {
    frequencies_[i] = i < turning ? frequencies_[i] / factor : 0;
  }
}

// As llama3, but blended by dimension, and with larger attention logits.
void Rotary::ScaleAsYarn(const Config& config, const Config& rope, double theta,
                         std::optional<double> attention_factor) {
  const int original = config.Int(kOriginalContext, rope.Int(kOriginalContext, context_length_));
  const double factor = rope.Positive("factor", static_cast<double>(context_length_) / original);
  context_length_ = std::clamp<double>(original * factor, context_length_, kMaxContext);

  const auto gain = [&](double weight) { return YarnGain(factor, weight); };
  const double usual = rope.Has("mscale") && rope.Has("mscale_all_dim")
                           ? gain(rope.Positive("mscale")) / gain(rope.Positive("mscale_all_dim"))
                           : gain(1);
  amplitude_ =
      static_cast<float>(rope.Positive("attention_factor", attention_factor.value_or(usual)));

  const double half = frequencies_.size();
  const auto dimension_turning = [&](double turns) {
    return half * portable::Log(original / (turns * kTurn)) / portable::Log(theta);
  };
  double low = dimension_turning(rope.Positive("beta_fast", 32));
  double high = dimension_turning(rope.Positive("beta_slow", 1));
  if (rope.Bool("truncate", true)) {
    low = std::floor(low);
    high = std::ceil(high);
  }
  low = std::max(low, 0.0);
  high = std::min(high, 2 * half - 1);
  for (int i = 0; i < half; ++i) {
    const double slowed = std::clamp((i - low) / (high == low ? 0.001 : high - low), 0.0, 1.0);
    frequencies_[i] = static_cast<float>(frequencies_[i] * (1 - slowed + slowed / factor));
  }
}

}  // namespace tandem
