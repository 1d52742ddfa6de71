#pragma once

namespace sluice::cli {

// All of the `sluice` command. It owns the process, and ends it.
[[noreturn]] void run_program(int argc, char** argv);

}  // namespace sluice::cli
