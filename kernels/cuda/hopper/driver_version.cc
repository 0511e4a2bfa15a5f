// CuTe calls this one function of the driver's library by name. Linking that library would stop the
// module from loading, and so from saying what is wrong, on a machine without a driver.

#include <cuda_runtime_api.h>

// Both APIs give 0 for success.
extern "C" int cuDriverGetVersion(int* version) { return cudaDriverGetVersion(version); }
