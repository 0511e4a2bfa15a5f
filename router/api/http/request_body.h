#pragma once

#include <algorithm>
#include <boost/asio/buffer.hpp>
#include <boost/beast/http/message.hpp>
#include <boost/optional.hpp>
#include <cstdint>
#include <string>

#include "absl/status/status.h"
#include "router/request/memory_budget.h"

namespace tandem {

// A body for Beast's parser that takes memory from the budget as its bytes arrive, so a client
// cannot hold more than twice what it has sent. The body of a refused request is read and dropped.
// NOLINTBEGIN(readability-identifier-naming): Beast gives the names.
struct RequestBody {
  struct value_type {
    void Append(std::string_view bytes, size_t most) {
      if (!is_wanted || !refusal.ok()) return;
      if (const size_t needed = text.size() + bytes.size(); needed > text.capacity()) {
        const size_t capacity = std::max(needed, std::min(2 * text.capacity(), most));
        refusal = lease.Resize(capacity, "the body");
        std::string larger;
        if (refusal.ok()) {
          larger.reserve(capacity);
          larger += text;
        }
        text.swap(larger);
      }
      if (!refusal.ok()) return lease.Release();
      text += bytes;
    }

    std::string text;
    MemoryLease lease;
    bool is_wanted = true;
    absl::Status refusal;
  };

  class reader {
   public:
    template <class Header>
    reader(Header& /*header*/, value_type& body) : body_(body) {}

    void init(const boost::optional<uint64_t>& length, boost::system::error_code& error) {
      length_ = length.value_or(SIZE_MAX);
      error = {};
    }
    size_t put(boost::asio::const_buffer bytes, boost::system::error_code& error) {
      body_.Append({static_cast<const char*>(bytes.data()), bytes.size()}, length_);
      error = {};
      return bytes.size();
    }
    static void finish(boost::system::error_code& error) { error = {}; }

   private:
    value_type& body_;
    size_t length_ = 0;
  };
};
// NOLINTEND(readability-identifier-naming)

}  // namespace tandem
