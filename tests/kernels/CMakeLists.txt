sluice_test(kernels
  SOURCES attention_test.cc experts_test.cc fp8_test.cc fused_test.cc lora_activation_test.cc
          sampling_test.cc
  LIBRARIES Sluice::torch)
