#include "src/train/next_token.h"

#include <optional>
#include <utility>
#include <vector>

#include "src/engine/objective.h"
#include "src/model/model.h"

namespace sluice {
namespace {

// Its weights are known beforehand, so the head runs once.
class LmObjective final : public Objective {
 public:
  explicit LmObjective(const Head& head) : head_(head) {}  // for evaluation
  LmObjective(const Head& head, int64_t trained_tokens, double loss_scale)
      : head_(head),
        weight_(trained_tokens > 0 ? -loss_scale / static_cast<double>(trained_tokens) : 0) {}

  at::Tensor differentiate(const BlockCall& call, const at::Tensor& input) override {
    const auto [log_probabilities, grad_input] =
        head_.backward(call, input, input.new_full({input.size(0)}, weight_, at::kFloat));
    add(log_probabilities);
    return grad_input;
  }

  void evaluate(const BlockCall& call, const at::Tensor& input) override {
    add(head_.log_probabilities(call, input));
  }

  // The summed loss, not yet divided.
  std::vector<double> totals() const override {
    return {sum_.defined() ? -sum_.item<double>() : 0};
  }

 private:
  // On the device, so that a step never waits to read it back.
  void add(const at::Tensor& log_probabilities) {
    const at::Tensor part = log_probabilities.sum(at::kDouble);
    sum_ = sum_.defined() ? sum_.add_(part) : part;
  }

  const Head& head_;
  double weight_ = 0;  // of each token's log-probability
  at::Tensor sum_;
};

class NextToken final : public Algorithm {
 public:
  explicit NextToken(Worker& worker) : worker_(worker), ready_(worker.ready) {}

  Outcome step(const StepInput& turn) override {
    GlobalBatch batch = GlobalBatch::read(*ready_.corpus.train, ready_.sampler->batch(turn.batch),
                                          ready_.layout(), ready_.world);
    Engine& engine = worker_.engine();
    LmObjective objective(*ready_.model->head, batch.trained_tokens, engine.scaler().scale());
    const StepResult result = engine.step(
        batch.mine, objective, {turn.lr, turn.dropout, /*apply=*/batch.trained_tokens > 0});
    const double loss = result.totals[0] / static_cast<double>(batch.trained_tokens);
    return {std::move(batch), result, {{"loss", loss}}};
  }

  std::optional<Metrics> evaluate(const StopCheck& should_stop) override {
    LmObjective objective(*ready_.model->head);
    int64_t trained_tokens = 0;
    const auto add = [&](const std::vector<int64_t>& rows) {
      const GlobalBatch batch =
          GlobalBatch::read(*ready_.corpus.eval, rows, ready_.layout(), ready_.world);
      worker_.engine().evaluate(batch.mine, objective);
      trained_tokens += batch.trained_tokens;
    };
    if (!for_each_evaluation_batch(worker_, should_stop, add)) return std::nullopt;
    const double sum = worker_.engine().totals_of(objective)[0];
    return Metrics{{"loss", sum / static_cast<double>(trained_tokens)}};
  }

 private:
  Worker& worker_;
  const Preparation& ready_;
};

}  // namespace

std::unique_ptr<Algorithm> make_next_token(Worker& worker) {
  return std::make_unique<NextToken>(worker);
}

double summed_next_token_loss(Worker& worker, const RankBatch& batch) {
  LmObjective objective(*worker.ready.model->head);
  worker.engine().evaluate(batch, objective);
  return worker.engine().totals_of(objective)[0];
}

}  // namespace sluice
