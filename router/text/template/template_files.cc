#include "router/text/template/template_files.h"

#include <nlohmann/json.hpp>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "proto/runtime/files.h"
#include "router/text/invalid.h"
#include "router/text/template/budget.h"
#include "router/text/template/built_in_formats.h"

namespace tandem {
namespace {

namespace fs = std::filesystem;
using Source = TemplateSource;
using Sources = std::map<std::string, Source>;  // By the template's name.

absl::StatusOr<Source> ReadSource(const fs::path& path) {
  std::error_code missing;
  if (const uintmax_t size = fs::file_size(path, missing);
      !missing && size > jinja::kMaxSourceBytes) {
    return Invalid(path.string(), " has ", size, " bytes; the limit is ", jinja::kMaxSourceBytes);
  }
  ASSIGN_OR_RETURN(std::string text, ReadTextFile(path));
  return Source{std::move(text), path.string()};
}

// Any text is a valid template, and clients can read a template back. So a symbolic link in an
// untrusted folder must not turn another file on this machine, such as a key, into the template.
absl::Status CheckLinks(const fs::path& folder, const fs::path& name) {
  std::error_code missing;
  const fs::path target = fs::canonical(folder / name, missing);
  if (missing || target.extension() == ".jinja") return absl::OkStatus();
  // The hub's cache links REPOSITORY/snapshots/COMMIT/NAME to REPOSITORY/blobs/HASH.
  const fs::path home = target.parent_path();
  if (home.filename() == "blobs" && fs::exists(home.parent_path() / "snapshots", missing)) {
    return absl::OkStatus();
  }
  return Invalid((folder / name).string(), " is a link to ", target.string(),
                 ", which is no .jinja file; if it is the template, give it to --chat-template");
}

absl::StatusOr<Sources> SourcesInConfig(const Json& config, const fs::path& path) {
  const auto field = config.find("chat_template");
  if (field == config.end() || field->is_null()) return Sources();
  const std::string origin = absl::StrCat("chat_template in ", path.string());
  if (field->is_string()) return Sources{{"default", {field->get<std::string>(), origin}}};
  absl::Status malformed =
      Invalid(origin, " must be a string, or a list of objects with a name and a template");
  if (!field->is_array()) return malformed;
  Sources sources;
  for (const Json& entry : *field) {
    const auto name = entry.find("name");
    const auto text = entry.find("template");
    if (name == entry.end() || text == entry.end() || !name->is_string() || !text->is_string()) {
      return malformed;
    }
    sources[name->get<std::string>()] = {text->get<std::string>(),
                                         absl::StrCat(origin, " (", name->get<std::string>(), ")")};
  }
  return sources;
}

absl::StatusOr<Sources> FindSources(const fs::path& folder, const Json& tokenizer_config) {
  Sources sources;
  for (const auto& [name, file] :
       {std::pair{"default", "chat_template.jinja"},
        std::pair{"tool_use", "additional_chat_templates/tool_use.jinja"}}) {
    RETURN_IF_ERROR(CheckLinks(folder, file));
    absl::StatusOr<Source> source = ReadSource(folder / file);
    if (absl::IsNotFound(source.status())) continue;
    ASSIGN_OR_RETURN(sources[name], std::move(source));
  }
  if (!sources.empty()) return sources;
  ASSIGN_OR_RETURN(const Json own_file, ReadOptionalJsonObject(folder / "chat_template.json"));
  ASSIGN_OR_RETURN(sources, SourcesInConfig(own_file, folder / "chat_template.json"));
  if (!sources.empty()) return sources;
  return SourcesInConfig(tokenizer_config, folder / "tokenizer_config.json");
}

// Adds what the folder's model needs and does not ship. Returns whether that is "tool_use".
absl::StatusOr<bool> AddBuiltInSources(const fs::path& folder, Sources& sources) {
  ASSIGN_OR_RETURN(const Json config, ReadOptionalJsonObject(folder / "config.json"));
  const Json type = config.value("model_type", Json());
  if (!type.is_string() || sources.size() > sources.count("default")) return false;
  const bool for_tools = !sources.empty();
  const std::string name = type;
  std::string text = for_tools ? BuiltInToolTemplate(name, sources["default"].text)
                               : BuiltInTemplate(name, folder);
  if (for_tools) sources["default"].text.insert(0, ThinkingAlias(name, sources["default"].text));
  if (text.empty() && !for_tools) {
    ASSIGN_OR_RETURN(text, TekkenTemplate(folder));
  }
  if (text.empty()) return false;
  sources[for_tools ? "tool_use" : "default"] = {std::move(text), "the built-in template"};
  return for_tools;
}

// Adds the tokens of `config` whose names are not taken yet.
void AddSpecialTokens(const Json& config, SpecialTokens& tokens) {
  const auto add = [&tokens](const std::string& name, const Json& token) {
    const Json& text = token.contains("content") ? token["content"] : token;
    if (text.is_string()) tokens.emplace(name, text.get<std::string>());
  };
  for (const auto& [name, field] : config.items()) {
    if (name.ends_with("_token")) add(name, field);
    if (name != "extra_special_tokens" || !field.is_object()) continue;
    for (const auto& [extra_name, token] : field.items()) add(extra_name, token);
  }
}

absl::StatusOr<SpecialTokens> ReadSpecialTokens(const fs::path& folder, const Json& config) {
  ASSIGN_OR_RETURN(const Json map, ReadOptionalJsonObject(folder / "special_tokens_map.json"));
  // As in transformers, special_tokens_map.json wins only if tokenizer_config.json is of the old
  // form.
  const bool map_first = !config.contains("added_tokens_decoder");
  SpecialTokens tokens;
  AddSpecialTokens(map_first ? map : config, tokens);
  AddSpecialTokens(map_first ? config : map, tokens);
  if (std::error_code missing; fs::exists(folder / "tekken.json", missing)) {
    tokens.insert({{"bos_token", "<s>"}, {"eos_token", "</s>"}});
  }
  return tokens;
}

}  // namespace

absl::StatusOr<TemplateFiles> ReadTemplateFiles(const fs::path& model_folder,
                                                const fs::path& override_file) {
  ASSIGN_OR_RETURN(const Json config,
                   ReadOptionalJsonObject(model_folder / "tokenizer_config.json"));
  TemplateFiles files;
  Sources sources;
  if (override_file.empty()) {
    ASSIGN_OR_RETURN(sources, FindSources(model_folder, config));
    ASSIGN_OR_RETURN(files.tool_use_is_built_in, AddBuiltInSources(model_folder, sources));
  } else {
    absl::StatusOr<Source> source = ReadSource(override_file);
    if (!source.ok()) return Invalid(source.status().message());
    sources["default"] = *std::move(source);
  }
  if (sources.empty()) {
    return absl::NotFoundError(
        absl::StrCat(model_folder.string(), " has no chat template (see --chat-template)"));
  }
  if (!sources.contains("default")) {
    return Invalid(model_folder.string(),
                   " has chat templates, but none named 'default' (see --chat-template)");
  }

  files.usual = std::move(sources["default"]);
  if (sources.contains("tool_use")) files.tool_use = std::move(sources["tool_use"]);
  ASSIGN_OR_RETURN(files.tokens, ReadSpecialTokens(model_folder, config));
  return files;
}

}  // namespace tandem
