#include "router/text/tokenizer/stop_matcher.h"

#include <algorithm>
#include <utility>

#include "router/text/tokenizer/unicode.h"

namespace tandem {

uint32_t StopTable::Stop::Advance(uint32_t matched, char byte) const {
  while (matched > 0 && text[matched] != byte) matched = border[matched];
  return text[matched] == byte ? matched + 1 : 0;
}

StopTable::StopTable(std::vector<std::string> stops) {
  for (std::string& text : stops) {
    if (text.empty()) continue;
    Stop& stop = stops_.emplace_back();
    stop.text = std::move(text);
    stop.border.resize(stop.text.size() + 1);
    for (size_t n = 2; n <= stop.text.size(); ++n) {
      stop.border[n] = stop.Advance(stop.border[n - 1], stop.text[n - 1]);
    }
  }
  std::ranges::sort(stops_, std::greater(), [](const Stop& stop) { return stop.text.size(); });
}

size_t StopTable::bytes() const {
  size_t bytes = stops_.capacity() * sizeof(Stop);
  for (const Stop& stop : stops_) bytes += stop.text.size() + stop.border.size() * sizeof(uint32_t);
  return bytes;
}

StopMatcher::StopMatcher(std::shared_ptr<const StopTable> table, bool keep_stop)
    : table_(std::move(table)),
      keep_stop_(keep_stop),
      progress_(table_ ? table_->stops_.size() : 0) {}

std::string StopMatcher::Add(std::string_view text) {
  if (matched_) return "";
  if (progress_.empty()) return std::string(text);
  for (const char byte : text) {
    buffer_ += byte;
    for (size_t i = 0; i < progress_.size(); ++i) {
      const StopTable::Stop& stop = table_->stops_[i];
      progress_[i] = stop.Advance(progress_[i], byte);
      if (progress_[i] < stop.text.size()) continue;
      if (!enabled_) {
        progress_[i] = stop.border.back();
        continue;
      }
      matched_ = stop.text;
      std::string last = Release(keep_stop_ ? 0 : stop.text.size());
      Finish();
      return last;
    }
  }
  return Release(keep_stop_ ? 0 : std::ranges::max(progress_));
}

std::string StopMatcher::Finish() {
  std::ranges::fill(progress_, 0);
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
