tandem_test(drafting_test SOURCES drafting_test.cc DEPS tandem_drafting)
