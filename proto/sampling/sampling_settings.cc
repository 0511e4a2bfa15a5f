#include "proto/sampling/sampling_settings.h"

#include <cmath>
#include <sstream>

namespace tandem {

std::optional<std::string> FindInvalidSetting(const SamplingSettings& settings, int vocab_size) {
  std::optional<std::string> problem;
  const auto require = [&](const char* field, float value, bool in_range, const char* range) {
    if (problem || (std::isfinite(value) && in_range)) return;
    std::ostringstream message;
    message << field << " is " << value << "; it must be a finite number" << range;
    problem = message.str();
  };
  const Penalties& penalties = settings.penalties;
  require("temperature", settings.temperature, settings.temperature >= 0, ", 0 or more");
  require("top_p", settings.top_p, settings.top_p >= 0 && settings.top_p <= 1, " from 0 to 1");
  require("min_p", settings.min_p, settings.min_p >= 0 && settings.min_p <= 1, " from 0 to 1");
  require("repeat_penalty", penalties.repeat, penalties.repeat > 0, " above 0");
  require("frequency_penalty", penalties.frequency, true, "");
  require("presence_penalty", penalties.presence, true, "");
  if (const auto& mirostat = settings.mirostat) {
    require("temperature", settings.temperature, settings.temperature > 0,
            " above 0 with Mirostat");
    require("mirostat.tau", mirostat->tau, mirostat->tau > 0, " above 0");
    require("mirostat.eta", mirostat->eta, mirostat->eta > 0, " above 0");
  }
  for (const auto [token, bias] : settings.logit_bias) {
    require("logit_bias", bias, true, "");
    if (token < 0 || token >= vocab_size) {
      return "logit_bias has token " + std::to_string(static_cast<uint32_t>(token)) +
             "; the vocabulary has " + std::to_string(vocab_size) + " tokens";
    }
  }
  return problem;
}

}  // namespace tandem
