// hardware_probe.cu for the host compiler. CMake gives a file one language in each folder.

#include "tests/gpu/hardware_probe.cu"  // NOLINT(bugprone-suspicious-include)
