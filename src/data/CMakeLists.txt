sluice_layer(data
  USES formats core)
target_include_directories(sluice_data SYSTEM PRIVATE ${SLUICE_XXHASH_INCLUDE})
# Where the program looks for python/sluice and .venv.
set_source_files_properties(python.cc PROPERTIES
  COMPILE_DEFINITIONS SLUICE_SOURCE_DIR="${PROJECT_SOURCE_DIR}")
