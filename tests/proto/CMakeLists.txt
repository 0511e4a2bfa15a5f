tandem_test(contract_test SOURCES contract_test.cc DEPS tandem_contract)
tandem_test(model_identity_test SOURCES model_identity_test.cc DEPS tandem_support)
