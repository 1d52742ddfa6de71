find_package(spdlog REQUIRED)
find_package(nlohmann_json 3.10 REQUIRED)

sluice_layer(core
  CUDA_SOURCES cuda_device.cc
  LIBRARIES spdlog::spdlog)
target_link_libraries(sluice_core PUBLIC nlohmann_json::nlohmann_json Threads::Threads)

# Loading and saving a model go through that one's loops, which the compiler then vectorizes.
set_source_files_properties(buffer.cc PROPERTIES COMPILE_OPTIONS -O3)
