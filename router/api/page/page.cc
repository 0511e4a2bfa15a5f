#include "router/api/page/page.h"

#include <google/protobuf/util/json_util.h>

#include <string_view>

#include "absl/strings/strip.h"

namespace tandem {
namespace {

struct PageFile {
  std::string_view name;
  std::string_view text;
};

constexpr PageFile kPageFiles[] = {
#include "page_files.inc"
};

// The page may load and call this server alone, may not be framed, and cannot turn a string into
// markup or code: with no trusted types, a browser refuses innerHTML.
constexpr HttpField kPageFields[] = {
    {"Content-Security-Policy",
     "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
     "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
     "require-trusted-types-for 'script'; trusted-types 'none'"},
    {"X-Content-Type-Options", "nosniff"},
    {"Cache-Control", "no-cache"}};

constexpr HttpField kStatusFields[] = {{"Cache-Control", "no-store"}};

std::string_view ContentTypeOf(std::string_view name) {
  if (name.ends_with(".html")) return "text/html; charset=utf-8";
  if (name.ends_with(".css")) return "text/css; charset=utf-8";
  if (name.ends_with(".svg")) return "image/svg+xml";
  return "text/javascript; charset=utf-8";
}

// The same JSON as `tandem status --json` prints.
HttpReply StatusReply(const v1::GetStatusResponse& status) {
  HttpReply reply = {.fields = kStatusFields};
  const absl::Status printed = google::protobuf::util::MessageToJsonString(
      status, &reply.body,
      {.always_print_fields_with_no_presence = true, .preserve_proto_field_names = true});
  if (!printed.ok())
    return {.status = 500, .body = printed.ToString(), .content_type = "text/plain"};
  return reply;
}

}  // namespace

std::optional<HttpReply> AnswerPage(const HttpRequest& request, const Inference& inference) {
  if (request.method != "GET") return std::nullopt;
  if (request.path == "/status" && request.caller.access.ok()) {
    return StatusReply(inference.GetStatus());
  }
  std::string_view name = request.path;
  if (name == "/") {
    name = "index.html";
  } else if (!absl::ConsumePrefix(&name, "/page/")) {
    return std::nullopt;
  }
  for (const PageFile& file : kPageFiles) {
    if (file.name != name) continue;
    return HttpReply{
        .body = std::string(file.text), .content_type = ContentTypeOf(name), .fields = kPageFields};
  }
  return std::nullopt;
}

}  // namespace tandem
