#pragma once

#include <string>

#include "proto/runtime/files.h"

// Tools for a model whose chat template has no usable format of its own. The tools, earlier calls
// and their results become the text of ordinary system, assistant and user messages, and the model
// is asked to write its calls in GeneralFormat().

namespace tandem {

// What the request asks of the next reply.
enum class ExpectedReply { kText, kJson, kCall };

// Rewrites `messages`, in which no call and no role "tool" is left. `tools` is null if none are
// offered. A chat that has no tools, calls or results stays as it is.
void WriteToolsAsText(const Json* tools, ExpectedReply expected, Json& messages);

// All the words and markers that WriteToolsAsText may add, for the fingerprint.
std::string GeneralToolsWording();

}  // namespace tandem
