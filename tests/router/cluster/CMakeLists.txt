tandem_test(placement_test SOURCES placement_test.cc DEPS tandem_generation)
