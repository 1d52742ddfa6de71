# The extension module, for the Python that LibTorch's wheel belongs to.
if(NOT EXISTS ${torch_lib}/libtorch_python.so OR SLUICE_SANITIZE)
  return()
endif()
if(NOT Python_EXECUTABLE AND NOT SKBUILD AND EXISTS ${PROJECT_SOURCE_DIR}/.venv/bin/python)
  set(Python_EXECUTABLE ${PROJECT_SOURCE_DIR}/.venv/bin/python)
endif()
find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)

file(GLOB sources CONFIGURE_DEPENDS *.cc)
Python_add_library(extension MODULE WITH_SOABI ${sources})
target_link_libraries(extension PRIVATE sluice_cli sluice_api Sluice::torch
                                        ${torch_lib}/libtorch_python.so)
# It has its own copy of Sluice and of what that compiles in, and shows Python only its entry.
target_link_options(extension PRIVATE LINKER:--exclude-libs,ALL)
set_target_properties(extension PROPERTIES OUTPUT_NAME _engine CXX_VISIBILITY_PRESET hidden)
if(SKBUILD)
  install(TARGETS extension DESTINATION sluice)
else()
  set_target_properties(extension PROPERTIES
    LIBRARY_OUTPUT_DIRECTORY ${PROJECT_SOURCE_DIR}/python/sluice)
endif()
add_dependencies(sluice extension)  # the program turns to it for transformers' models
