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
    add(head, head.backward(tokens.new_full(tokens.sizes(), weight_, at::kFloat),
                            /*temperature=*/1));
  }

  void evaluate(nn::HeadCall& head) override {
    add(head, head.log_probabilities(/*temperature=*/1));
  }

  // The summed loss, not yet divided, and the targets that were the likeliest token.
  std::vector<double> totals() const override {
    return {sum_.defined() ? -sum_.item<double>() : 0, hits_.defined() ? hits_.item<double>() : 0};
  }

 private:
  // On the device, so that a step never waits to read them back.
  void add(const nn::HeadCall& head, const at::Tensor& log_probabilities) {
    const auto add_to = [](at::Tensor& sum, const at::Tensor& values) {
      if (!values.defined()) return;
      sum = sum.defined() ? sum.add_(values.sum(at::kDouble)) : values.sum(at::kDouble);
    };
    add_to(sum_, log_probabilities);
    add_to(hits_, head.hits());
  }

  double weight_ = 0;  // of each token's log-probability
  at::Tensor sum_;
  at::Tensor hits_;
};

Metrics token_means(const std::vector<double>& totals, double trained_tokens) {
  return {{"loss", totals[0] / trained_tokens}, {"token_accuracy", totals[1] / trained_tokens}};
}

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
    Metrics metrics = token_means(result.totals, static_cast<double>(batch.trained_tokens));
    return {std::move(batch), result, std::move(metrics)};
  }

  std::optional<Evaluation> evaluate(const StopCheck& should_stop) override {
    const auto sums_of = [&](const std::vector<int64_t>& rows) {
      NextTokenLoss loss;
      const runtime::GlobalBatch batch = runner_.read(*data_.corpus.eval, rows);
      runner_.evaluate(batch.mine, loss);
      std::vector<double> sums = runner_.totals_of(loss);
      sums.push_back(static_cast<double>(batch.trained_tokens));
      return sums;
    };
    return evaluate_by_sums(runner_, data_, should_stop, sums_of,
                            [](const auto& sums) { return token_means(sums, sums.back()); });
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
