set(needs Sluice::torch MPI::MPI_CXX)
sluice_test(api SHARED
  SOURCES fine_tune_test.cc main.cc sharded_model_test.cc LIBRARIES ${needs})

sluice_test_on_3(api -*/cuda 1)

# For the linters. test_install.py builds it as a user would.
add_executable(denoiser EXCLUDE_FROM_ALL ${PROJECT_SOURCE_DIR}/examples/denoiser/denoiser.cc)
target_link_libraries(denoiser PRIVATE sluice_api ${needs})

foreach(target IN ITEMS api_test denoiser)
  target_include_directories(${target} SYSTEM PRIVATE ${torch_root}/include/torch/csrc/api/include)
endforeach()
