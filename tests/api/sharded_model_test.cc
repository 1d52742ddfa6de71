// The oracle is the same modules under plain autograd and torch::optim, on the whole batch.
#include "sluice/library/sharded_model.h"

#include <chrono>
#include <stdexcept>
#include <thread>

#include <torch/nn/modules/batchnorm.h>
#include <torch/nn/modules/embedding.h>
#include <torch/nn/modules/linear.h>
#include <torch/nn/utils/clip_grad.h>
#include <torch/optim/adamw.h>

#include "dist/mpi_session.h"
#include "sluice/dist/borrow.h"
#include "tests/dist/test_world.h"
#include "tests/support/devices.h"
#include "tests/support/errors.h"
#include "tests/support/scratch.h"

namespace sluice::api {
namespace {

namespace nn = torch::nn;

constexpr int64_t kSymbols = 37;
constexpr int64_t kWidth = 19;
constexpr int64_t kRows = 7;

// What a module may have: a frozen part, a scalar, a buffer, an absent bias, and work in place.
struct Odd : nn::Module {
  explicit Odd(double probability) : dropout(probability) { frozen->weight.requires_grad_(false); }

  at::Tensor forward(const at::Tensor& x) {
    const at::Tensor y = trained(frozen(x.relu_()) + shift).tanh();
    return at::dropout(y, dropout, is_training()) * gain;
  }

  double dropout;
  nn::Linear frozen = register_module("frozen", nn::Linear(kWidth, kWidth));
  nn::Linear trained =
      register_module("trained", nn::Linear(nn::LinearOptions(kWidth, kWidth).bias(false)));
  at::Tensor gain = register_parameter("gain", at::full({}, 1.5));
  at::Tensor shift = register_buffer("shift", at::randn({kWidth}));
};

// From symbols to scores for symbols, by the matrix that looked them up.
std::vector<Stage> make_stages(uint64_t seed = 0, double dropout = 0) {
  at::manual_seed(seed);
  const nn::Embedding table(kSymbols, kWidth);
  const at::Tensor tied = table->weight;
  return {Stage::of("table", table),
          {"pool", {}, {}, [](const at::Tensor& x) { return x.mean(1); }},
          Stage::of("odd", std::make_shared<Odd>(dropout)),
          {"scores", {{"scores.weight", tied}}, {}, [tied](const at::Tensor& x) {
             return x.mm(tied.t());
           }}};
}

struct Batch {
  at::Tensor inputs;
  at::Tensor targets;

  static at::Tensor mine(const at::Tensor& all) {
    return all.tensor_split(world().size())[world().rank()];
  }
};

// Step 2 has one row, which leaves the other ranks with none.
Batch batch_of(int64_t step) {
  at::manual_seed(100 + step);
  const int64_t rows = step == 2 ? 1 : kRows;
  return {at::randint(kSymbols, {rows, 3}, at::kLong), at::randint(kSymbols, {rows}, at::kLong)};
}

at::Tensor cross_entropy(const at::Tensor& scores, const at::Tensor& targets) {
  return at::cross_entropy_loss(scores, targets);
}

StepReport next_step(ShardedModel& model, const Loss& loss = cross_entropy) {
  const Batch batch = batch_of(model.steps());
  return model.step(Batch::mine(batch.inputs), Batch::mine(batch.targets), loss);
}

std::vector<double> losses_of(ShardedModel& model, int steps) {
  std::vector<double> losses(steps);
  for (double& loss : losses) loss = next_step(model).loss;
  return losses;
}

class ShardedModelTest : public ::testing::TestWithParam<DeviceKind> {
 protected:
  void SetUp() override {
    if (GetParam() == DeviceKind::kCuda) SLUICE_NEEDS_GPU();
    at::set_num_threads(1);
    folder_ = world().broadcast(scratch_.path());
    options_ = {.rows = kRows,
                .micro_batch = 2,
                .sweep = 2,
                .device = GetParam(),
                .precision = DType::kFp32,
                .optimizer = {.lr = 1e-2, .eps = 1e-6, .weight_decay = 0.1, .clip_norm = 0.5},
                .memory = {.nvme_paths = {scratch_.path()}}};
  }
  void TearDown() override { world().all_gather(0); }  // all are done with the first rank's folder

