find_package(hwy 1.0.3 REQUIRED)

sluice_layer(optim
  USES core
  LIBRARIES hwy::hwy)

# Highway has these include themselves, once for each instruction set.
set_source_files_properties(adam_simd.cc compact_simd.cc gradient_simd.cc
                            PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
# What the compiler needs to vectorize these files' loops, square roots and all.
set_source_files_properties(compact_simd.cc state.cc PROPERTIES COMPILE_OPTIONS "-O3;-fno-math-errno")

# IEEE arithmetic with no contraction, as on the CPU: the two updates must give the same bits.
target_compile_options(sluice_optim PRIVATE
  "$<$<COMPILE_LANGUAGE:CUDA>:--fmad=false;--ftz=false;--prec-div=true;--prec-sqrt=true>")
