#include "src/cli/program.h"

int main(int argc, char** argv) { sluice::cli::run_program(argc, argv); }
