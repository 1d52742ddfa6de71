sluice_test(data
  SOURCES cache_test.cc config_test.cc corpus_test.cc readers_test.cc rows_test.cc sampler_test.cc
          sources_test.cc token_records_test.cc)

# For tests/python.
add_executable(data_driver data_driver.cc)
target_link_libraries(data_driver PRIVATE sluice_data)
