tandem_test(http_test SOURCES block_dialects_test.cc http_server_test.cc openai_api_test.cc
            request_reader_test.cc test_client.cc DEPS tandem_http)
