find_package(CLI11 REQUIRED)

# The Python extension has the commands too.
file(GLOB sources RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} CONFIGURE_DEPENDS *.cc)
list(REMOVE_ITEM sources main.cc)
add_library(sluice_cli STATIC ${sources})
target_compile_definitions(sluice_cli PRIVATE SLUICE_VERSION="${PROJECT_VERSION}")
target_link_libraries(sluice_cli PUBLIC sluice_train PRIVATE Sluice::torch CLI11::CLI11)

add_executable(sluice main.cc)
target_link_libraries(sluice PRIVATE sluice_cli)
