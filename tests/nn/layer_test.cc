// What a layer declares is what it does. tests/e2e checks its arithmetic against transformers.
#include <algorithm>
#include <memory>
#include <string>
#include <vector>

#include <ATen/Context.h>
#include <ATen/ops/randn.h>
#include <ATen/ops/zeros.h>

#include "src/nn/decoder.h"
#include "tests/support/devices.h"
#include "tests/support/tiny_models.h"

namespace sluice::nn {
namespace {

constexpr int32_t kTokens = 32;
constexpr int kFirstLayer = 1;  // among the blocks

// A decoder's first layer, with random weights, on one row of two segments.
class FirstLayer {
 public:
  FirstLayer(const models::Architecture& model, const DecoderOptions& options, at::Device device)
      : decoder_(model, options),
        device_(device),
        pass_(decoder_,
              {MicroBatch({&row_, 1}, {&place_, 1}, {kTokens, kTokens, device, RandomKey(1)})},
              nullptr) {
    at::manual_seed(0);
    const auto random = [&](at::IntArrayRef shape) {
      return at::randn(shape).mul_(0.3).to(kernels::scalar_type(options.precision)).to(device);
    };
    for (const plan::UnitLayout& unit : decoder_.layout().units) {
      weights_.push_back(kernels::buffer_of(owned_.emplace_back(
          random({unit.elements}).to(kernels::scalar_type(unit.format.weights)))));
      gradients_.push_back(
          kernels::buffer_of(sums_.emplace_back(at::zeros({unit.elements}, device))));
    }
    input_ = random({kTokens, model.embedding.hidden});
    grad_output_ = random(input_.sizes());
  }

  const std::vector<plan::SavedEntry>& declared() const {
    return decoder_.layout().blocks[kFirstLayer].saved;
  }

  engine::SavedActivations forward() {
    engine::SavedActivations saved(declared().size());
    pass_.forward(call(), input_, saved);
    return saved;
  }

  // Of the weights and the input, after the entries in the bit set `dropped` have been made again.
  std::vector<at::Tensor> gradients(unsigned dropped) {
    engine::SavedActivations saved = forward();
    for (size_t entry = 0; entry < saved.size(); ++entry) {
      if ((dropped >> entry & 1U) != 0) saved[entry].clear();
    }
    pass_.recompute(call(), saved);
    std::vector<at::Tensor> all{pass_.backward(call(), grad_output_.clone(), saved)};
    for (const at::Tensor& sum : sums_) {
      all.push_back(sum.clone());
      sum.zero_();
    }
    return all;
  }

 private:
  engine::BlockCall call() const {
    return {{decoder_.layout(), device_, weights_, gradients_}, kFirstLayer, 0};
  }

  Decoder decoder_;
  at::Device device_;
  data::Row row_{std::vector<int32_t>(kTokens), std::vector<int32_t>(kTokens), {kTokens - 9, 9}};
  int64_t place_ = 0;
  DecoderPass pass_;
  std::vector<at::Tensor> owned_;
  std::vector<at::Tensor> sums_;
  std::vector<Buffer> weights_;
  std::vector<Buffer> gradients_;
  at::Tensor input_;
  at::Tensor grad_output_;
};

class LayerTest : public ::testing::TestWithParam<DeviceKind> {
 protected:
  void SetUp() override {
    if (GetParam() == DeviceKind::kCuda) SLUICE_NEEDS_GPU();
    device_ = Device::open(GetParam());
  }

  at::Device device() const { return kernels::torch_device(*device_); }

