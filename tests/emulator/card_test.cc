// Which card is used, and which kernels are chosen for it. The emulator's default card has an
// H100's 132 multiprocessors.

#include <gmock/gmock.h>

#include <cstdlib>

#include "tests/emulator/kernel_log.h"
#include "tests/emulator/open_emulator.h"
#include "tests/kernels/long_and_short.h"
#include "tests/kernels/random_matrix.h"
#include "tests/temporary_folder.h"
#include "worker/device.h"

namespace tandem {
namespace {

using testing::HasSubstr;

bool UsesTheWideKernel(const CudaOptions& options, int rows, int outputs) {
  constexpr int kColumns = 32;
  Device device(OpenEmulator(options));
  const auto weights = RandomMatrix(device, {outputs, kColumns, DType::kBFloat16}, 1);
  const Tensor in = device.Put(RandomValues(rows * kColumns, 2), kColumns);
  const Tensor out = device.Poisoned(rows, outputs);
  KernelLog log;
  device->MatMul(in, *weights, {}, out);
  device.Read(out);
  return log.WideProducts() > 0;
}

TEST(CudaCard, OutputsOf4096TakeTheWideKernelFrom65Rows) {
  EXPECT_FALSE(UsesTheWideKernel({}, 64, 4096));
  for (const int rows : {65, 128, 256}) EXPECT_TRUE(UsesTheWideKernel({}, rows, 4096)) << rows;
  // One block would leave the card idle.
  EXPECT_FALSE(UsesTheWideKernel({}, 128, 128));
}

TEST(CudaCard, TestsReachTheWideKernelOnAnyCard) {
  EXPECT_FALSE(UsesTheWideKernel({}, 70, 70));
  EXPECT_TRUE(UsesTheWideKernel({.multiprocessors = 2}, 70, 70));
}

TEST(CudaCard, DecodeSplitsKeysWhenThePartialsOutgrowTheWorkspace) {
  // Each sequence's partials take 16 queries x 16 segments x 1,040 bytes, and 126 fit in 32 MiB.
  constexpr int kSequences = 130;
  constexpr int kSegments = 16;
  Device device(OpenEmulator());
  KernelLog log;
  DecodeBesideALongSequence(device, {16, 1, 256}, kSequences, 2100);
  int split_blocks = 0;
  for (const emulator::KernelRun& run : log.runs()) {
    if (run.blocks[1] == kSegments && run.shared_bytes > 0) split_blocks += run.blocks[0];
  }
  EXPECT_EQ(split_blocks, 2 * kSequences);  // One for each 128 value dimensions.
}

TEST(CudaCard, AutoRefusesAGpuWhoseDriverIsMissing) {
  const TemporaryFolder files;
  files.Write("nvidiactl", "");
  const DeviceOptions options = {.cuda_module = EmulatedModule(), .device_files = files.path()};
  setenv("TANDEM_EMULATOR_DRIVER", "0", /*replace=*/1);
  EXPECT_FALSE(Must(OpenDevice(options)).is_gpu);
  files.Write("nvidia3", "");
  EXPECT_THAT(ErrorOf(OpenDevice(options)), HasSubstr("there is no NVIDIA driver"));
  EXPECT_THAT(ErrorOf(OpenDevice({.cuda_module = "absent.so", .device_files = files.path()})),
              HasSubstr("--device cpu"));
  unsetenv("TANDEM_EMULATOR_DRIVER");
}

}  // namespace
}  // namespace tandem
