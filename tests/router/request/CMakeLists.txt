tandem_test(drafting_test SOURCES drafting_test.cc DEPS tandem_generation)
tandem_test(sharing_test SOURCES fair_pool_test.cc memory_estimates_test.cc sharing_test.cc DEPS tandem_generation)
