sluice_test(cli SOURCES job_check_test.cc)
