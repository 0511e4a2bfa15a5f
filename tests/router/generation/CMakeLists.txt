tandem_test(drafting_test SOURCES drafting_test.cc turn_pool_test.cc DEPS tandem_drafting)
