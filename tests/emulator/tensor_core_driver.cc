// Usage: tensor_core_driver ampere|hopper|hopper-fp8
// Reads the operands and the float32 sums of one tile after another, and writes the new sums.

#include <iostream>
#include <string_view>

#include "tests/emulator/tensor_core.h"

int main(int argc, char** argv) {
  const std::string_view name = argc == 2 ? argv[1] : "";
  tandem::emulator::TileOperands operands;
  tandem::TensorCore core = name == "ampere" ? tandem::kAmpereBFloat16 : tandem::kHopperBFloat16;
  if (name == "hopper-fp8") {
    core = tandem::kHopperFloat8;
    operands.depth = tandem::emulator::kMostDepth;
  }
  const auto read = [](auto& array) {
    return !std::cin.read(reinterpret_cast<char*>(&array), sizeof(array)).fail();
  };
  float sums[16][8];
  while (read(operands.left) && read(operands.right) && read(sums)) {
    tandem::emulator::MultiplyTile(core, operands, sums);
    std::cout.write(reinterpret_cast<const char*>(&sums), sizeof(sums));
  }
  return 0;
}
