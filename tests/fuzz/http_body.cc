// A request's body, through to its prompt and the translation of its constraint.

#include <nlohmann/json.hpp>

#include "router/api/anthropic/messages_reader.h"
#include "router/api/openai/request_reader.h"
#include "router/api/openai/responses_reader.h"
#include "router/request/job.h"
#include "router/request/memory_estimates.h"
#include "router/sampling/grammar/regex_to_ebnf.h"
#include "router/sampling/grammar/schema_grammar.h"
#include "tests/fuzz/fuzz.h"

namespace tandem {

void Fuzz(std::string_view input) {
  CHECK_GE(BytesToParseJson(input), input.size());
  std::ignore = BytesToParseMessage(input, *v1::GenerateRequest::descriptor());
  for (const auto read : {ReadChatRequest, ReadTextRequest, ReadTokensRequest, ReadResponsesRequest,
                          ReadMessagesRequest}) {
    const auto request = read(input, {.unix_time = 1, .seed = 2});
    if (!request.ok()) continue;
    for (v1::GenerateRequest prompt : request->prompts) {
      prompt.MergeFrom(request->settings);
      // What reaches a worker or a gRPC client must be a valid message.
      CHECK(v1::GenerateRequest().ParseFromString(prompt.SerializeAsString()));
      absl::StatusOr<Job> job = PrepareJob(prompt);
      if (job.ok()) {
        std::ignore = job->Resume();
      } else {
        std::ignore = RenameFields(job.status(), request->field_names);
      }
    }
    const v1::Constraint& constraint = request->settings.constraint();
    if (constraint.has_regex()) std::ignore = RegexToEbnf(constraint.regex());
    if (const auto schema = ParseJson(constraint.json_schema(), ""); schema.ok()) {
      for (const bool strict : {true, false}) {
        std::ignore = SchemaGrammar().Add(*schema, {.strict = strict});
      }
    }
  }
}

}  // namespace tandem