  void offload_to(Tier tier, StashPolicy activations) {
    options_.memory.weights = options_.memory.gradients = options_.memory.optimizer = tier;
    options_.memory.activations = activations;
  }

  ShardedModel build(const std::vector<Stage>& stages, World& ranks = world()) const {
    ModelBuilder builder(ranks, batch_of(0).inputs, options_);
    for (const Stage& stage : stages) builder.add(stage);
    return ShardedModel(std::move(builder));
  }

  TrainingOptions options_;
  std::filesystem::path folder_;

 private:
  ScratchFolder scratch_;
};
SLUICE_ON_EVERY_DEVICE(ShardedModelTest);

TEST_P(ShardedModelTest, TrainsAsLibTorchDoes) {
  const std::vector<Stage> plain = make_stages();
  const auto forward = [&](at::Tensor x) {
    for (const Stage& stage : plain) x = stage.forward(x);
    return x;
  };
  std::array<std::vector<at::Tensor>, 2> by_decay;
  std::vector<at::Tensor> all;
  for (const Stage& stage : {plain[0], plain[2]}) {
    for (const auto& [name, tensor] : stage.parameters)
      by_decay.at(tensor.dim() > 1).push_back(all.emplace_back(tensor));
  }
  const auto adam = torch::optim::AdamWOptions().eps(1e-6);
  torch::optim::AdamW undecayed(by_decay[0], torch::optim::AdamWOptions(adam).weight_decay(0));
  torch::optim::AdamW decayed(by_decay[1], torch::optim::AdamWOptions(adam).weight_decay(0.1));

  offload_to(Tier::kHost, StashPolicy::kNvme);
  ShardedModel model = build(make_stages(world().rank()));  // the first rank's values count
  for (int step = 0; step < 6; ++step) {
    const auto [inputs, targets] = batch_of(step);
    const double lr = 1e-2 / (step + 1);
    const StepReport report =
        model.step(Batch::mine(inputs), Batch::mine(targets), cross_entropy, lr);

    const at::Tensor loss = cross_entropy(forward(inputs), targets);
    loss.backward();
    const double norm = nn::utils::clip_grad_norm_(all, 0.5);
    for (torch::optim::AdamW* optimizer : {&undecayed, &decayed}) {
      optimizer->param_groups()[0].options().set_lr(lr);
      optimizer->step();
      optimizer->zero_grad();
    }
    EXPECT_NEAR(report.loss, loss.item<double>(), 1e-5);
    EXPECT_NEAR(report.grad_norm, norm, 1e-5 * norm);
    EXPECT_GT(norm, 0.5);
  }
  for (const Stage& stage : plain) {
    for (const auto& [name, tensor] : stage.parameters) {
      const at::Tensor gathered = model.parameter(name);
      EXPECT_TRUE(gathered.sizes() == tensor.sizes() && gathered.allclose(tensor, 0, 1e-5)) << name;
    }
  }
  // More rows than a step's on the first rank, and none on the third.
  const at::Tensor unseen =
      at::randint(kSymbols, {std::array{17, 1, 0}.at(world().rank() % 3), 3}, at::kLong);
  const at::Tensor predicted = model.predict(unseen);
  EXPECT_TRUE(predicted.sizes() == forward(unseen).sizes() &&
              predicted.allclose(forward(unseen), 0, 1e-4));
}

// The job's ranks, as if each had a node of its own.
class SeparateNodes final : public Transport {
 public:
  int rank() const override { return session_.rank(); }
  int size() const override { return session_.size(); }
  std::vector<int> node_ranks() const override { return {rank()}; }
  void exchange(const Channel& channel, std::span<const Buffer> to,
                std::span<const Buffer> from) override {
    session_.exchange(channel, to, from);
  }
  void abort(int exit_status) override { session_.abort(exit_status); }

