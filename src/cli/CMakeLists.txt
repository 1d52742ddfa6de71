find_package(CLI11 REQUIRED)

# The Python extension has the commands too.
file(GLOB sources RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} CONFIGURE_DEPENDS *.cc)
list(REMOVE_ITEM sources main.cc)

file(GLOB recipe_files CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/configs/recipes/*.yaml)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${recipe_files})
foreach(file IN LISTS recipe_files)
  cmake_path(GET file STEM name)
  file(READ ${file} text)
  string(APPEND recipes "{\"${name}\", R\"yaml(${text})yaml\"},\n")
endforeach()
file(CONFIGURE OUTPUT recipes.cc @ONLY CONTENT [[
#include "src/cli/recipes.h"

const std::map<std::string, std::string>& sluice::cli::recipes() {
  static const std::map<std::string, std::string> all{@recipes@};
  return all;
}
]])

add_library(sluice_cli STATIC ${sources} ${CMAKE_CURRENT_BINARY_DIR}/recipes.cc)
set_source_files_properties(${CMAKE_CURRENT_BINARY_DIR}/recipes.cc PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
target_compile_definitions(sluice_cli PRIVATE SLUICE_VERSION="${PROJECT_VERSION}")
target_link_libraries(sluice_cli PUBLIC sluice_train PRIVATE Sluice::torch CLI11::CLI11)

add_executable(sluice main.cc)
target_link_libraries(sluice PRIVATE sluice_cli)
