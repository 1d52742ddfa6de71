sluice_test(core
  SOURCES buffer_test.cc error_test.cc event_test.cc fields_test.cc file_test.cc host_stream_test.cc
          host_test.cc json_test.cc process_test.cc random_test.cc stream_test.cc text_test.cc)
