#pragma once

#include "router/api/dialect/field_errors.h"
#include "router/api/dialect/json_field.h"
#include "tandem/v1/inference.pb.h"

namespace tandem {

// Reads the one constraint that a body may have, as OpenAI, vLLM, SGLang or llama.cpp spells it,
// and adds the field's name to `names`.
void ReadConstraint(const JsonField& body, v1::GenerateRequest& request, FieldNames& names);

// Reads a format whose schema stands beside its type, as in /v1/responses and /v1/messages. It
// counts as the body's one constraint.
void ReadOutputFormat(const JsonField& format, v1::GenerateRequest& request, FieldNames& names);

}  // namespace tandem
