find_package(PkgConfig REQUIRED)
pkg_check_modules(liburing REQUIRED IMPORTED_TARGET GLOBAL liburing)

sluice_layer(offload
  USES core
  LIBRARIES PkgConfig::liburing)
