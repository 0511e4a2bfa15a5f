// Renders chat templates for tests/oracle. Each line of the input is a JSON object with `model`,
// `messages` and optionally `template` (a path), `tools`, `arguments`, `continue_final_message` and
// `unix_time`. Each is answered by a line with `text`, `spans` and `breaks`, or with `error`.
// A line without `messages` is answered with the name of the format of the template's `calls`.
// With `prepare`, the messages are first rewritten as the router rewrites them.

#include <iostream>
#include <nlohmann/json.hpp>

#include "absl/status/status_macros.h"
#include "router/text/output/output_format.h"
#include "router/text/template/chat_template.h"

namespace tandem {
namespace {

absl::StatusOr<Json> Answer(std::string_view line) {
  ASSIGN_OR_RETURN(const Json request, ParseJson(line, "the request"));
  const auto field = [&request](const char* name) {
    return request.contains(name) ? &request[name] : nullptr;
  };
  ASSIGN_OR_RETURN(const auto chat_template,
                   ChatTemplate::Load(request.value("model", ""), request.value("template", "")));
  if (!request.contains("messages")) {
    const ToolFormat* calls = DetectOutputFormat(*chat_template).calls;
    return Json{{"calls", calls ? calls->name() : ""}};
  }
  Json messages = request["messages"];
  const Json* tools = field("tools");
  if (request.value("prepare", false)) {
    tools =
        PrepareMessages(DetectOutputFormat(*chat_template), tools, ExpectedReply::kText, messages);
  }
  ASSIGN_OR_RETURN(const MarkedText prompt,
                   chat_template->Render({
                       .messages = &messages,
                       .tools = tools,
                       .arguments = field("arguments"),
                       .continue_final_message = request.value("continue_final_message", false),
                       .unix_time = request.value("unix_time", int64_t{0}),
                   }));
  Json spans = Json::array();
  for (const TextSpan& span : prompt.literal_spans) spans.push_back({span.begin, span.end});
  return Json{{"text", prompt.text}, {"spans", spans}, {"breaks", prompt.breaks}};
}

}  // namespace
}  // namespace tandem

int main() {
  for (std::string line; std::getline(std::cin, line);) {
    const absl::StatusOr<tandem::Json> answer = tandem::Answer(line);
    std::cout << (answer.ok() ? *answer : tandem::Json{{"error", answer.status().message()}})
              << '\n'
              << std::flush;
  }
}
