#include "router/text/tokenizer/stop_matcher.h"

#include <algorithm>
#include <utility>

#include "router/text/tokenizer/unicode.h"

namespace tandem {

size_t StopMatcher::Stop::Advance(size_t from, char byte) const {
  while (from > 0 && text[from] != byte) from = border[from];
  return text[from] == byte ? from + 1 : 0;
}

StopMatcher::StopMatcher(std::vector<std::string> stops) {
  for (std::string& text : stops) {
    if (text.empty()) continue;
    Stop& stop = stops_.emplace_back();
    stop.text = std::move(text);
    stop.border.resize(stop.text.size());
    for (size_t n = 2; n < stop.text.size(); ++n) {
      stop.border[n] = stop.Advance(stop.border[n - 1], stop.text[n - 1]);
    }
  }
  std::ranges::sort(stops_, std::greater(), [](const Stop& stop) { return stop.text.size(); });
}

std::string StopMatcher::Add(std::string_view text) {
  if (matched_) return "";
  for (const char byte : text) {
    buffer_ += byte;
    for (Stop& stop : stops_) {
      stop.progress = stop.Advance(stop.progress, byte);
      if (stop.progress < stop.text.size()) continue;
      matched_ = stop.text;
      std::string before = Release(stop.text.size());
      Finish();
      return before;
    }
  }
  size_t keep = 0;
  for (const Stop& stop : stops_) keep = std::max(keep, stop.progress);
  return Release(keep);
}

std::string StopMatcher::Finish() {
  for (Stop& stop : stops_) stop.progress = 0;
  return std::exchange(buffer_, {}).substr(std::exchange(released_, 0));
}

std::string StopMatcher::Release(size_t keep) {
  std::string_view free(buffer_.data() + released_, buffer_.size() - released_ - keep);
  if (!free.empty()) {
    const size_t last = LastCharOffset(free);
    if (FirstChar(free.substr(last)).kind == Utf8Char::kTruncated) free = free.substr(0, last);
  }
  std::string text(free);
  released_ += text.size();
  // Erasing only when half is released keeps a long held prefix from being moved at every call.
  if (2 * released_ >= buffer_.size()) buffer_.erase(0, std::exchange(released_, 0));
  return text;
}

}  // namespace tandem
