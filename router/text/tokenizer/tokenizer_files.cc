#include "router/text/tokenizer/tokenizer_files.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <optional>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "router/text/tokenizer/added_token_files.h"
#include "router/text/tokenizer/tokenizer_field.h"
#include "router/text/tokenizer/tokenizer_json.h"

namespace tandem {
namespace {

using nlohmann::json;
using Field = TokenizerField;

// What ByteLevel splits on when its `use_regex` is set.
constexpr std::string_view kByteLevelPattern =
    R"('s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+)";
constexpr char kSpaceMarker[] = "\u2581";
constexpr size_t kMaxSteps = 64;
constexpr int kMaxMetaspaces = 4;            // With a Split before it, each can double the text.
constexpr size_t kMaxTemplateTokens = 1024;  // On each side of the text.

// The steps of a stage in order, with each Sequence replaced by its list named `list`.
absl::StatusOr<std::vector<Field>> Steps(const Field& stage, const std::string& list) {
  std::vector<Field> steps;
  if (!stage["type"].Equals("Sequence")) {
    if (stage.present()) steps.push_back(stage);
    return steps;
  }
  ASSIGN_OR_RETURN(const std::vector<Field> items, stage[list].Items());
  for (const Field& item : items) {
    ASSIGN_OR_RETURN(const std::vector<Field> inner, Steps(item, list));
    steps.insert(steps.end(), inner.begin(), inner.end());
    if (steps.size() > kMaxSteps) return stage.Unsupported(absl::StrCat(kMaxSteps, " steps"));
  }
  return steps;
}

absl::StatusOr<std::string> NonEmptyText(const Field& field) {
  ASSIGN_OR_RETURN(std::string text, field.Text());
  if (text.empty()) return field.Invalid("some text");
  return text;
}

absl::StatusOr<Pattern> ReadPattern(const Field& pattern) {
  if (!pattern["Regex"].present()) {
    ASSIGN_OR_RETURN(std::string text, NonEmptyText(pattern["String"]));
    return Pattern::Literal(std::move(text));
  }
  ASSIGN_OR_RETURN(const std::string source, pattern["Regex"].Text());
  return Pattern::Regex(source);
}

absl::StatusOr<NormalizerStep> ReadNormalizerStep(const Field& step) {
  ASSIGN_OR_RETURN(const std::string type, step["type"].Text());
  if (type == "NFC" || type == "NFD" || type == "NFKC" || type == "NFKD") {
    return NormalForm{.composed = type.back() == 'C', .compatible = type[2] == 'K'};
  }
  if (type == "Prepend") {
    ASSIGN_OR_RETURN(std::string prefix, step["prepend"].Text());
    return PrependStep{std::move(prefix)};
  }
  if (type == "Replace") {
    ASSIGN_OR_RETURN(Pattern pattern, ReadPattern(step["pattern"]));
    ASSIGN_OR_RETURN(std::string content, step["content"].Text());
    return ReplaceStep{std::move(pattern), std::move(content)};
  }
  return step["type"].Unsupported("NFC, NFD, NFKC, NFKD, Prepend, Replace and Sequence");
}

absl::StatusOr<SplitStep> ReadSplit(const Field& step) {
  constexpr std::pair<const char*, SplitStep::Behavior> kBehaviors[] = {
      {"Removed", SplitStep::kRemoved},
      {"Isolated", SplitStep::kIsolated},
      {"MergedWithPrevious", SplitStep::kMergedWithPrevious},
      {"MergedWithNext", SplitStep::kMergedWithNext},
      {"Contiguous", SplitStep::kContiguous}};
  ASSIGN_OR_RETURN(Pattern pattern, ReadPattern(step["pattern"]));
  ASSIGN_OR_RETURN(const bool invert, step["invert"].Flag(false));
  for (const auto& [name, behavior] : kBehaviors) {
    if (step["behavior"].Equals(name)) return SplitStep{std::move(pattern), behavior, invert};
  }
  return step["behavior"].Unsupported(
      "Removed, Isolated, MergedWithPrevious, MergedWithNext and Contiguous");
}

absl::StatusOr<MarkSpacesStep> ReadMetaspace(const Field& step) {
  ASSIGN_OR_RETURN(const std::string marker, NonEmptyText(step["replacement"]));
  if (FirstChar(marker).size != marker.size()) return step["replacement"].Invalid("one character");
  ASSIGN_OR_RETURN(const bool add_prefix_space, step["add_prefix_space"].Flag(true));
  const Field scheme = step["prepend_scheme"];
  if (!add_prefix_space || scheme.Equals("never")) {
    return MarkSpacesStep{marker, MarkSpacesStep::kNever};
  }
  if (scheme.Equals("first")) return MarkSpacesStep{marker, MarkSpacesStep::kFirst};
  if (scheme.Equals("always") || !scheme.present()) return MarkSpacesStep{marker};
  return scheme.Unsupported("always, first and never");
}

absl::Status ReadPreTokenizerStep(const Field& step, TokenizerSpec& spec) {
  if (spec.bpe.byte_level) return step["type"].Unsupported("no step after ByteLevel");
  std::vector<PreTokenizerStep>& steps = spec.pre_tokenizer;
  ASSIGN_OR_RETURN(const std::string type, step["type"].Text());
  if (type == "Split") {
    ASSIGN_OR_RETURN(SplitStep split, ReadSplit(step));
    steps.emplace_back(std::move(split));
  } else if (type == "Digits") {
    ASSIGN_OR_RETURN(const bool individual, step["individual_digits"].Flag(false));
    ASSIGN_OR_RETURN(Pattern digits, Pattern::Regex(individual ? R"(\p{N})" : R"(\p{N}+)"));
    steps.emplace_back(SplitStep{std::move(digits)});
  } else if (type == "Metaspace") {
    const auto marks_spaces = [](const PreTokenizerStep& earlier) {
      return std::holds_alternative<MarkSpacesStep>(earlier);
    };
    if (std::ranges::count_if(steps, marks_spaces) == kMaxMetaspaces) {
      return step["type"].Unsupported(absl::StrCat("at most ", kMaxMetaspaces, " such steps"));
    }
    ASSIGN_OR_RETURN(const MarkSpacesStep mark, ReadMetaspace(step));
    ASSIGN_OR_RETURN(const bool split, step["split"].Flag(true));
    steps.emplace_back(mark);
    if (split)
      steps.emplace_back(SplitStep{Pattern::Literal(mark.marker), SplitStep::kMergedWithNext});
  } else if (type == "ByteLevel") {
    ASSIGN_OR_RETURN(const bool add_prefix_space, step["add_prefix_space"].Flag(true));
    ASSIGN_OR_RETURN(const bool use_regex, step["use_regex"].Flag(true));
    if (add_prefix_space) steps.emplace_back(MarkSpacesStep{" "});
    if (use_regex) {
      ASSIGN_OR_RETURN(Pattern words, Pattern::Regex(kByteLevelPattern));
      steps.emplace_back(SplitStep{std::move(words)});
    }
    spec.bpe.byte_level = true;
  } else {
    return step["type"].Unsupported("ByteLevel, Digits, Metaspace, Split and Sequence");
  }
  return absl::OkStatus();
}

absl::Status ReadModel(const Field& model, TokenizerSpec& spec) {
  BpeSpec& bpe = spec.bpe;
  // Early files name no type.
  if (model["type"].present() ? !model["type"].Equals("BPE") : bpe.merges.empty()) {
    return model["type"].Unsupported("BPE");
  }
  if (bpe.vocabulary.empty()) return model["vocab"].Invalid("a map of tokens to ids, not empty");
  if (model["merges"].present()) return model["merges"].Invalid("a list");
  if (model["dropout"].present() && !model["dropout"].Equals(0)) {
    return model["dropout"].Unsupported("no dropout");
  }
  for (const char* affix : {"continuing_subword_prefix", "end_of_word_suffix"}) {
    if (model[affix].present() && !model[affix].Equals("")) return model[affix].Unsupported("none");
  }
  if (model["unk_token"].present()) {
    ASSIGN_OR_RETURN(bpe.unknown_token, model["unk_token"].Text());
  }
  ASSIGN_OR_RETURN(bpe.fuse_unknown, model["fuse_unk"].Flag(false));
  ASSIGN_OR_RETURN(bpe.byte_fallback, model["byte_fallback"].Flag(false));
  ASSIGN_OR_RETURN(bpe.ignore_merges, model["ignore_merges"].Flag(false));
  for (const auto& [token, id] : bpe.vocabulary) spec.size = std::max(spec.size, id + 1);
  return absl::OkStatus();
}

absl::Status ReadPostProcessorStep(const Field& step, TokenizerSpec& spec) {
  ASSIGN_OR_RETURN(const std::string type, step["type"].Text());
  std::vector<TokenId> prefix;
  if (type == "RobertaProcessing" || type == "BertProcessing") {
    for (const auto& [name, ids] : {std::pair{"cls", &prefix}, std::pair{"sep", &spec.suffix}}) {
      ASSIGN_OR_RETURN(const std::vector<Field> pair, step[name].Items());
      if (pair.size() != 2) return step[name].Invalid("a token and its id");
      ASSIGN_OR_RETURN(ids->emplace_back(), pair[1].NumberBelow(spec.size));
    }
  } else if (type == "TemplateProcessing") {
    ASSIGN_OR_RETURN(const std::vector<Field> items, step["single"].Items());
    int texts = 0;
    for (const Field& item : items) {
      if (item["Sequence"].present()) {
        ++texts;
        continue;
      }
      ASSIGN_OR_RETURN(const std::string name, item["SpecialToken"]["id"].Text());
      const Field list = step["special_tokens"][name]["ids"];
      if (!list.present()) return list.Invalid("a list");
      ASSIGN_OR_RETURN(const std::vector<Field> ids, list.Items());
      std::vector<TokenId>& side = texts == 0 ? prefix : spec.suffix;
      if (side.size() + ids.size() > kMaxTemplateTokens) {
        return step["single"].Unsupported(
            absl::StrCat("at most ", kMaxTemplateTokens, " tokens on each side of the text"));
      }
      for (const Field& id : ids) {
        ASSIGN_OR_RETURN(side.emplace_back(), id.NumberBelow(spec.size));
      }
    }
    if (texts != 1) return step["single"].Unsupported("templates that hold the text once");
  } else if (type != "ByteLevel") {  // ByteLevel only adjusts offsets.
    return step["type"].Unsupported(
        "BertProcessing, ByteLevel, RobertaProcessing, TemplateProcessing and Sequence");
  }
  spec.prefix.insert(spec.prefix.begin(), prefix.begin(), prefix.end());
  return absl::OkStatus();
}

// Accepts the orders of steps in which a token's bytes do not depend on its neighbours.
absl::StatusOr<DetokenizerSpec> ReadDecoder(const Field& stage) {
  ASSIGN_OR_RETURN(const std::vector<Field> steps, Steps(stage, "decoders"));
  if (steps.empty()) return stage.Unsupported("only tokenizers with a decoder");
  DetokenizerSpec decoder;
  Tokenizer::Decoding& decoding = decoder.decoding;
  bool fused = false;
  for (const Field& step : steps) {
    ASSIGN_OR_RETURN(const std::string type, step["type"].Text());
    const bool spelled = !fused && !decoding.byte_fallback;
    if (type == "Replace" && spelled) {
      ASSIGN_OR_RETURN(const std::string from, NonEmptyText(step["pattern"]["String"]));
      ASSIGN_OR_RETURN(const std::string to, step["content"].Text());
      if (to.size() > from.size()) return step["content"].Unsupported("none longer than `pattern`");
      decoder.replacements.emplace_back(from, to);
    } else if (type == "Metaspace" && spelled) {
      ASSIGN_OR_RETURN(const MarkSpacesStep mark, ReadMetaspace(step));
      decoder.replacements.emplace_back(mark.marker, " ");
      decoding.strips_first_token = mark.prepend != MarkSpacesStep::kNever;
    } else if (type == "ByteFallback" && spelled) {
      decoding.byte_fallback = true;
    } else if (type == "ByteLevel" && spelled) {
      decoder.byte_level = fused = true;
    } else if (type == "Fuse") {
      fused = true;
    } else if (type == "Strip" && fused) {
      if (!step["content"].Equals(" ")) return step["content"].Unsupported("only a space");
      if (!step["stop"].Equals(0)) return step["stop"].Unsupported("only 0");
      ASSIGN_OR_RETURN(const int spaces, step["start"].NumberBelow(1 << 16));
      decoding.stripped_spaces += spaces;
    } else {
      return step["type"].Unsupported(
          "Replace, Metaspace, ByteFallback or ByteLevel, Fuse and Strip, in that order");
    }
  }
  return decoder;
}

// For a Llama model with a SentencePiece vocabulary, transformers takes the handling of spaces
// from tokenizer_config.json. The normalizer in Llama 2's file would add one after every special
// token.
absl::Status ApplyLlamaSpacing(const Field& config, const Field& model_config,
                               TokenizerSpec& spec) {
  const Field name = config["tokenizer_class"];
  const Field model_type = model_config["model_type"];
  if (!(name.Equals("LlamaTokenizer") || name.Equals("LlamaTokenizerFast")) ||
      (model_type.present() && !model_type.Equals("llama")) || !spec.bpe.byte_fallback ||
      spec.bpe.byte_level) {
    return absl::OkStatus();
  }
  ASSIGN_OR_RETURN(const bool legacy, config["legacy"].Flag(false));
  ASSIGN_OR_RETURN(const bool add_prefix_space, config["add_prefix_space"].Flag(true));
  MarkSpacesStep mark{kSpaceMarker, legacy ? MarkSpacesStep::kAlways : MarkSpacesStep::kFirst};
  if (!add_prefix_space) mark.prepend = MarkSpacesStep::kNever;
  spec.normalizer.clear();
  spec.pre_tokenizer = {mark};
  spec.decoder = {.replacements = {{kSpaceMarker, " "}},
                  .decoding = {.byte_fallback = true, .stripped_spaces = add_prefix_space ? 1 : 0}};
  return absl::OkStatus();
}

// The result points into `root`.
absl::StatusOr<Field> ReadOptionalFile(const std::filesystem::path& path, json& root) {
  absl::Status status = ReadTokenizerJson(path, root);
  if (!status.ok() && !absl::IsNotFound(status)) return status;
  return Field(&root, absl::StrCat(path.string(), ": "));
}

}  // namespace

absl::StatusOr<TokenizerSpec> ReadTokenizerFiles(const std::filesystem::path& model_folder) {
  TokenizerSpec spec;
  json roots[4];
  const std::filesystem::path path = model_folder / "tokenizer.json";
  RETURN_IF_ERROR(ReadTokenizerJson(path, roots[0], &spec.bpe));
  const Field file(&roots[0], absl::StrCat(path.string(), ": "));
  ASSIGN_OR_RETURN(const Field config,
                   ReadOptionalFile(model_folder / "tokenizer_config.json", roots[1]));
  ASSIGN_OR_RETURN(const Field special_map,
                   ReadOptionalFile(model_folder / "special_tokens_map.json", roots[2]));
  ASSIGN_OR_RETURN(const Field model_config,
                   ReadOptionalFile(model_folder / "config.json", roots[3]));

  RETURN_IF_ERROR(ReadModel(file["model"], spec));
  RETURN_IF_ERROR(ReadAddedTokens(file, config, special_map, spec));
  ASSIGN_OR_RETURN(std::vector<Field> steps, Steps(file["normalizer"], "normalizers"));
  for (const Field& step : steps) {
    ASSIGN_OR_RETURN(NormalizerStep normalizer, ReadNormalizerStep(step));
    spec.normalizer.push_back(std::move(normalizer));
  }
  ASSIGN_OR_RETURN(steps, Steps(file["pre_tokenizer"], "pretokenizers"));
  for (const Field& step : steps) RETURN_IF_ERROR(ReadPreTokenizerStep(step, spec));
  ASSIGN_OR_RETURN(steps, Steps(file["post_processor"], "processors"));
  for (const Field& step : steps) RETURN_IF_ERROR(ReadPostProcessorStep(step, spec));
  ASSIGN_OR_RETURN(spec.decoder, ReadDecoder(file["decoder"]));
  RETURN_IF_ERROR(ApplyLlamaSpacing(config, model_config, spec));
  return spec;
}

}  // namespace tandem
