#pragma once

#include <sys/ioctl.h>

#include <memory>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "deploy/cli/standard_input.h"

struct editline;
struct history;

namespace tandem {

// Reads lines from a terminal through libedit, which gives editing keys and a history. Text that is
// pasted stays one line, whatever breaks it has. The history is never written to a file.
class LineEditor {
 public:
  // Sets the locale and the variables that libedit reads, so call it before any thread starts.
  // Returns whether standard input and error are a terminal that an editor can use.
  static bool Prepare();

  // `input` must outlive the editor.
  explicit LineEditor(StandardInput& input);
  LineEditor(const LineEditor&) = delete;
  LineEditor& operator=(const LineEditor&) = delete;
  ~LineEditor();

  // Prompts for a line. Gives nothing after Ctrl-D, and fails as `input` does.
  absl::StatusOr<std::optional<std::string>> ReadLine();
  // Whether anything has been typed on this line, or on the one that failed.
  bool has_text() const;

 private:
  static LineEditor& Of(editline* editor);
  // Returns as libedit expects: 1, or 0 at the end of the input, or -1 with `failure_` set.
  int ReadCharacter(wchar_t& character);
  unsigned char InsertPaste();
  void FollowTerminal();

  StandardInput& input_;
  editline* const editor_;
  struct history* const history_;
  absl::Status failure_;
  winsize size_{};
};

}  // namespace tandem
