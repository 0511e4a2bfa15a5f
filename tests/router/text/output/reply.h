#pragma once

#include <gtest/gtest.h>

#include <string>
#include <utility>
#include <vector>

#include "router/text/output/output_parser.h"

namespace tandem {

using Calls = std::vector<std::pair<std::string, std::string>>;  // Name and arguments.

struct Reply {
  std::string text;
  Calls calls;
  std::string reasoning;
  bool whole = false;  // OutputParser::has_whole_calls.

  bool operator==(const Reply&) const = default;

  friend void PrintTo(const Reply& reply, std::ostream* out) {
    *out << testing::PrintToString(std::tie(reply.text, reply.calls, reply.reasoning, reply.whole));
  }
};

inline Reply Called(Calls calls, std::string text = "") {
  return {.text = std::move(text), .calls = std::move(calls), .whole = true};
}

inline Reply ParsePieces(const OutputPlan& plan, const std::vector<std::string>& pieces) {
  OutputParser parser(plan, /*call_id_seed=*/1);
  Reply reply;
  const auto join = [&](const OutputPiece& piece) {
    reply.text += piece.text;
    reply.reasoning += piece.reasoning;
    for (const CallPiece& call : piece.calls) {
      const bool first = call.index == reply.calls.size();
      EXPECT_EQ(call.id.empty(), !first);
      EXPECT_EQ(call.name.empty(), !first);
      if (first) reply.calls.emplace_back(call.name, "");
      reply.calls.at(call.index).second += call.arguments;
    }
  };
  for (const std::string& piece : pieces) join(parser.Add(piece));
  join(parser.Finish());
  reply.whole = parser.has_whole_calls();
  return reply;
}

// Also checks that bytes one by one, and every cut in two, give the same.
inline Reply Parse(const OutputPlan& plan, const std::string& text) {
  const Reply whole = ParsePieces(plan, {text});
  std::vector<std::string> bytes;
  for (size_t i = 0; i < text.size(); ++i) {
    bytes.push_back(text.substr(i, 1));
    EXPECT_EQ(ParsePieces(plan, {text.substr(0, i), text.substr(i)}), whole) << i << ": " << text;
  }
  EXPECT_EQ(ParsePieces(plan, bytes), whole) << text;
  return whole;
}

}  // namespace tandem
