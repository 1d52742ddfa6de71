# Through Config::load, since precedence is half of the job.
sluice_test(config SOURCES read_test.cc LIBRARIES sluice_train)
