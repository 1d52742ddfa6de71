#include "src/train/row_objective.h"

#include <utility>

#include "src/engine/objective.h"
#include "src/model/model.h"
#include "src/model/team.h"

namespace sluice {
namespace {

class RowByRow final : public Objective {
 public:
  RowByRow(const RowObjective& rows, Worker& worker)
      : rows_(rows),
        head_(*worker.ready.model->head),
        loss_scale_(worker.engine().scaler().scale()),
        totals_(rows.totals) {}

  at::Tensor differentiate(const BlockCall& call, const at::Tensor& input) override {
    const at::Tensor weights = call.batch.of_own_tokens(score(call, input)).mul_(loss_scale_);
    return head_.backward(call, input, weights, rows_.temperature).grad_input;
  }

  void evaluate(const BlockCall& call, const at::Tensor& input) override { score(call, input); }

  // Every member of a team has scored the same rows, and the first speaks for it.
  std::vector<double> totals() const override {
    return speaks_ ? totals_ : std::vector<double>(totals_.size());
  }

 private:
  // Returns the gradient.
  std::vector<float> score(const BlockCall& call, const at::Tensor& input) {
    const MicroBatch& batch = call.batch;
    speaks_ = batch.team == nullptr || batch.team->member() == 0;
    const std::vector<float> all =
        batch.of_all_tokens(head_.log_probabilities(call, input, rows_.temperature));
    std::vector<float> gradient(all.size());
    int64_t index = batch.first_row;
    size_t first = 0;
    for (const Row& row : batch.rows) {
      const size_t count = row.tokens.size();
      rows_.score({index++, row, std::span(all).subspan(first, count),
                   std::span(gradient).subspan(first, count), totals_});
      first += count;
    }
    return gradient;
  }

  const RowObjective& rows_;
  const Head& head_;
  float loss_scale_;
  std::vector<double> totals_;
  bool speaks_ = true;
};

}  // namespace

StepResult RowObjective::train(Worker& worker, const GlobalBatch& batch,
                               const StepSettings& settings) const {
  RowByRow objective(*this, worker);
  return worker.engine().step(batch.mine, objective, settings);
}

std::vector<double> RowObjective::evaluate(Worker& worker, const GlobalBatch& batch) const {
  RowByRow objective(*this, worker);
  worker.engine().evaluate(batch.mine, objective);
  return worker.engine().totals_of(objective);
}

std::vector<double> RowObjective::evaluate_reference(Worker& worker,
                                                     const GlobalBatch& batch) const {
  RowByRow objective(*this, worker);
  worker.engine().evaluate_reference(batch.mine, objective);
  return worker.engine().totals_of(objective);
}

}  // namespace sluice
