// A safetensors header or index, and then the tensors that it describes.

#include <array>
#include <bit>

#include "engine/checkpoint/checkpoint.h"
#include "tests/fuzz/fuzz.h"

namespace tandem {
namespace {

std::string File(std::string_view header) {
  const auto length = std::bit_cast<std::array<char, 8>>(uint64_t{header.size()});
  return std::string(length.begin(), length.end()).append(header).append(1024, '\1');
}

}  // namespace

void Fuzz(std::string_view input) {
  const bool is_index = input.find("weight_map") != std::string_view::npos;
  std::filesystem::remove(Scratch().path() / "model.safetensors");
  Scratch().Write("part.safetensors", File("{}"));
  Scratch().Write(is_index ? "model.safetensors.index.json" : "model.safetensors",
                  is_index || !input.starts_with('{') ? std::string(input) : File(input));
  using enum QuantScheme::Packing;
  const QuantScheme zero_points = {kPackedInts, 4, 1, 32, /*has_zero_points=*/true};
  const QuantScheme transposed = {input.size() % 2 == 0 ? kAwq : kGptq, 4, 1, 32, true};
  const Quantization quantization = {
      {{{kFloat8, 8, 2, 32}}, {{kInt8}}, {zero_points}, {transposed}}};
  const auto source = OpenCheckpoint(Scratch().path(), quantization);
  if (!source.ok()) return;
  std::ignore = (*source)->ReadIndices("indices", {2, 2}, 1 << 30);
  for (const char* name : {"plain.weight", "fp8.weight", "fp4.weight"}) {
    for (const Slice columns : {Slice::All(64), Slice{64, 32, 32}}) {
      const auto rows = (*source)->Open({name, {4, 64}, 1, 3, columns});
      if (!rows.ok()) continue;
      std::vector<std::byte> out(3 * rows->shape.row_bytes());
      std::ignore = rows->read(0, out);
    }
  }
}

}  // namespace tandem
