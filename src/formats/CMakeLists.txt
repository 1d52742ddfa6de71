find_path(SLUICE_XXHASH_INCLUDE xxhash.h REQUIRED)

sluice_layer(formats
  USES core)
target_include_directories(sluice_formats SYSTEM PRIVATE ${SLUICE_XXHASH_INCLUDE})
