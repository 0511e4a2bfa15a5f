tandem_test(sampling_test SOURCES sampling_test.cc DEPS tandem_sampling)
tandem_test(model_identity_test SOURCES model_identity_test.cc DEPS tandem_files)
