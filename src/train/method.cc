#include "src/train/method.h"

#include "src/train/dpo.h"
#include "src/train/grpo.h"
#include "src/train/next_token.h"

namespace sluice {

std::unique_ptr<Algorithm> Algorithm::make(Worker& worker, const RewardFunction& reward) {
  const ObjectiveType type = worker.ready.config.objective.type;
  if (type == ObjectiveType::kGrpo) return make_grpo(worker, reward);
  return type == ObjectiveType::kDpo ? make_dpo(worker) : make_next_token(worker);
}

bool for_each_evaluation_batch(Worker& worker, const StopCheck& should_stop,
                               const std::function<void(const std::vector<int64_t>&)>& visit) {
  const Preparation& ready = worker.ready;
  const Sampler in_order(ready.corpus.eval->counts().rows, ready.config.train.global_batch,
                         std::nullopt);
  for (int64_t i = 0; i < in_order.steps_per_epoch(); ++i) {
    worker.note("evaluating");
    if (should_stop && should_stop()) return false;
    visit(in_order.batch(i));
  }
  return true;
}

}  // namespace sluice
