sluice_test(config SOURCES config_file_test.cc config_test.cc deepspeed_test.cc)
