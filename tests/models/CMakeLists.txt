sluice_test(models SOURCES architecture_test.cc)
