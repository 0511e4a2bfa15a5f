#pragma once

#include <cstdint>

#include "router/api/dialect/field_errors.h"
#include "router/api/dialect/json_field.h"
#include "tandem/v1/inference.pb.h"

namespace tandem {

// Reads the fields that all dialects spell alike: sampling, stopping, the constraint and the
// numeric class. `names` gets the client's names of those that have several.
void ReadSettings(const JsonField& body, v1::GenerateRequest& request, FieldNames& names);

// The part of ReadSettings that says which weights and which prefix cache to use.
void ReadModelAndSalt(const JsonField& body, v1::GenerateRequest& request);

// These read one field, for a dialect that has a name of its own for it.
void ReadTokenIds(const JsonField& field, google::protobuf::RepeatedField<uint32_t>& ids);
// -1 means until the context is full.
void ReadMaxTokens(const JsonField& field, v1::Stopping& stopping, FieldNames& names);
// A string or a list of them. An empty string stops nothing.
void ReadStopStrings(const JsonField& field, v1::Stopping& stopping);

}  // namespace tandem
