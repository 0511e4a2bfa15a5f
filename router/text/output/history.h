#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "proto/runtime/files.h"

// What the templates of some families need done to the calls, results and reasoning of earlier
// turns. Each message has a role, and a string as its content.

namespace tandem {

// Sorts each run of results by the calls that they answer, if all of those are known.
void SortResults(Json& conversation);

// Makes each call's id `prefix`, its name, a colon and a count. The results follow.
void NumberIds(std::string_view prefix, Json& messages);

// An id as Mistral's templates demand it: nine letters or digits.
std::string MistralId(uint64_t bits);

// Replaces the ids that are not of that kind. The results follow.
void UseMistralIds(Json& messages);

// Gives the text of a turn with calls a message of its own, before them. Gemma 4's template would
// show it after the results, and then end the turn that the model is to go on with.
void SetTextApartFromCalls(Json& messages);

// gpt-oss's template reads reasoning from `thinking`, and refuses text beside it in a turn with
// calls. It shows such text as reasoning anyway, so the two are joined.
void UseThinkingField(Json& messages);

// Turns the content of a message with reasoning into two parts, of the types thinking and text.
void UseThinkingParts(Json& messages);

// Writes calls into their turn's text in the Hermes format, for a template that shows only text.
// Since the last user's message, a turn's reasoning goes before them, in tags without newlines:
// that is how SmolLM3 writes it when it has tools, and with newlines it forgets to close them.
void WriteCallsIntoText(Json& messages);

}  // namespace tandem
