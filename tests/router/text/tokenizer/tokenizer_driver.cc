// Lets Python tests call the tokenizer of the model folder given as the only argument.
// Each line of input is a request, and gets one line of output. Text is in hexadecimal.
//   text HEX                    -> ids
//   prompt HEX [BEGIN END]...   -> ids
//   decode KEEP_SPECIAL ID...   -> HEX

#include <iostream>
#include <sstream>
#include <string>

#include "absl/status/status_macros.h"
#include "absl/strings/escaping.h"
#include "absl/strings/str_join.h"
#include "router/text/tokenizer/detokenizer.h"
#include "router/text/tokenizer/tokenizer.h"

namespace tandem {
namespace {

absl::StatusOr<std::string> Answer(const Tokenizer& tokenizer, const std::string& line) {
  std::istringstream request(line);
  std::string verb;
  std::string argument;
  request >> verb >> argument;
  if (verb == "decode") {
    Detokenizer detokenizer(tokenizer, {.starts_text = true, .keep_special = argument == "1"});
    std::string text;
    for (TokenId id = 0; request >> id;) text += detokenizer.Add(id);
    return absl::BytesToHexString(text + detokenizer.Finish());
  }
  MarkedText prompt;
  if ((verb != "text" && verb != "prompt") || !absl::HexStringToBytes(argument, &prompt.text)) {
    return absl::InvalidArgumentError("bad request: " + line);
  }
  for (TextSpan span; request >> span.begin >> span.end;) prompt.literal_spans.push_back(span);
  ASSIGN_OR_RETURN(const std::vector<TokenId> ids, verb == "text"
                                                       ? tokenizer.EncodeText(prompt.text)
                                                       : tokenizer.EncodePrompt(prompt));
  return absl::StrJoin(ids, " ");
}

absl::Status Run(const char* model_folder) {
  ASSIGN_OR_RETURN(const auto tokenizer, Tokenizer::Load(model_folder));
  for (std::string line; std::getline(std::cin, line);) {
    ASSIGN_OR_RETURN(const std::string answer, Answer(*tokenizer, line));
    std::cout << answer << '\n';
  }
  return absl::OkStatus();
}

}  // namespace
}  // namespace tandem

int main(int argc, char** argv) {
  std::ios::sync_with_stdio(false);
  std::cin.tie(nullptr);
  const absl::Status status = argc == 2
                                  ? tandem::Run(argv[1])
                                  : absl::InvalidArgumentError("usage: tokenizer_driver FOLDER");
  if (!status.ok()) std::cerr << status << '\n';
  return status.ok() ? 0 : 1;
}
