// ggml_blocks_driver TYPE COLUMNS reads stored rows from standard input, and writes their values
// as float32, by way of the type that holds them in memory.

#include <iostream>
#include <iterator>
#include <string>
#include <vector>

#include "engine/checkpoint/ggml_blocks.h"
#include "kernels/formats/convert.h"

namespace tandem {
namespace {

absl::Status WidenStandardInput(uint32_t type, int columns) {
  const absl::StatusOr<GgmlRows> format = GgmlRows::Of(type, columns);
  if (!format.ok()) return format.status();
  const std::string stored(std::istreambuf_iterator<char>(std::cin), {});
  const MatrixShape& shape = format->shape();
  std::vector<std::byte> rows(stored.size() / format->stored_row_bytes() * shape.row_bytes());
  absl::Status status = format->Convert(std::as_bytes(std::span(stored)), rows);
  std::vector<float> values(columns);
  for (size_t at = 0; status.ok() && at < rows.size(); at += shape.row_bytes()) {
    WidenRow(shape, &rows[at], values.data());
    std::cout.write(reinterpret_cast<const char*>(values.data()), sizeof(float) * columns);
  }
  return status;
}

}  // namespace
}  // namespace tandem

int main(int argc, char** argv) {
  if (argc != 3) return 2;
  const absl::Status status = tandem::WidenStandardInput(std::stoi(argv[1]), std::stoi(argv[2]));
  std::cerr << status.message();
  return status.ok() ? 0 : 1;
}
