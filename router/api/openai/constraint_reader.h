#pragma once

#include "router/api/openai/errors.h"
#include "router/api/openai/json_field.h"
#include "tandem/v1/inference.pb.h"

namespace tandem {

// Reads the one constraint that a body may have, as OpenAI, vLLM, SGLang or llama.cpp spells it,
// and adds the field's name to `names`.
void ReadConstraint(const JsonField& body, v1::GenerateRequest& request, FieldNames& names);

}  // namespace tandem
