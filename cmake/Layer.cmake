# sluice_layer(NAME [CUDA_SOURCES ...] [USES layer ...] [LIBRARIES ...])
#
# Makes the static library sluice_NAME from every source in and below the current folder. The .cu
# files and CUDA_SOURCES are left out of a build without CUDA. LIBRARIES are private, which keeps
# LibTorch, MPI and other vendors' headers out of layers that do not name them.
function(sluice_layer name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "CUDA_SOURCES;USES;LIBRARIES")
  file(GLOB_RECURSE sources RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} CONFIGURE_DEPENDS *.cc)
  file(GLOB_RECURSE cuda_sources RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} CONFIGURE_DEPENDS *.cu)
  list(APPEND cuda_sources ${arg_CUDA_SOURCES})
  list(REMOVE_ITEM sources ${cuda_sources})

  add_library(sluice_${name} STATIC ${sources})
  if(SLUICE_WITH_CUDA AND cuda_sources)
    target_sources(sluice_${name} PRIVATE ${cuda_sources})
    # Only some versions of CMake would batch these, and all should make the same kernels.
    set_source_files_properties(${cuda_sources} PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
    target_link_libraries(sluice_${name} PRIVATE CUDA::cudart)
  endif()
  list(TRANSFORM arg_USES PREPEND sluice_)
  target_include_directories(sluice_${name} PUBLIC ${PROJECT_SOURCE_DIR}
                                                   ${PROJECT_SOURCE_DIR}/include)
  target_link_libraries(sluice_${name} PUBLIC ${arg_USES} PRIVATE ${arg_LIBRARIES})
endfunction()
