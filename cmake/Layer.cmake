# sluice_layer(NAME SOURCES ... [CUDA_SOURCES ...] [USES layer ...] [LIBRARIES ...])
#
# Makes the static library sluice_NAME from the current folder. Its headers are included as
# "sluice/NAME/file.h" through an include root of their own, so a file sees only the layers that
# its own layer USES: an include that points up the table does not compile. LIBRARIES are
# private, which keeps LibTorch, MPI and other vendors' headers out of layers that do not name them.
function(sluice_layer name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "SOURCES;CUDA_SOURCES;USES;LIBRARIES")
  set(root ${PROJECT_BINARY_DIR}/include/${name})
  file(MAKE_DIRECTORY ${root}/sluice)
  file(CREATE_LINK ${CMAKE_CURRENT_SOURCE_DIR} ${root}/sluice/${name} SYMBOLIC)

  add_library(sluice_${name} STATIC ${arg_SOURCES})
  if(SLUICE_WITH_CUDA AND arg_CUDA_SOURCES)
    target_sources(sluice_${name} PRIVATE ${arg_CUDA_SOURCES})
    # Only some versions of CMake would batch these, and all should make the same kernels.
    set_source_files_properties(${arg_CUDA_SOURCES} PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
    target_link_libraries(sluice_${name} PRIVATE CUDA::cudart)
  endif()
  list(TRANSFORM arg_USES PREPEND sluice_)
  target_include_directories(sluice_${name} PUBLIC ${root})
  target_link_libraries(sluice_${name} PUBLIC ${arg_USES} PRIVATE ${arg_LIBRARIES})
endfunction()
