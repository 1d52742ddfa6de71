sluice_test(train SOURCES fingerprint_test.cc pacing_test.cc LIBRARIES Sluice::torch)
