#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/strings/str_cat.h"
#include "proto/runtime/files.h"
#include "router/text/output/tools.h"

namespace tandem {

// A parser that has held back this much gives it out as it is, which keeps responses small.
inline constexpr size_t kMaxHeldBytes = 256 << 10;

// A call's first piece has its id and name. The pieces of one index join to its arguments.
struct CallPiece {
  int index = 0;
  std::string id;
  std::string name;
  std::string arguments;

  bool operator==(const CallPiece&) const = default;
};

// What a stretch of output adds to the reply.
struct OutputPiece {
  std::string text;
  std::string reasoning;
  std::vector<CallPiece> calls;

  bool operator==(const OutputPiece&) const = default;
};

// Splits an answer into text and calls without ids, in linear time and however the answer is cut.
// Whatever is not a call of one of its tools stays text.
class CallParser {
 public:
  virtual ~CallParser() = default;

  virtual void Add(std::string_view text, OutputPiece& out) = 0;
  // Releases what was held back.
  virtual void Finish(OutputPiece& out) = 0;
  // Whether there were calls, and the arguments of each are a whole JSON object.
  virtual bool has_whole_calls() const = 0;
  // Whether the one call that was allowed has ended. Later text is ignored.
  virtual bool done() const = 0;
};

// How one family of models writes tool calls. Stateless.
class ToolFormat {
 public:
  virtual ~ToolFormat() = default;

  virtual std::string_view name() const = 0;
  // What the parser looks for, and a tokenizer may hold as special tokens.
  virtual std::vector<std::string_view> markers() const = 0;
  virtual std::unique_ptr<CallParser> NewParser(std::span<const Tool> tools,
                                                bool single_call) const = 0;

  // These two return a "format" of XGrammar's structural tags: calls alone, and any answer whose
  // calls follow their schemas.
  virtual Json CallsGrammar(std::span<const Tool> tools, bool single_call) const = 0;
  virtual Json AnswerGrammar(std::span<const Tool> tools) const = 0;

  // Rewrites the calls and results of earlier turns as the family's templates need them.
  virtual void PrepareHistory(Json& /*messages*/) const {}
  // Likewise for an array of tools that ReadTools has accepted.
  virtual void PrepareTools(Json& /*tools*/) const {}

  // Whether a model that has tools tends to give its last answer as reasoning, and nothing after
  // it.
  virtual bool answers_in_reasoning() const { return false; }

  // The id of a call, from bits that look random.
  virtual std::string CallId(uint64_t bits) const {
    return absl::StrCat("call_", absl::Hex(bits, absl::kZeroPad16));
  }
};

// What general_tools.h asks of a model: <tool_call>[{"name": ..., "arguments": {...}}]</tool_call>.
// The parser also reads a call without the list around it.
const ToolFormat& GeneralFormat();

// Qwen 2.5, Qwen 3 and Hermes: <tool_call>{"name": ..., "arguments": {...}}</tool_call>.
const ToolFormat& HermesFormat();

// SmolLM3: the same calls, which its template asks for but cannot write.
const ToolFormat& SmolLm3Format();

// Mistral's tokenizers up to version 7: [TOOL_CALLS][{"name": ..., "arguments": {...}, "id": ...}].
const ToolFormat& MistralListFormat();

// Llama 3: {"name": ..., "parameters": {...}}, as the answer's start or after <|python_tag|>.
const ToolFormat& Llama3Format();

// tagged_formats.cc gives the syntax of each of these.
const ToolFormat& QwenXmlFormat();
const ToolFormat& GlmFormat();
const ToolFormat& Glm45Format();
const ToolFormat& DeepSeekV3Format();
const ToolFormat& DeepSeekV31Format();
const ToolFormat& DeepSeekV32Format();
const ToolFormat& DeepSeekV4Format();
const ToolFormat& KimiK2Format();
const ToolFormat& KimiK3Format();
const ToolFormat& MiniMaxM2Format();
const ToolFormat& MistralFormat();
const ToolFormat& Gemma4Format();
const ToolFormat& HarmonyFormat();

}  // namespace tandem
