#include "router/text/template/chat_template.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <nlohmann/json.hpp>
#include <thread>

#include "absl/strings/str_cat.h"
#include "tests/temporary_folder.h"

namespace tandem {
namespace {

using ::testing::AllOf;
using ::testing::HasSubstr;
using ::testing::StartsWith;

std::string Repeat(std::string_view text, int times) {
  std::string repeated;
  for (int i = 0; i < times; ++i) repeated += text;
  return repeated;
}

// The text with its marked spans between « and », or the error.
std::string Show(const absl::StatusOr<MarkedText>& prompt) {
  if (!prompt.ok()) return prompt.status().ToString();
  std::string shown;
  size_t at = 0;
  for (const auto [begin, end] : prompt->literal_spans) {
    EXPECT_TRUE(at <= begin && begin < end && end <= prompt->text.size());
    absl::StrAppend(&shown, prompt->text.substr(at, begin - at), "«",
                    prompt->text.substr(begin, end - begin), "»");
    at = end;
  }
  return shown + prompt->text.substr(at);
}

auto IsInvalid(const std::string& part) {
  return AllOf(StartsWith("INVALID_ARGUMENT"), HasSubstr(part));
}

class ChatTemplateTest : public ::testing::Test {
 protected:
  std::string RenderFolder(const std::filesystem::path& override_file = {}) const {
    const auto loaded = ChatTemplate::Load(folder_.path(), override_file);
    return loaded.ok() ? Show((*loaded)->Render(input_)) : loaded.status().ToString();
  }

  std::string Render(std::string_view source) const {
    folder_.Write("chat_template.jinja", source);
    return RenderFolder();
  }

