// What the sanitizers need beside prebuilt libraries, which have none.

#include "absl/synchronization/mutex.h"

// Those grow containers, and fill the bytes that absl::Cord's header has poisoned, without telling
// ASan which part is in use.
// NOLINTNEXTLINE(bugprone-reserved-identifier)
extern "C" const char* __asan_default_options() {
  return "detect_container_overflow=0:allow_user_poisoning=0";
}

#ifdef ABSL_HAVE_THREAD_SANITIZER
// Under TSan Abseil's header looks for this in the library, where it is inline and empty.
void absl::Mutex::Dtor() {}
#endif
