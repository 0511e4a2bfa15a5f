#include "tests/fuzz/fuzz.h"

#include "absl/log/globals.h"
#include "absl/status/status_macros.h"
#include "absl/strings/str_format.h"
#include "tests/status_helpers.h"

namespace tandem {

const TemporaryFolder& Scratch() {
  static const TemporaryFolder kFolder;
  return kFolder;
}

const ServedModel& ByteModel() {
  static const ServedModel kModel = [] {
    std::string bytes;
    for (int i = 0; i < 256; ++i) absl::StrAppendFormat(&bytes, R"("<0x%02X>": %d, )", i, i);
    const TemporaryFolder folder;
    folder.Write("config.json", R"({"vocab_size": 260, "eos_token_id": 257})");
    folder.Write("tokenizer.json",
                 R"({"model": {"type": "BPE", "byte_fallback": true, "vocab": {)" + bytes +
                     R"("ab": 256}, "merges": []},
        "added_tokens": [{"id": 257, "content": "<|end|>", "special": true}],
        "decoder": {"type": "ByteFallback"}})");
    folder.Write("chat_template.jinja", R"({{ tools | tojson if tools }}{% for m in messages %}
        {{ m.role }}: {{ m.content }}{% for call in m.tool_calls or [] %}<tool_call>
        {{- {'name': call.function.name, 'arguments': call.function.arguments} | tojson -}}
        </tool_call>{% endfor %}<|end|>{% endfor %})");
    ServedModel model = Must(ServedModel::Load(folder.path(), {.name = "m", .ngram_drafts = true}));
    CHECK(model.output_format.calls != nullptr);
    return model;
  }();
  return kModel;
}

absl::StatusOr<Job> PrepareJob(const v1::GenerateRequest& request) {
  ASSIGN_OR_RETURN(auto prepared, PreparedPrompt::Make(request, ByteModel(), /*context_length=*/0));
  return Job::Prepare(request, std::move(prepared), request.choice(), ByteModel());
}

}  // namespace tandem

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  absl::SetMinLogLevel(absl::LogSeverityAtLeast::kError);
  tandem::Fuzz({reinterpret_cast<const char*>(data), size});
  return 0;
}
