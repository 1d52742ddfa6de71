# Only MPI's C interface is used. The C++ bindings, which MPI 3 removed, would add warnings and a
# library that other machines may lack.
set(MPI_CXX_SKIP_MPICXX ON)
find_package(MPI 3.0 REQUIRED COMPONENTS CXX)
set_target_properties(MPI::MPI_CXX PROPERTIES IMPORTED_GLOBAL ON)  # tests borrow communicators
list(FILTER MPI_CXX_LIBRARIES EXCLUDE REGEX "lib(mpi_cxx|mpicxx|mpichcxx)[^/]*$")
set_property(TARGET MPI::MPI_CXX PROPERTY INTERFACE_LINK_LIBRARIES ${MPI_CXX_LIBRARIES})

find_package(PkgConfig REQUIRED)
pkg_check_modules(hwloc REQUIRED IMPORTED_TARGET GLOBAL hwloc>=2.1)

sluice_layer(dist
  CUDA_SOURCES nccl_communicator.cc
  USES core
  LIBRARIES MPI::MPI_CXX PkgConfig::hwloc $<$<BOOL:${SLUICE_WITH_CUDA}>:Sluice::nccl>)
