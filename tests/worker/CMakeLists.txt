tandem_test(scheduler_test
  SOURCES clock_test.cc overlap_test.cc prompt_pacer_test.cc scheduler_test.cc speculation_test.cc
          versions_test.cc window_test.cc
  DEPS tandem_random_mixes tandem_scheduler tandem_tiny_engine)
tandem_test(threads_test SOURCES threads_test.cc DEPS tandem_scheduler tandem_tiny_engine)
