#include "router/text/output/history.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/functional/function_ref.h"
#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "router/text/json_nesting.h"

namespace tandem {
namespace {

constexpr size_t kMistralIdSize = 9;

// A result whose id is unknown is taken to answer the call at the same position.
void ReplaceIds(absl::FunctionRef<std::string(const Json& call, size_t count)> new_id,
                Json& messages) {
  absl::flat_hash_map<std::string, std::string> by_old_id;
  std::vector<std::string> by_place;
  size_t calls = 0;
  size_t results = 0;
  for (Json& message : messages) {
    if (message.contains("tool_calls")) {
      by_place.clear();
      results = 0;
      for (Json& call : message["tool_calls"]) {
        by_place.push_back(new_id(call, calls++));
        if (call.contains("id")) by_old_id[call.value("id", "")] = by_place.back();
        call["id"] = by_place.back();
      }
    } else if (message["role"] == "tool") {
      const auto known = by_old_id.find(message.value("tool_call_id", ""));
      if (known != by_old_id.end()) {
        message["tool_call_id"] = known->second;
      } else if (results < by_place.size()) {
        message["tool_call_id"] = by_place[results];
      }
      ++results;
    }
  }
}

bool IsMistralId(std::string_view id) {
  return id.size() == kMistralIdSize && std::ranges::all_of(id, absl::ascii_isalnum);
}

// Removes the reasoning from `message`, and returns it.
std::string TakeReasoningOf(Json& message) {
  std::string reasoning = message.value("reasoning_content", "");
  message.erase("reasoning_content");
  return reasoning;
}

}  // namespace

void SortResults(Json& conversation) {
  auto& messages = conversation.get_ref<Json::array_t&>();
  // From the id of each of the latest turn's calls to its position.
  absl::flat_hash_map<std::string, int> places;
  const auto id = [](const Json& result) { return result.value("tool_call_id", ""); };
  const auto is_result = [](const Json& message) { return message["role"] == "tool"; };
  for (auto message = messages.begin(); message != messages.end();) {
    if (message->contains("tool_calls")) {
      places.clear();
      for (const Json& call : (*message)["tool_calls"]) {
        if (call.contains("id")) places.try_emplace(call.value("id", ""), places.size());
      }
    }
    const auto end = std::find_if_not(message, messages.end(), is_result);
    if (std::all_of(message, end,
                    [&](const Json& result) { return places.contains(id(result)); })) {
      std::stable_sort(message, end, [&](const Json& a, const Json& b) {
        return places.at(id(a)) < places.at(id(b));
      });
    }
    message = std::max(end, message + 1);
  }
}

void NumberIds(std::string_view prefix, Json& messages) {
  const auto numbered = [prefix](const Json& call, size_t count) {
    return absl::StrCat(prefix, call["function"].value("name", ""), ":", count);
  };
  ReplaceIds(numbered, messages);
}

std::string MistralId(uint64_t bits) {
  constexpr std::string_view kDigits =
      "0123456789abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ";
  std::string id;
  for (; id.size() < kMistralIdSize; bits /= kDigits.size()) id += kDigits[bits % kDigits.size()];
  return id;
}

void UseMistralIds(Json& messages) {
  const auto acceptable = [](const Json& call, size_t count) {
    const std::string id = call.value("id", "");
    return IsMistralId(id) ? id : absl::StrFormat("c%08d", count);
  };
  ReplaceIds(acceptable, messages);
}

void SetTextApartFromCalls(Json& messages) {
  Json parted = Json::array();
  for (Json& message : messages) {
    if (!message.contains("tool_calls") || message.value("content", "").empty()) {
      parted.push_back(std::move(message));
      continue;
    }
    Json calls = std::move(message["tool_calls"]);
    message.erase("tool_calls");
    parted.push_back(std::move(message));
    parted.push_back({{"role", "assistant"}, {"content", ""}, {"tool_calls", std::move(calls)}});
  }
  messages = std::move(parted);
}

void UseThinkingField(Json& messages) {
  for (Json& message : messages) {
    std::string reasoning = TakeReasoningOf(message);
    if (reasoning.empty()) continue;
    if (message.contains("tool_calls") && !message.value("content", "").empty()) {
      absl::StrAppend(&reasoning, "\n\n", message.value("content", ""));
      message["content"] = "";
    }
    message["thinking"] = std::move(reasoning);
  }
}

void UseThinkingParts(Json& messages) {
  for (Json& message : messages) {
    const std::string reasoning = TakeReasoningOf(message);
    if (reasoning.empty()) continue;
    const Json thinking = {{"type", "thinking"}, {"thinking", reasoning}};
    const Json text = {{"type", "text"}, {"text", message.value("content", "")}};
    message["content"] = Json::array({thinking, text});
  }
}

void WriteCallsIntoText(Json& messages) {
  bool after_last_user = true;
  for (auto message = messages.rbegin(); message != messages.rend(); ++message) {
    if ((*message)["role"] == "user") after_last_user = false;
    if (!message->contains("tool_calls")) continue;
    std::string text = message->value("content", "");
    for (const Json& call : (*message)["tool_calls"]) {
      const std::string compact =
          call["function"].dump(-1, ' ', /*ensure_ascii=*/false, Json::error_handler_t::replace);
      absl::StrAppend(&text, text.empty() ? "" : "\n", "<tool_call>\n", WithPythonSpacing(compact),
                      "\n</tool_call>");
    }
    const std::string reasoning = TakeReasoningOf(*message);
    if (after_last_user && !reasoning.empty()) {
      text = absl::StrCat("<think>", reasoning, "</think>\n", text);
    }
    message->erase("tool_calls");
    (*message)["content"] = std::move(text);
  }
}

}  // namespace tandem
