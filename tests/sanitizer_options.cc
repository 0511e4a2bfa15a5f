// The prebuilt libraries grow containers without telling ASan which part is in use.
// NOLINTNEXTLINE(bugprone-reserved-identifier)
extern "C" const char* __asan_default_options() { return "detect_container_overflow=0"; }
