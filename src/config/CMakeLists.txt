# Its CMake target has another name from 0.8 on, while pkg-config's stays the same.
find_package(PkgConfig REQUIRED)
pkg_check_modules(yaml_cpp REQUIRED IMPORTED_TARGET GLOBAL yaml-cpp)

sluice_layer(config USES objectives LIBRARIES PkgConfig::yaml_cpp)
