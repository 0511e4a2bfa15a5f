tandem_test(sampler_test SOURCES sampler_test.cc DEPS tandem_samplers)
tandem_test(schema_test SOURCES schema_test.cc DEPS tandem_schema)
