#include "src/objectives/row_objective.h"

#include <algorithm>
#include <utility>

namespace sluice::objectives {
namespace {

class RowByRow final : public runtime::HeadLoss {
 public:
  RowByRow(const RowObjective& rows, runtime::ModelRunner& runner)
      : rows_(rows), loss_scale_(runner.loss_scale()), totals_(rows.totals) {}

  void backward(nn::HeadCall& head) override {
    const nn::MicroBatch& batch = head.batch();
    const auto differentiate = [&](std::vector<float> gradient) {
      return head.backward(batch.of_own_tokens(std::move(gradient)).mul_(loss_scale_),
                           rows_.temperature);
    };
    if (!rows_.is_linear) {
      differentiate(score(batch, head.log_probabilities(rows_.temperature)));
      return;
    }
    size_t tokens = 0;
    for (const data::Row& row : batch.rows) tokens += row.tokens.size();
    std::vector<double> ignored(totals_.size());
    score(batch, differentiate(score_into(ignored, batch, std::vector<float>(tokens))));
  }

  void evaluate(nn::HeadCall& head) override {
    score(head.batch(), head.log_probabilities(rows_.temperature));
  }

  // Every member of a sequence-parallel group has scored the same rows, and the first speaks for
  // it.
  std::vector<double> totals() const override {
    return speaks_ ? totals_ : std::vector<double>(totals_.size());
  }

 private:
  // Both return the gradient.
  std::vector<float> score(const nn::MicroBatch& batch, const at::Tensor& log_probabilities) {
    speaks_ = batch.group == nullptr || batch.group->member() == 0;
    return score_into(totals_, batch, batch.of_all_tokens(log_probabilities));
  }

  std::vector<float> score_into(std::span<double> totals, const nn::MicroBatch& batch,
                                const std::vector<float>& all) const {
    std::vector<float> gradient(all.size());
    auto place = batch.places.begin();
    size_t first = 0;
    for (const data::Row& row : batch.rows) {
      const size_t count = row.tokens.size();
      rows_.score({*place++, row, std::span(all).subspan(first, count),
                   std::span(gradient).subspan(first, count), totals});
      first += count;
    }
    return gradient;
  }

  const RowObjective& rows_;
  float loss_scale_;
  std::vector<double> totals_;
  bool speaks_ = true;
};

}  // namespace

void ScoredRow::add(std::initializer_list<double> values) const {
  std::ranges::transform(values, totals, totals.begin(), std::plus<>());
}

engine::StepResult RowObjective::train(runtime::ModelRunner& runner,
                                       const runtime::GlobalBatch& batch,
                                       const runtime::ModelRunner::Step& settings) const {
  RowByRow objective(*this, runner);
  return runner.step(batch.mine, objective, settings);
}

std::vector<double> RowObjective::evaluate(runtime::ModelRunner& runner,
                                           const runtime::GlobalBatch& batch) const {
  RowByRow objective(*this, runner);
  runner.evaluate(batch.mine, objective);
  return runner.totals_of(objective);
}

std::vector<double> RowObjective::evaluate_reference(runtime::ModelRunner& runner,
                                                     const runtime::GlobalBatch& batch) const {
  RowByRow objective(*this, runner);
  runner.evaluate_reference(batch.mine, objective);
  return runner.totals_of(objective);
}

}  // namespace sluice::objectives