  // In bf16, in fp8, and under LoRA on all of a layer or on its first projection alone.
  template <class Visit>
  void for_each_variant(const std::vector<std::string>& model_types, Visit visit) const {
    for (const std::string& type : model_types) {
      models::Architecture model = architecture_from(tiny_config(type));
      model.set_dropout(0.125F);
      for (const std::string variant : {"bf16", "fp8", "lora", "some lora"}) {
        SCOPED_TRACE(str(type, ", ", variant));
        checkpoint::LoraConfig lora{.enabled = variant.ends_with("lora"),
                                    .rank = 8,
                                    .dropout = model.experts() != nullptr ? 0 : 0.1};
        if (variant == "some lora") {
          lora.targets = {
              std::get<AttentionSpec>(model.layers[0][0].sublayer).input.outputs[0].name};
        }
        FirstLayer layer(model,
                         {.device = GetParam(),
                          .precision = DType::kBf16,
                          .sequence_length = kTokens,
                          .deterministic = true,
                          .lora = lora,
                          .fp8 = variant == "fp8"},
                         device());
        visit(layer);
      }
    }
  }

 private:
  std::unique_ptr<Device> device_;
};
SLUICE_ON_EVERY_DEVICE(LayerTest);

TEST_P(LayerTest, SavesTheBytesThatItDeclares) {
  for_each_variant(models::list_model_types(), [](FirstLayer& layer) {
    const engine::SavedActivations saved = layer.forward();
    for (size_t entry = 0; entry < saved.size(); ++entry) {
      const plan::SavedEntry& declared = layer.declared()[entry];
      int64_t counted = 0;
      int64_t beside = 0;
      for (int i = 0; i < std::ssize(saved[entry]); ++i) {
        const at::Tensor& tensor = saved[entry][i];
        if (tensor.defined())
          (i < declared.tensors ? counted : beside) += narrow<int64_t>(tensor.storage().nbytes());
      }
      // The reference keeps no log-sum-exp of each of the four heads.
      if (declared.name == "attended" && saved[entry].size() == 1)
        counted += size_of(DType::kFp32) * 4 * kTokens;
      EXPECT_EQ(counted, declared.bytes_per_token * kTokens) << declared.name;
      EXPECT_LE(beside, 32) << declared.name;  // a scale, a generator's state, or the experts' ends
    }
  });
}

TEST_P(LayerTest, AFrozenMlpSavesOnlyWhatItsActivationAndAdaptersNeed) {
  using Names = std::vector<std::string>;
  const auto saved_with = [&](const Names& targets) {
    FirstLayer layer(architecture_from(tiny_config("llama")),
                     {.device = GetParam(),
                      .precision = DType::kBf16,
                      .sequence_length = kTokens,
                      .lora = {.enabled = true, .rank = 8, .targets = targets}},
                     device());
    const engine::SavedActivations saved = layer.forward();
    Names names;
    for (size_t entry = 0; entry < saved.size(); ++entry) {
      if (!saved[entry].empty()) names.push_back(layer.declared()[entry].name);
    }
    return names;
  };
  EXPECT_EQ(saved_with({"q_proj", "v_proj"}),
            (Names{"input", "attention input", "projected", "attended", "residual", "expanded"}));
  EXPECT_EQ(saved_with({}), (Names{"input", "attention input", "projected", "attended", "residual",
                                   "mlp input", "expanded"}));
}

// These have the norms before, around and after their sublayers, and dropout after them. The last
// three have each kind of experts.
TEST_P(LayerTest, RecomputingAnyEntriesGivesTheSameBits) {
  for_each_variant(
      {"gpt2", "gemma2", "olmo2", "qwen2_moe", "gpt_oss", "glm4_moe"}, [](FirstLayer& layer) {
        const std::vector<at::Tensor> expected = layer.gradients(0);
        ASSERT_GT(expected[0].abs().sum().item<float>(), 0);
        const unsigned all = (1U << layer.declared().size()) - 2;  // but the input
        std::vector<unsigned> choices{all};
        for (unsigned bit = 2; bit < all; bit *= 2) choices.insert(choices.end(), {bit, all - bit});
        for (const unsigned dropped : choices) {
          const auto same = [](const at::Tensor& one, const at::Tensor& other) {
            return one.equal(other);
          };
          EXPECT_TRUE(std::ranges::equal(layer.gradients(dropped), expected, same)) << dropped;
        }
      });
}

}  // namespace
}  // namespace sluice::nn