 private:
  MpiSession session_{MPI_COMM_WORLD};
};

// There the planner would rather have replicas, but the builder has cut a shard for each rank.
TEST_P(ShardedModelTest, TrainsAlikeOnSeveralNodes) {
  World nodes(std::make_unique<SeparateNodes>());
  ShardedModel apart = build(make_stages(), nodes);
  ShardedModel together = build(make_stages());
  EXPECT_TRUE(apart.parameter("table.weight").equal(together.parameter("table.weight")));
  for (int step = 0; step < 2; ++step)
    EXPECT_NEAR(next_step(apart).loss, next_step(together).loss, 1e-5);
}

// At a gain of 1, the loss and its gradient are both the noise's mean, if that is the same.
TEST_P(ShardedModelTest, BackwardSeesTheRandomNumbersOfForwardAndLeavesTheProgramsAlone) {
  const at::Tensor gain = at::ones({1}).requires_grad_();
  const at::Tensor inputs = at::ones({4, 1000});
  ModelBuilder builder(world(), inputs, options_);
  builder.add({"noise", {{"gain", gain}}, {}, [gain](const at::Tensor& x) {
                 return at::dropout(x, 0.5, true) * at::rand({1}).to(x.device()) * gain;
               }});
  ShardedModel model(std::move(builder));

  at::manual_seed(3);
  std::vector<double> losses;
  for (int step = 0; step < 3; ++step) {
    const StepReport report = model.step(
        inputs, {}, [](const at::Tensor& y, const at::Tensor& /*none*/) { return y.mean(); }, 0);
    EXPECT_NEAR(report.grad_norm, report.loss, 1e-6);
    losses.push_back(report.loss);
  }
  EXPECT_NE(losses[0], losses[1]);
  const at::Tensor drawn = at::rand({4});
  at::manual_seed(3);
  EXPECT_TRUE(drawn.equal(at::rand({4})));
}

TEST_P(ShardedModelTest, PlacementAndResumingKeepTheBits) {
  for (const DType precision : {DType::kBf16, DType::kFp16}) {
    const std::filesystem::path folder = folder_ / name_of(precision);
    options_.precision = precision;
    options_.scaler = {.initial_scale = 64, .growth_interval = 2};
    offload_to(Tier::kDevice, StashPolicy::kKeep);
    ShardedModel unbroken = build(make_stages(0, 0.2));
    EXPECT_FALSE(unbroken.resume(folder));
    for (int step = 0; step < 3; ++step) {
      EXPECT_TRUE(next_step(unbroken).applied);
      unbroken.save(folder);
    }
    unbroken.save(folder);
    EXPECT_FALSE(std::filesystem::exists(folder / "checkpoints/step-1"));

    offload_to(Tier::kNvme, StashPolicy::kHost);
    ShardedModel resumed = build(make_stages(0, 0.2));
    EXPECT_THAT([&] { resumed.save(folder); }, throws<InputError>("step-3", "another run"));
    EXPECT_TRUE(resumed.resume(folder));
    EXPECT_EQ(resumed.steps(), 3);
    EXPECT_EQ(losses_of(resumed, 3), losses_of(unbroken, 3));
    EXPECT_TRUE(resumed.parameter("table.weight").equal(unbroken.parameter("table.weight")));

    World alone = borrow_world(MPI_COMM_SELF);
    ShardedModel single = build(make_stages(0, 0.2), alone);
    EXPECT_TRUE(single.resume(folder) && resumed.resume(folder));
    EXPECT_TRUE(
        single.parameter("odd.trained.weight").equal(resumed.parameter("odd.trained.weight")));
    EXPECT_THAT([&] { build(make_stages(1)).resume(folder); }, throws<InputError>("other frozen"));
  }
}

TEST_P(ShardedModelTest, ADamagedCheckpointIsPassedOverAndSavedAgain) {
  ShardedModel unbroken = build(make_stages());
  std::vector<double> losses;
  for (int step = 0; step < 2; ++step) {
    losses.push_back(next_step(unbroken).loss);
    unbroken.save(folder_);
  }
  const auto damage = [&](const char* name) {
    world().on_first_rank([&] {
      std::filesystem::resize_file(folder_ / "checkpoints" / name / "rank-0.safetensors", 100);
      return "";
    });
  };
  damage("step-2");

  ShardedModel resumed = build(make_stages());
  EXPECT_TRUE(resumed.resume(folder_));
  EXPECT_EQ(next_step(resumed).loss, losses[1]);
  resumed.save(folder_);
  EXPECT_TRUE(std::filesystem::exists(folder_ / "checkpoints/step-2.damaged"));
  EXPECT_TRUE(resumed.resume(folder_));
  EXPECT_EQ(resumed.steps(), 2);

  damage("step-1");
  damage("step-2");
  EXPECT_THAT([&] { resumed.resume(folder_); }, throws<InputError>("no checkpoint can be read"));
}

TEST_P(ShardedModelTest, ABufferOfTwoStagesResumesInAnotherPrecision) {
  const auto build_in = [&](DType precision) {
    options_.precision = precision;
    std::vector<Stage> stages = make_stages();
    stages[1].buffers = stages[2].buffers;
    return build(stages);
  };
  build_in(DType::kBf16).save(folder_);
  EXPECT_TRUE(build_in(DType::kFp32).resume(folder_));
}

// The first rank has asked for the third stage's weights by then, and the others send them late.
TEST_P(ShardedModelTest, AStageMayThrowWhileAGatherIsUnderWay) {
  bool armed = false;
  std::vector<Stage> stages = make_stages();
  stages[0].forward = [&, forward = stages[0].forward](const at::Tensor& x) {
    if (armed && world().rank() > 0) std::this_thread::sleep_for(std::chrono::milliseconds(100));
    return forward(x);
  };
  stages[1].forward = [&, forward = stages[1].forward](const at::Tensor& x) {
    if (armed) throw std::domain_error("mine");
    return forward(x);
  };
  const auto fail = [&] {
    ShardedModel model = build(stages);
    armed = true;
    next_step(model);
  };
  EXPECT_THAT(fail, throws<std::domain_error>("mine"));
}

TEST_P(ShardedModelTest, RunningStatisticsAreRefusedAndLeftAsTheyWere) {
  const at::Tensor inputs = at::randn({4, kWidth}) + 1;
  nn::BatchNorm1d norm(kWidth);
  ModelBuilder builder(world(), inputs, options_);
  EXPECT_THAT([&] { builder.add("norm", norm); }, throws<InputError>("the buffer norm.", "eval()"));
  EXPECT_TRUE(norm->running_mean.eq(0).all().item<bool>() && norm->weight.numel() == kWidth);

  const at::Tensor mean = at::zeros({kWidth});
  const at::Tensor variance = at::ones({kWidth});
  const Stage uncounted{
      "plain", {}, {{"mean", mean}, {"variance", variance}}, [&](const at::Tensor& x) {
        return at::batch_norm(x, {}, {}, mean, variance, true, 0.1, 1e-5, false);
      }};
  EXPECT_THAT([&] { builder.add(uncounted); }, throws<InputError>("the buffer mean"));

  norm->eval();
  ShardedModel model(std::move(builder.add("norm", norm)));
  const auto step = [&] {
    return model.step(inputs, inputs * 2,
                      [](const at::Tensor& y, const at::Tensor& t) { return at::mse_loss(y, t); });
  };
  EXPECT_TRUE(step().applied);
  norm->train();
  EXPECT_THAT(step, throws<InputError>("the buffer norm."));
}

TEST_P(ShardedModelTest, BadArgumentsOnOneRankAreRefusedOnAllAndChangeNothing) {
  ShardedModel model = build(make_stages());
  const bool last = world().rank() == world().size() - 1;
  const Batch batch = batch_of(0);
  const at::Tensor too_many = batch.inputs.repeat({last ? 2 : 1, 1});
  EXPECT_THAT([&] { model.step(too_many, {}, cross_entropy); }, throws<InputError>("14 rows"));
  EXPECT_THAT([&] { model.step(batch.inputs, batch.targets.slice(0, last), cross_entropy); },
              throws<InputError>("6 targets"));
  EXPECT_THAT([&] { model.parameter("odd.bias"); }, throws<InputError>("no parameter"));
  EXPECT_FALSE(model.step(batch.inputs.slice(0, 0, 0), {}, cross_entropy).applied);
  EXPECT_TRUE(next_step(model).applied);

  const std::vector<Stage> used = make_stages();
  build(used);
  EXPECT_THAT([&] { build(used); }, throws<InputError>("only one model"));
  EXPECT_THAT([&] { build({}); }, throws<InputError>("no parameter"));
  options_.memory.device_budget = 1000;
  EXPECT_THAT([&] { build(make_stages()); }, throws<InputError>("does not fit"));
  options_.optimizer.betas = {0.9, 1};
  EXPECT_THAT([&] { build(make_stages()); }, throws<InputError>("optimizer.betas"));
}

TEST_P(ShardedModelTest, ANonFiniteStepIsSkippedAndAnExceptionPassesThrough) {
  offload_to(Tier::kHost, StashPolicy::kHost);
  options_.micro_batch = 1;
  ShardedModel model = build(make_stages());
  const at::Tensor before = model.parameter("table.weight");
  const Loss poisoned = [](const at::Tensor& y, const at::Tensor& t) {
    return cross_entropy(y, t) / (world().rank() == 0 ? 0.0 : 1.0);
  };
  EXPECT_FALSE(next_step(model, poisoned).applied);
  EXPECT_TRUE(model.parameter("table.weight").equal(before));

  const Loss failing = [](const at::Tensor& /*y*/, const at::Tensor& /*t*/) -> at::Tensor {
    throw std::domain_error("mine");
  };
  EXPECT_THAT([&] { next_step(model, failing); }, throws<std::domain_error>("mine"));
  EXPECT_THAT([&] { next_step(model); }, throws<Error>("has failed"));
}

// Changing every parameter to another model's gives that model, down to the master's last bits.
TEST_P(ShardedModelTest, ChangesToGatheredParametersReachTheShards) {
  options_.precision = DType::kBf16;
  offload_to(Tier::kNvme, StashPolicy::kKeep);
  const std::vector<Stage> stages = make_stages();
  stages[0].parameters.at(0).tensor.detach().mul_(0.3);
  const at::Tensor table = stages[0].parameters[0].tensor.detach().clone();
  ShardedModel wanted = build(stages);

  ShardedModel model = build(make_stages());
  model.with_parameters(
      {"table.weight", "scores.weight", "odd.frozen.weight"},
      [](const Parameters& all) { all.at("scores.weight").mul_(world().rank() == 0 ? 0.3 : 7); });
  EXPECT_TRUE(model.parameter("table.weight").equal(table));

  const auto spoil = [&](const std::string& name, bool fails) {
    return [&model, name, fails] {
      model.with_parameters({"table.weight", name}, [&](const Parameters& all) {
        for (const auto& [key, values] : all) values.zero_();
        if (fails && world().rank() == world().size() - 1) throw std::domain_error("mine");
      });
    };
  };
  EXPECT_THAT(spoil("odd.gain", true), throws<Error>("mine"));
  EXPECT_THAT(spoil("odd.frozen.weight", false), throws<InputError>("is frozen"));
  EXPECT_EQ(losses_of(model, 2), losses_of(wanted, 2));
}

TEST_P(ShardedModelTest, WithWeightsGatheredEachRankPredictsByItself) {
  offload_to(Tier::kHost, StashPolicy::kKeep);
  ShardedModel model = build(make_stages());
  next_step(model);
  const at::Tensor inputs = batch_of(5).inputs;
  const at::Tensor expected = model.predict(inputs);
  next_step(model);  // its update is still pending below
  std::vector<at::Tensor> found;
  model.with_weights_gathered([&](bool gathered) {
    EXPECT_TRUE(gathered);
    for (int i = 0; i <= world().rank(); ++i) found.push_back(model.predict(inputs));
    EXPECT_THAT([&] { next_step(model); }, throws<InputError>("cannot change"));
  });
  EXPECT_TRUE(found.back().equal(model.predict(inputs)));
  EXPECT_FALSE(found.back().equal(expected));
  EXPECT_TRUE(next_step(model).applied);
}

}  // namespace
}  // namespace sluice::api
