#pragma once

#include <nlohmann/json.hpp>
#include <string>
#include <string_view>
#include <vector>

#include "absl/functional/function_ref.h"
#include "router/api/dialect/field_errors.h"
#include "router/api/dialect/json_field.h"
#include "tandem/v1/inference.pb.h"

namespace tandem {

// Gathers the tools of a request and its choice among them, and gives them to a chat in the form of
// inference.proto. The router checks the tools themselves.
class ToolOffer {
 public:
  // For a tool that is in that form already.
  void AddAsItIs(const JsonField& tool);
  // For a tool whose name, description and strict are members of its own, beside its schema.
  // Returns the function, which the caller may change until it adds the next one.
  Json& AddFlat(const JsonField& tool, std::string_view schema_member);

  // `mode` is "auto", "none" or "required".
  void SetMode(std::string_view mode);
  // Requires one call of the function `name`, which `field` gave.
  void Require(const JsonField& field, std::string name);
  // Reads the `mode` and the `tools` of a choice of type allowed_tools, and drops the other tools.
  // `name_of` gives the name of the function that an item of `tools` stands for.
  void ReadAllowed(const JsonField& choice,
                   absl::FunctionRef<std::string(const JsonField& item)> name_of);
  void set_single_call(bool single_call) { single_call_ = single_call; }

  // Also tells `names` where each tool stands in the body.
  void MoveTo(v1::Chat& chat, FieldNames& names) &&;

 private:
  struct Entry {
    Json definition;
    std::string path;
    std::string schema_member;  // Empty unless the tool is flat.
  };

  Entry& Add(const JsonField& tool, Json definition);

  std::vector<Entry> tools_;
  v1::ToolMode mode_ = v1::TOOL_MODE_UNSPECIFIED;
  std::string required_name_;
  std::string required_path_;
  bool single_call_ = false;
};

}  // namespace tandem
