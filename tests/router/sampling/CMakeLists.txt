tandem_test(sampler_test SOURCES sampler_test.cc DEPS tandem_samplers)
