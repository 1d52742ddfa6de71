#include "src/objectives/row_objective.h"

#include <utility>

namespace sluice::objectives {
namespace {

class RowByRow final : public runtime::HeadLoss {
 public:
  RowByRow(const RowObjective& rows, runtime::ModelRunner& runner)
      : rows_(rows), loss_scale_(runner.loss_scale()), totals_(rows.totals) {}

  void backward(nn::HeadCall& head) override {
    head.backward(head.batch().of_own_tokens(score(head)).mul_(loss_scale_), rows_.temperature);
  }

  void evaluate(nn::HeadCall& head) override { score(head); }

  // Every member of a sequence-parallel group has scored the same rows, and the first speaks for
  // it.
  std::vector<double> totals() const override {
    return speaks_ ? totals_ : std::vector<double>(totals_.size());
  }

 private:
  // Returns the gradient.
  std::vector<float> score(nn::HeadCall& head) {
    const nn::MicroBatch& batch = head.batch();
    speaks_ = batch.group == nullptr || batch.group->member() == 0;
    const std::vector<float> all = batch.of_all_tokens(head.log_probabilities(rows_.temperature));
    std::vector<float> gradient(all.size());
    auto place = batch.places.begin();
    size_t first = 0;
    for (const data::Row& row : batch.rows) {
      const size_t count = row.tokens.size();
      rows_.score({*place++, row, std::span(all).subspan(first, count),
                   std::span(gradient).subspan(first, count), totals_});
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
