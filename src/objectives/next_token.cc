#include "src/objectives/next_token.h"

#include <optional>
#include <utility>
#include <vector>

namespace sluice::objectives {
namespace {

// Its weights are known beforehand, so the head runs once.
class NextTokenLoss final : public runtime::HeadLoss {
 public:
  NextTokenLoss() = default;  // for evaluation
  NextTokenLoss(int64_t trained_tokens, double loss_scale)
      : weight_(trained_tokens > 0 ? -loss_scale / static_cast<double>(trained_tokens) : 0) {}

  void backward(nn::HeadCall& head) override {
    const at::Tensor& tokens = head.batch().tokens;
    add(head.backward(tokens.new_full(tokens.sizes(), weight_, at::kFloat), /*temperature=*/1));
  }

  void evaluate(nn::HeadCall& head) override { add(head.log_probabilities(/*temperature=*/1)); }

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

  double weight_ = 0;  // of each token's log-probability
  at::Tensor sum_;
};

class NextToken final : public Algorithm {
 public:
  NextToken(runtime::ModelRunner& runner, const runtime::TrainingData& data)
      : runner_(runner), data_(data) {}

  Outcome step(const StepInput& input) override {
    runtime::GlobalBatch batch =
        runner_.read(*data_.corpus.train, data_.sampler.batch(input.batch));
    runner_.read_ahead(*data_.corpus.train, data_.sampler.batch(input.batch + 1));
    NextTokenLoss loss(batch.trained_tokens, runner_.loss_scale());
    const engine::StepResult result = runner_.step(
        batch.mine, loss, {input.lr, input.dropout, /*apply=*/batch.trained_tokens > 0});
    const double mean = result.totals[0] / static_cast<double>(batch.trained_tokens);
    return {std::move(batch), result, {{"loss", mean}}};
  }

  std::optional<Metrics> evaluate(const StopCheck& should_stop) override {
    NextTokenLoss loss;
    int64_t trained_tokens = 0;
    const auto add = [&](const std::vector<int64_t>& rows) {
      const runtime::GlobalBatch batch = runner_.read(*data_.corpus.eval, rows);
      runner_.evaluate(batch.mine, loss);
      trained_tokens += batch.trained_tokens;
    };
    if (!for_each_evaluation_batch(runner_, data_, should_stop, add)) return std::nullopt;
    const double sum = runner_.totals_of(loss)[0];
    return Metrics{{"loss", sum / static_cast<double>(trained_tokens)}};
  }

 private:
  runtime::ModelRunner& runner_;
  const runtime::TrainingData& data_;
};

}  // namespace

std::unique_ptr<Algorithm> make_next_token(runtime::ModelRunner& runner,
                                           const runtime::TrainingData& data) {
  return std::make_unique<NextToken>(runner, data);
}

double summed_next_token_loss(runtime::ModelRunner& runner, const runtime::RankBatch& batch) {
  NextTokenLoss loss;
  runner.evaluate(batch, loss);
  return runner.totals_of(loss)[0];
}

}  // namespace sluice::objectives
