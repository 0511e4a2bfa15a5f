tandem_test(dispatch_test SOURCES dispatcher_test.cc placement_test.cc DEPS tandem_generation)
