# What `cmake --install` leaves: the program, libsluice.so, its public headers, and the package that
# find_package(Sluice) reads. A wheel has the program alone.

if(SKBUILD)
  install(TARGETS sluice DESTINATION sluice/bin)  # where python/sluice/launcher.py looks
  return()
endif()

include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

# One shared library, so that programs need none of the headers or libraries that it uses inside.
list(TRANSFORM SLUICE_LAYERS REPLACE "^src/" "" OUTPUT_VARIABLE layers)
list(TRANSFORM layers PREPEND sluice_)
list(TRANSFORM layers REPLACE ".+" "$<TARGET_OBJECTS:\\0>" OUTPUT_VARIABLE objects)
add_library(libsluice SHARED ${objects})
target_link_libraries(libsluice PRIVATE ${layers})
target_link_options(libsluice PRIVATE LINKER:--no-undefined)
target_compile_features(libsluice INTERFACE cxx_std_20)
set_target_properties(libsluice PROPERTIES
  OUTPUT_NAME sluice EXPORT_NAME sluice LINKER_LANGUAGE CXX
  VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR})
# CMake leaves out the folders inside the checkout, where .venv is.
set(rpath ${torch_lib})
if(SLUICE_WITH_CUDA)
  cmake_path(GET SLUICE_NCCL PARENT_PATH nccl_lib)
  list(APPEND rpath ${nccl_lib} ${cublas_lib} ${cudnn_lib})
endif()
set_target_properties(libsluice sluice PROPERTIES
  INSTALL_RPATH "${rpath}" INSTALL_RPATH_USE_LINK_PATH ON)
install(TARGETS sluice)
install(TARGETS libsluice EXPORT SluiceTargets INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})

# Programs written against these keep compiling in every later release. The rest may change.
install(DIRECTORY include/sluice DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})

set(package ${CMAKE_INSTALL_LIBDIR}/cmake/Sluice)
configure_package_config_file(cmake/SluiceConfig.cmake.in SluiceConfig.cmake
  INSTALL_DESTINATION ${package})
write_basic_package_version_file(SluiceConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
install(EXPORT SluiceTargets NAMESPACE Sluice:: DESTINATION ${package})
install(FILES ${PROJECT_BINARY_DIR}/SluiceConfig.cmake
              ${PROJECT_BINARY_DIR}/SluiceConfigVersion.cmake DESTINATION ${package})
