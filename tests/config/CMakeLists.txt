sluice_test(config SOURCES config_test.cc deepspeed_test.cc)
