// Data sets that only Hugging Face's `datasets` library can open: hf:NAME[:CONFIG][@SPLIT], and
// the FOLDER[@SPLIT] that its save_to_disk wrote.
#pragma once

#include <filesystem>
#include <optional>
#include <string>

namespace sluice::data {

// Nothing, unless `name` is such an entry. Else a Parquet or JSON Lines file in `cache` with its
// records. Python writes that once, and again when a folder has changed; jobs may share it. `key`
// is data.train or data.eval, and decides the split if the entry names none.
std::optional<std::filesystem::path> stored_dataset(const std::string& name, const std::string& key,
                                                    const std::filesystem::path& cache);

// Whether that would have to fetch or read the data set first, which may take long.
bool is_unstored_dataset(const std::string& name, const std::string& key,
                         const std::filesystem::path& cache);

}  // namespace sluice::data
