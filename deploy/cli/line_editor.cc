#include "deploy/cli/line_editor.h"

#include <histedit.h>
#include <langinfo.h>
#include <termios.h>
#include <unistd.h>

#include <algorithm>
#include <clocale>
#include <cstdio>
#include <cstdlib>
#include <cwchar>
#include <iostream>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/log/check.h"
#include "absl/status/status_macros.h"
#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "proto/model_files/hub_cache.h"
#include "proto/runtime/files.h"

namespace tandem {
namespace {

constexpr int kHistoryLines = 1000;
constexpr std::string_view kEraseBelow = "\r\033[J";  // The cursor's line too.

// When asked to, a terminal puts marks around pasted text ("bracketed paste").
constexpr std::string_view kMarkPastes = "\033[?2004h";
constexpr std::string_view kDoNotMarkPastes = "\033[?2004l";
constexpr std::wstring_view kEndOfPaste = L"\033[201~";

// Keys that people expect from their shell, and that libedit leaves unbound or binds otherwise.
constexpr std::pair<const char*, const char*> kKeyBindings[] = {
    {"^R", "em-inc-search-prev"}, {"^W", "ed-delete-prev-word"}, {"^U", "vi-kill-line-prev"},
    {"\\e[1;5C", "em-next-word"}, {"\\e[1;5D", "ed-prev-word"},  {"\\e[3~", "ed-delete-next-char"},
    {"\\e[1~", "ed-move-to-beg"}, {"\\e[4~", "ed-move-to-end"},  {"\\e[200~", "insert-paste"}};

// The toolchain's ncurses knows only the toolchain's descriptions of terminals, which an installed
// copy lacks, and it names their folders otherwise than systems do. But it takes one description
// in the variable TERMINFO, in hexadecimal.
void UseSystemTerminfo(std::string_view type) {
  const std::vector<std::string> folders =
      absl::StrSplit(absl::StrCat(FirstVariable({"TERMINFO"}).value_or(""),
                                  ":~/.terminfo:", FirstVariable({"TERMINFO_DIRS"}).value_or(""),
                                  ":/etc/terminfo:/lib/terminfo:/usr/share/terminfo"),
                     ':', absl::SkipEmpty());
  for (const std::string& folder : folders) {
    const absl::StatusOr<std::string> description =
        ReadTextFile(absl::StrCat(folder, "/", type.substr(0, 1), "/", type));
    if (!description.ok()) continue;
    setenv("TERMINFO", ("hex:" + absl::BytesToHexString(*description)).c_str(), /*replace=*/1);
    return;
  }
}

bool UseUtf8Locale(const char* name) {
  return std::setlocale(LC_CTYPE, name) != nullptr &&
         std::string_view(nl_langinfo(CODESET)) == "UTF-8";
}

}  // namespace

bool LineEditor::Prepare() {
  const char* type = std::getenv("TERM");
  if (type == nullptr || *type == '\0' || std::string_view(type) == "dumb") return false;
  if (isatty(STDIN_FILENO) != 1 || isatty(STDERR_FILENO) != 1) return false;
  UseSystemTerminfo(type);
  // Under any other locale libedit would drop what is not ASCII.
  return UseUtf8Locale("") || UseUtf8Locale("C.UTF-8");
}

LineEditor::LineEditor(StandardInput& input)
    : input_(input), editor_(el_init("tandem", stdin, stderr, stderr)), history_(history_init()) {
  CHECK(editor_ != nullptr && history_ != nullptr);
  HistEvent event;
  history(history_, &event, H_SETSIZE, kHistoryLines);
  history(history_, &event, H_SETUNIQUE, 1);
  const auto prompt = [](EditLine* /*editor*/) { return "> "; };
  const auto read_character = [](EditLine* editor, wchar_t* character) {
    return Of(editor).ReadCharacter(*character);
  };
  const auto insert_paste = [](EditLine* editor, wint_t /*key*/) {
    return Of(editor).InsertPaste();
  };
  el_set(editor_, EL_CLIENTDATA, this);
  el_set(editor_, EL_EDITOR, "emacs");
  el_set(editor_, EL_HIST, history, history_);
  el_set(editor_, EL_PROMPT, +prompt);
  el_set(editor_, EL_GETCFN, +read_character);
  el_wset(editor_, EL_ADDFN, L"insert-paste", L"Insert pasted text", +insert_paste);
  for (const auto& [key, action] : kKeyBindings) el_set(editor_, EL_BIND, key, action, nullptr);
  el_source(editor_, nullptr);  // The user's ~/.editrc.
}

LineEditor::~LineEditor() {
  el_end(editor_);
  history_end(history_);
}

absl::StatusOr<std::optional<std::string>> LineEditor::ReadLine() {
  ioctl(STDIN_FILENO, TIOCGWINSZ, &size_);
  el_resize(editor_);
  // Before the prompt shows, or else the terminal would itself echo what is typed at once.
  el_set(editor_, EL_PREP_TERM, 1);
  std::cerr << kMarkPastes;
  int count = 0;
  const char* line = el_gets(editor_, &count);
  std::cerr << kDoNotMarkPastes;
  RETURN_IF_ERROR(std::exchange(failure_, absl::OkStatus()));
  if (line == nullptr) return std::nullopt;
  std::string text(absl::StripTrailingAsciiWhitespace(line));
  HistEvent event;
  if (!text.empty()) history(history_, &event, H_ENTER, text.c_str());
  return text;
}

bool LineEditor::has_text() const {
  const LineInfoW& line = *el_wline(editor_);
  return line.lastchar != line.buffer;
}

LineEditor& LineEditor::Of(EditLine* editor) {
  void* self = nullptr;
  el_get(editor, EL_CLIENTDATA, &self);
  return *static_cast<LineEditor*>(self);
}

int LineEditor::ReadCharacter(wchar_t& character) {
  constexpr size_t kInvalid = -1;
  constexpr size_t kIncomplete = -2;
  std::mbstate_t state{};
  while (true) {
    const absl::StatusOr<std::optional<char>> byte = input_.ReadByte([this] { FollowTerminal(); });
    failure_.Update(byte.status());
    if (!byte.ok()) return -1;
    if (!byte->has_value()) return 0;
    const size_t result = std::mbrtowc(&character, &**byte, 1, &state);
    if (result == kInvalid) character = L'\uFFFD';
    if (result != kIncomplete) return 1;
  }
}

unsigned char LineEditor::InsertPaste() {
  std::wstring text;
  while (!text.ends_with(kEndOfPaste)) {
    wchar_t character = 0;
    if (ReadCharacter(character) != 1) return CC_EOF;
    if (character != L'\0') text += character;
  }
  text.resize(text.size() - kEndOfPaste.size());
  std::ranges::replace(text, L'\r', L'\n');
  el_winsertstr(editor_, text.c_str());
  return CC_REFRESH;
}

// libedit would do this in signal handlers, which could run on any of gRPC's threads.
void LineEditor::FollowTerminal() {
  winsize size{};
  ioctl(STDIN_FILENO, TIOCGWINSZ, &size);
  if (size.ws_col != std::exchange(size_, size).ws_col) {
    // Terminals differ in how they wrap what was typed again, so it is drawn afresh below.
    el_resize(editor_);
    std::cerr << (has_text() ? "\n" : "") << kEraseBelow;
    el_set(editor_, EL_REFRESH);
  }
  // After Ctrl-Z and `fg`, the terminal is in the mode in which the shell runs programs.
  termios mode{};
  int is_editing = 0;
  el_get(editor_, EL_EDITMODE, &is_editing);
  if (is_editing == 0 || tcgetattr(STDIN_FILENO, &mode) != 0 || (mode.c_lflag & ICANON) == 0)
    return;
  el_set(editor_, EL_PREP_TERM, 0);
  el_set(editor_, EL_PREP_TERM, 1);
  std::cerr << kMarkPastes;
  el_set(editor_, EL_REFRESH);
}

}  // namespace tandem
