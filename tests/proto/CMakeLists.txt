tandem_test(contract_test SOURCES contract_test.cc DEPS tandem_contract)
