#pragma once

#include <memory>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "router/text/output/tool_format.h"

// Describes the formats that put a call's name in a tag. One description gives both the parser and
// the grammar.
//
// In a tag, {name}, {index}, {key} and {type} stand for what varies. The parser takes any
// white space, or none, for a newline or a ~; the grammar writes the newline, and nothing for the
// ~.
//
// The parts of a CallSyntax, and of its ParameterSyntax, come in this order:
//
//   calls:      lead section_open CALL separator CALL ... section_close
//   CALL:       head ARGUMENTS tail
//   ARGUMENTS:  an object, or PARAMETER PARAMETER ... end
//   PARAMETER:  open padding VALUE padding close after

namespace tandem {

// Arguments that are written one by one: a string as it is, and any other value as JSON.
struct ParameterSyntax {
  enum class Typing {
    kSchema,          // Only the tool's schema tells 7 from "7".
    kSchemaOrPython,  // Likewise, and True, False and None are values too.
    kStringFlag,      // {type} is true for a string, and otherwise false.
    kTypeName,        // {type} is the name of a JSON type.
  };

  std::string_view open;
  std::string_view padding;  // On both sides of the value.
  std::string_view close;    // Plain text, which a string therefore cannot hold.
  std::string_view after;    // Follows each `close`.
  std::string_view none;     // Stands in place of no arguments.
  std::string_view end;      // Follows them all.
  Typing typing = Typing::kSchema;
  bool escaped_keys = false;  // With &amp; and &quot;.
};

struct CallSyntax {
  // What the template needs done to earlier turns.
  enum class History {
    kAsGiven,
    kResultsInOrder,  // Only its place ties a result to a call.
    kNumberedIds,     // A call's id is shown, and must be `name_prefix`, its name, : and a count.
    kTextApart,       // As kResultsInOrder, and a turn's text needs a message before its calls.
  };

  std::string_view name;
  std::vector<std::string_view> markers;
  std::string_view lead;  // The white space that the model puts before its calls.
  // Comes before all the calls, if not empty. The parser does not require it.
  std::string_view section_open;
  std::string_view head;
  std::string_view short_head;  // The end of `head`, if models leave out the rest.
  std::string_view id_open;  // If not empty, this and an id may follow {name}. The id is dropped.
  std::string_view name_prefix;               // Begins {name}. The parser does not require it.
  std::optional<ParameterSyntax> parameters;  // Without them, the arguments are an object.
  bool gemma_notation = false;  // That object is not JSON, but what GemmaArguments reads.
  std::string_view tail;
  std::string_view separator;
  std::string_view section_close;
  History history = History::kAsGiven;
};

// `syntax` must outlive the result.
std::unique_ptr<CallParser> NewTaggedCallParser(const CallSyntax& syntax,
                                                std::span<const Tool> tools, bool single_call);

// These implement ToolFormat's CallsGrammar and AnswerGrammar.
Json TaggedCallsGrammar(const CallSyntax& syntax, std::span<const Tool> tools, bool single_call);
Json TaggedAnswerGrammar(const CallSyntax& syntax, std::span<const Tool> tools);

}  // namespace tandem
