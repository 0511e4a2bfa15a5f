#include "router/request/memory_estimates.h"

#include <google/protobuf/descriptor.h>
#include <google/protobuf/io/coded_stream.h>

#include <algorithm>
#include <cstdint>

namespace tandem {
namespace {

using google::protobuf::Descriptor;
using google::protobuf::FieldDescriptor;
using google::protobuf::io::CodedInputStream;

// An array that doubles as it grows holds its old and its new storage for a moment.
constexpr size_t kGrowth = 3;
constexpr size_t kStringBytes = 64;  // A string on the heap, less its text.

// The length of the JSON string that `text` begins with, its quotes included.
size_t StringLength(std::string_view text) {
  for (size_t end = text.find('"', 1); end != text.npos; end = text.find('"', end + 1)) {
    const size_t backslashes = end - 1 - text.find_last_not_of('\\', end - 1);
    if (backslashes % 2 == 0) return end + 1;
  }
  return text.size();
}

// The low three bits of a field's tag say how its value is written.
enum WireType : uint8_t { kVarint = 0, kFixed64 = 1, kLengthDelimited = 2, kFixed32 = 5 };

size_t BytesToParseField(std::string_view value, const FieldDescriptor* field) {
  constexpr size_t kMessageBytes = 192;
  if (field != nullptr && field->message_type() != nullptr) {
    // No message of the API holds one of its own type, so this recursion is shallow.
    return kMessageBytes + BytesToParseMessage(value, *field->message_type());
  }
  const bool is_packed = field != nullptr && field->is_packable();
  return kStringBytes + value.size() * (is_packed ? kGrowth * sizeof(uint32_t) : 1);
}

}  // namespace

size_t BytesToParseJson(std::string_view text) {
  constexpr size_t kValueBytes = 16 * kGrowth;
  constexpr size_t kContainerBytes = 64;
  constexpr size_t kMemberBytes = 192;  // Its key is also in a hash table while the object is read.
  // The lexer keeps the token that it reads twice, in buffers that double.
  constexpr size_t kLexerCopies = 3;
  size_t bytes = 3 * text.size();
  size_t longest = 0;
  while (!text.empty()) {
    const size_t length = text.front() == '"' ? StringLength(text) : 1;
    if (text.front() == '"') bytes += kStringBytes;
    if (text.front() == ',') bytes += kValueBytes;
    if (text.front() == ':') bytes += kMemberBytes;
    if (text.front() == '[' || text.front() == '{') bytes += kContainerBytes;
    longest = std::max(longest, length);
    text.remove_prefix(length);
  }
  return bytes + kLexerCopies * longest;
}

size_t BytesToParseMessage(std::string_view wire, const Descriptor& type) {
  constexpr size_t kFieldBytes = 16 * kGrowth;  // What an unknown one takes.
  CodedInputStream input(reinterpret_cast<const uint8_t*>(wire.data()), std::ssize(wire));
  size_t bytes = 0;
  // Where the input is malformed the parser will stop too.
  for (uint32_t tag = input.ReadTag(); tag != 0; tag = input.ReadTag()) {
    bytes += kFieldBytes;
    const uint32_t wire_type = tag & 7;
    uint64_t number = 0;
    const bool has_number = wire_type == kVarint || wire_type == kLengthDelimited;
    if (has_number && !input.ReadVarint64(&number)) break;
    size_t length = wire_type == kFixed64 ? 8 : wire_type == kFixed32 ? 4 : 0;
    if (wire_type == kLengthDelimited) {
      const std::string_view value = wire.substr(input.CurrentPosition(), number);
      bytes += BytesToParseField(value, type.FindFieldByNumber(static_cast<int>(tag >> 3)));
      length = value.size();
    }
    if (!input.Skip(static_cast<int>(length))) break;
  }
  return bytes;
}

size_t BytesHeldBy(const google::protobuf::Message& message) {
  const size_t bytes = message.SpaceUsedLong();
  return bytes + bytes / 4;
}

size_t BytesToRender(const v1::Chat& chat) {
  // As JSON, as the template's values, and as its output while that grows.
  constexpr size_t kTextCopies = 6;
  constexpr size_t kJsonCopies = 2;
  size_t json = BytesToParseJson(chat.tools_json()) + BytesToParseJson(chat.template_args_json());
  size_t text = 0;
  for (const v1::Message& message : chat.messages()) {
    text += message.SpaceUsedLong();
    for (const v1::ToolCall& call : message.tool_calls()) {
      json += BytesToParseJson(call.arguments_json());
    }
  }
  return kTextCopies * text + kJsonCopies * json;
}

size_t BytesToPrepare(const v1::GenerateRequest& request) {
  constexpr size_t kLongestWordBytes = size_t{3} << 20;  // The tokenizer refuses a longer one.
  constexpr size_t kTextCopies = 3;                      // For normalizing.
  constexpr size_t kStopTableBytes = 8;                  // For each byte of a stop string.
  const size_t text = request.text().size() + request.chat().ByteSizeLong();
  size_t bytes = kTextCopies * text + BytesToTokenize(std::min(text, kLongestWordBytes));
  bytes += BytesToRender(request.chat());
  bytes += kTextCopies * request.constraint().ByteSizeLong();
  bytes += 2 * sizeof(uint32_t) * request.tokens().ids_size();
  bytes += 2 * sizeof(uint32_t) * request.sampling().allowed_token_ids_size();
  return bytes + kStopTableBytes * request.stopping().ByteSizeLong();
}

size_t BytesToTokenize(size_t text_bytes) {
  constexpr size_t kBytesToMerge = 40;  // For each byte of a word.
  return kBytesToMerge * text_bytes;
}

}  // namespace tandem
