#include "src/train/report/tensorboard.h"

#include <iomanip>

#include <nlohmann/json.hpp>

#include "sluice/core/text.h"
#include "src/train/report/event_file.h"

namespace sluice::train {
namespace {

// Cuts the earlier jobs' files, and returns the name of this job's. TensorBoard reads them in the
// order of their names, so those count the jobs: clocks may differ between hosts.
std::filesystem::path take_over(const std::filesystem::path& folder, int64_t steps_done) {
  std::filesystem::create_directories(folder);
  for (int job = 1;; ++job) {
    std::filesystem::path file =
        folder / str("events.out.tfevents.", std::setfill('0'), std::setw(6), job, ".sluice");
    if (!std::filesystem::exists(file)) return file;
    std::filesystem::resize_file(file, event_file::bytes_through(file, steps_done));
  }
}

}  // namespace

TensorBoardLog::TensorBoardLog(const std::filesystem::path& folder, int64_t steps_done)
    : file_(take_over(folder, steps_done), File::Mode::kReplace) {
  append(event_file::version_record() + event_file::start_record(steps_done + 1));
}

void TensorBoardLog::add(const Json& event) {
  append(event_file::scalars_record(event.at("step"), scalars_of(event)));
}

void TensorBoardLog::append(std::string_view record) {
  file_.write(bytes_, record);
  bytes_ += std::ssize(record);
}

}  // namespace sluice::train