  const TemporaryFolder folder_;
  Json messages_ = Json::parse(R"([{"role": "user", "content": " é<b> c "}])");
  Json tools_;
  Json arguments_;
  ChatInput input_{.messages = &messages_, .tools = &tools_, .arguments = &arguments_};
};

TEST_F(ChatTemplateTest, MarksFollowTextThroughOperations) {
  const std::pair<const char*, const char*> cases[] = {
      {"'(' + c + ')'", "(« é<b> c »)"},
      {"1 ~ c ~ c", "1« é<b> c  é<b> c »"},
      {"m[1:4]", "«é<b»"},
      {"m[::-1]", ")«c >b<é»("},
      {"m[0] ~ m[1] ~ m[-1]", "(«é»)"},
      {"m * 2", "(«é<b> c»)(«é<b> c»)"},
      {"m.split()", "['(«é<b>»', '«c»)']"},
      {"m.rsplit('b')[1]", "«> c»)"},
      {"m.partition('<b>') | join('|')", "(«é»|«<b>»|« c»)"},
      {"m.strip('(é')", "«<b> c»)"},
      {"m.replace('<b>', '<s>')", "(«é»<s>« c»)"},
      {"'<s>_'.replace('_', c)", "<s>« é<b> c »"},
      {"c.join('ab')", "a« é<b> c »b"},
      {"m | list | join", "(«é<b> c»)"},
      {"m | upper", "(«É<B> C»)"},
      {"m | title", "(«É<B> C»)"},
      {"m | e", "(«é&lt;b&gt; c»)"},
      {"(m ~ '\\n' ~ m) | indent(1)", "(«é<b> c»)\n («é<b> c»)"},
      {"m | tojson(ensure_ascii=true)", "\"(«\\u00e9<b> c»)\""},
      {"'<s>{:.3}'.format(m)", "<s>(«é<»"},
      {"m.format()", "(«é<b> c»)"},
      {"'<s>%9s' % m", "<s> («é<b> c»)"},
      {"strftime_now(m ~ '%Y')", "(«é<b> c»)1970"},
      {"messages", "[{'«role»': 'user', '«content»': '« é<b> c »'}]"},
      {"dict(**messages[0]) | first", "«role»"},
      {"quote(c)", "<q>« é<b> c »</q>"},
  };
  for (const auto& [expression, expected] : cases) {
    EXPECT_EQ(Render(absl::StrCat("{% set c = messages[0].content %}"
                                  "{% set m %}({{ c | trim }}){% endset %}"
                                  "{% macro quote(x) %}<q>{{ x }}</q>{% endmacro %}{{ ",
                                  expression, " }}")),
              expected)
        << expression;
  }
}

TEST_F(ChatTemplateTest, OnlyAPlainRoleAndSpecialTokensAreUnmarked) {
  folder_.Write("tokenizer_config.json", R"({"bos_token": "<s>"})");
  messages_ = Json::parse(R"([{"role": "tool_Result"}, {"role": "a|><|b"}])");
  arguments_ = Json::parse(R"({"extra": {"role": "user"}})");
  EXPECT_EQ(Render("{{ bos_token }}{% for m in messages %}<|{{ m.role }}|>{% endfor %}"
                   "{{ extra.role }}"),
            "<s><|tool_Result|><|«a|><|b»|>«user»");
}

TEST_F(ChatTemplateTest, ToolsKeepTheirKeyOrderAndAreNotEscaped) {
  tools_ = Json::parse(R"([{"z": "it's <é> & more", "a": 1}])");
  EXPECT_EQ(Render("{{ tools[0] | tojson }}"), R"({"«z»": "«it's <é> & more»", "«a»": 1})");
}

TEST_F(ChatTemplateTest, ContinuesTheFinalMessage) {
  input_.continue_final_message = true;
  EXPECT_EQ(Render("{{ add_generation_prompt }}{{ messages[0].content }}</s>"), "False« é<b> c »");
  EXPECT_EQ(Render("{{ messages[0].content | trim }}</s>"), "«é<b> c»");
  EXPECT_THAT(Render("</s>"), IsInvalid("drops or rewrites"));
  messages_[0]["content"] = nullptr;
  EXPECT_THAT(Render("a"), IsInvalid("no text to continue"));
  arguments_ = {{"add_generation_prompt", true}};
  EXPECT_THAT(Render("a"), IsInvalid("cannot both be true"));
}

TEST_F(ChatTemplateTest, ArgumentsSetVariablesButNotReservedOnes) {
  folder_.Write("tokenizer_config.json", R"({"image_token": "<i>"})");
  EXPECT_EQ(Render("{{ add_generation_prompt }}"), "True");
  arguments_ = {{"add_generation_prompt", false}};
  EXPECT_EQ(RenderFolder(), "False");
  for (const char* name : {"messages", "tools", "bos_token", "image_token"}) {
    arguments_ = {{name, "x"}};
    EXPECT_THAT(RenderFolder(), IsInvalid(absl::StrCat("'", name, "' is reserved")));
  }
}

TEST_F(ChatTemplateTest, RefusesMalformedInput) {
  messages_[0]["content"] = "\xF0";
  EXPECT_THAT(Render("a"), IsInvalid("not valid UTF-8"));
  arguments_ = Json::array();
  EXPECT_THAT(RenderFolder(), IsInvalid("arguments must be an object"));
  tools_ = Json::array({1});
  EXPECT_THAT(RenderFolder(), IsInvalid("tools[0] must be an object"));
  messages_ = "hi";
  EXPECT_THAT(RenderFolder(), IsInvalid("messages must be an array"));
  messages_ = Json::array();
  EXPECT_THAT(RenderFolder(), IsInvalid("messages is empty"));
}

TEST_F(ChatTemplateTest, ShowsTheGivenTime) {
  input_.unix_time = 1741338301;
  EXPECT_EQ(Render("{{ strftime_now('%a %-d %B %Y, %H:%M:%S') }}"), "Fri 7 March 2025, 09:05:01");
}

TEST_F(ChatTemplateTest, ErrorsNameTheCauseAndLine) {
  const std::pair<const char*, const char*> cases[] = {
      {"{{ raise_exception('Roles must alternate') }}", "request: Roles must alternate"},
      {"\n{% include 'x' %}", "chat_template.jinja, line 2: the tag 'include' is not supported"},
      {"{# \n #}\n{{ 1 | wordwrap }}", "line 3: the filter 'wordwrap' is not supported"},
      {"\n{% for x in [] recursive %}{% endfor %}", "line 2: a 'recursive' loop is not supported"},
      {"{{ '\n' ~\n'a'.encode() }}", "line 3: the method 'encode' is not supported"},
      {"\n{% if 1 %}\n\na", "line 2: this block is never closed by 'endif'"},
      {"{% macro m() %}\n{{ a.b }}{% endmacro %}\n{{ m() }}", "line 2: 'a' is undefined"},
      {"{{ messages.append(1) }}", "line 1: the method 'append'"},
      {"\xFF", "not valid UTF-8"},
  };
  for (const auto& [source, error] : cases) EXPECT_THAT(Render(source), IsInvalid(error)) << source;
}

TEST_F(ChatTemplateTest, BoundsTheSource) {
  EXPECT_THAT(Render(Repeat("ab", 1 << 20)), IsInvalid("the limit is 1048576"));
  for (const char* part : {"(", "[", "-", "not ", "1 + ", "a.", "1 if 1 else ", "a|"}) {
    EXPECT_THAT(Render("{{ " + Repeat(part, 20000) + "a }}"), IsInvalid("nests deeper")) << part;
  }
  EXPECT_THAT(Render(Repeat("{% if 1 %}", 20000)), IsInvalid("nests deeper"));
}

TEST_F(ChatTemplateTest, BoundsRendering) {
  const auto repeatedly = [](std::string_view body) {
    return absl::StrCat("{% set n = namespace(v='a') %}{% for i in range(100000) %}", body,
                        "{% endfor %}");
  };
  const std::pair<std::string, const char*> cases[] = {
      {repeatedly("{% for j in range(100000) %}{% endfor %}"), "steps"},
      {"{% set s = 'a' * 10000000 %}" + repeatedly("{{ 'b' in s }}"), "steps"},
      {repeatedly("{% set n.v = n.v + n.v %}"), "past 64 MiB"},
      {repeatedly("{{ 'a' * 10000 }}"), "past 64 MiB"},
      {repeatedly("{% set n.v = [n.v] %}"), "nests deeper"},
      {repeatedly("{% set n.v = [n.v, 'a' * 20000000] %}"), "512 MiB of memory"},
      {"{{ 'a' * 10 ** 30 }}", "past 64 MiB"},
      {"{{ 9 ** (9 ** 9) }}", "outgrows"},
      {"{% macro m() %}{{ m() }}{% endmacro %}{{ m() }}", "recurses deeper"},
      {"{% set n = namespace() %}{% set n.v = n %}{{ n }}", "recurses deeper"},
  };
  for (const auto& [source, error] : cases) EXPECT_THAT(Render(source), IsInvalid(error)) << source;
  EXPECT_EQ(Render("{{ 1 }}"), "1");
}

// Every byte copied or scanned costs steps, so quadratic work would exceed the limit.
TEST_F(ChatTemplateTest, LongConversationsFitTheLimits) {
  messages_ = Json(50000, Json{{"role", "user"}, {"content", Repeat("é", 100)}});
  arguments_ = {{"long", Repeat("é", 100000)}};
  const std::string shown = Render(
      "{% for m in messages %}{{ '<' + messages[loop.index0].content | trim + '>' }}"
      "{{ '.' if loop.revindex == 1 }}{% endfor %}"
      "{% for i in range(long | length) %}{{ long[i] }}{% endfor %}");
  EXPECT_TRUE(shown ==
              Repeat("<«" + Repeat("é", 100) + "»>", 50000) + ".«" + Repeat("é", 100000) + "»")
      << shown.substr(0, 200);
}

TEST_F(ChatTemplateTest, RendersOnManyThreadsAtOnce) {
  folder_.Write("chat_template.jinja",
                "{% set n = namespace(v='é') %}{% for i in range(200) %}"
                "{% set n.v = n.v + messages[0].content + 'éa'[1] %}{% endfor %}{{ n.v }}");
  const auto loaded = ChatTemplate::Load(folder_.path(), {});
  ASSERT_TRUE(loaded.ok());
  std::vector<std::jthread> threads;
  for (const char* word : {"one", "two", "three", "four"}) {
    threads.emplace_back([&loaded, word] {
      const Json messages = Json::array({{{"content", word}}});
      for (int i = 0; i < 50; ++i) {
        EXPECT_EQ(Show((*loaded)->Render({.messages = &messages})),
                  "é" + Repeat(absl::StrCat("«", word, "»a"), 200));
      }
    });
  }
}

TEST_F(ChatTemplateTest, TakesTheFirstSourceThatExists) {
  folder_.Write("tokenizer_config.json", R"({"chat_template": null})");
  EXPECT_THAT(RenderFolder(), StartsWith("NOT_FOUND"));
  folder_.Write("tokenizer_config.json", R"({"chat_template": "config"})");
  EXPECT_EQ(RenderFolder(), "config");
  folder_.Write("chat_template.json", R"({"chat_template": "json"})");
  EXPECT_EQ(RenderFolder(), "json");
  EXPECT_EQ(Render("{{ 'jinja' }}"), "jinja");
  EXPECT_EQ((*ChatTemplate::Load(folder_.path(), {}))->source(), "{{ 'jinja' }}");
  EXPECT_THAT(RenderFolder(folder_.path() / "mine"), IsInvalid("mine"));
  folder_.Write("mine", "override");
  EXPECT_EQ(RenderFolder(folder_.path() / "mine"), "override");
}

TEST_F(ChatTemplateTest, ChoosesAmongNamedTemplates) {
  folder_.Write("tokenizer_config.json",
                R"({"chat_template": [{"name": "rag", "template": "r"}]})");
  EXPECT_THAT(RenderFolder(), IsInvalid("none named 'default'"));
  folder_.Write("tokenizer_config.json", R"({"chat_template": [7]})");
  EXPECT_THAT(RenderFolder(), IsInvalid("a name and a template"));
  folder_.Write("tokenizer_config.json",
                R"({"chat_template": [{"name": "tool_use", "template": "t"},
                                                       {"name": "default", "template": "d"}]})");
  EXPECT_EQ(RenderFolder(), "d");
  tools_ = Json::parse("[{}]");
  EXPECT_EQ(RenderFolder(), "t");
  folder_.Write("additional_chat_templates/tool_use.jinja", "file");
  EXPECT_EQ(Render("d"), "file");
}

TEST_F(ChatTemplateTest, ReadsSpecialTokensFromBothFiles) {
  folder_.Write("special_tokens_map.json",
                R"({"bos_token": "<old>", "eos_token": {"content": "</s>"}})");
  folder_.Write("tokenizer_config.json", R"({"bos_token": "<s>", "add_bos_token": true})");
  EXPECT_EQ(Render("{{ bos_token }}{{ eos_token }}{{ add_bos_token }}"), "<old></s>");
  folder_.Write("tokenizer_config.json", R"({"bos_token": "<s>", "added_tokens_decoder": {}})");
  EXPECT_EQ(RenderFolder(), "<s></s>");
}

}  // namespace
}  // namespace tandem
