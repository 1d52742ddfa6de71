// TensorBoard's file format: TFRecords, each holding one Event message in protobuf's wire format.
// Three small messages do not pay for a dependency on protobuf.
#pragma once

#include <cstdint>
#include <filesystem>
#include <string>

#include "src/train/report/history.h"

namespace sluice::train::event_file {

// Each is the bytes of one record, stamped with the present time.
std::string version_record();  // the first of every file
// Tells a reader to forget what it has seen of `step` and later ones.
std::string start_record(int64_t step);
std::string scalars_record(int64_t step, const Scalars& scalars);

// The length of the file's beginning that holds whole records of steps up to `last_step`. The
// records must be of the kinds above.
int64_t bytes_through(const std::filesystem::path& file, int64_t last_step);

}  // namespace sluice::train::event_file
