#pragma once

#include <map>
#include <string>

#include "deploy/cli/records/json_lines.h"

namespace tandem {

// One line of a file in OpenAI's batch format.
struct BatchItem {
  std::string id;  // Of its record. It follows from what the line says, wherever it stands.
  NumberedLine line;
  std::string problem;  // If not empty, why it cannot be sent.
};

// Checks the lines of one file, in order.
class BatchReader {
 public:
  BatchItem Read(NumberedLine line);
  // Whether any line so far was a JSON object.
  bool saw_an_object() const { return saw_an_object_; }

 private:
  struct Uses {
    size_t first_line = 0;
    int count = 0;
  };

  // By custom_id as JSON, or by the line's text if it has none.
  std::map<std::string, Uses> uses_;
  bool saw_an_object_ = false;
};

}  // namespace tandem
