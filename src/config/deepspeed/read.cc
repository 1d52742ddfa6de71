#include "src/config/deepspeed/read.h"

#include "src/config/deepspeed/rules.h"

namespace sluice::config::deepspeed {

Account read(const std::filesystem::path& file, int ranks, const std::set<std::string>& given,
             Fields& fields) {
  Translation translation(file, given, fields);
  take_batch(translation, ranks);
  take_precision(translation);
  take_loss_scale(translation);
  take_optimizer(translation);
  take_scheduler(translation);
  take_placement(translation);
  explain_other_keys(translation);
  return translation.account();
}

}  // namespace sluice::config::deepspeed
