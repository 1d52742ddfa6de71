sluice_test(formats
  SOURCES packed_tensor_test.cc safetensors_test.cc token_file_test.cc weight_files_test.cc)
target_compile_definitions(formats_test PRIVATE FIXTURES="${CMAKE_CURRENT_SOURCE_DIR}/fixtures")
target_include_directories(formats_test SYSTEM PRIVATE ${SLUICE_XXHASH_INCLUDE})
