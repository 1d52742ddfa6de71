// How fast each back end computes attention and its backward, on records of log-normal lengths.
#include <algorithm>
#include <cmath>
#include <iostream>
#include <map>

#include <ATen/ops/randn.h>
#include <CLI/CLI.hpp>
#include <nlohmann/json.hpp>

#include "bench/main.h"
#include "sluice/core/error.h"
#include "sluice/core/json.h"
#include "src/kernels/attention.h"
#include "src/kernels/tensor.h"

namespace sluice {
namespace {

struct Shape {
  int64_t median = 4000;
  double spread = 0.8;
  int64_t longest = 16384;
  int64_t tokens = 32768;
  int64_t heads = 32;
  int64_t key_heads = 8;
  int64_t head_dim = 128;
  int64_t window = 0;
};

// As many records as fit in a micro-batch.
kernels::Segments draw_records(const Shape& shape, RandomKey key, at::Device device) {
  constexpr int64_t kShortest = 16;
  kernels::Segments segments{.full_rows = shape.spread == 0};
  std::vector<int32_t> offsets{0};
  while (true) {
    const double factor = std::exp(shape.spread * key.normal(offsets.size()));
    const int64_t drawn = std::llround(static_cast<double>(shape.median) * factor);
    const auto length =
        narrow<int32_t>(std::clamp(drawn, kShortest, std::min(shape.longest, shape.tokens)));
    if (offsets.back() + length > shape.tokens) break;
    segments.lengths.push_back(length);
    offsets.push_back(offsets.back() + length);
  }
  segments.offsets = kernels::upload(offsets, device);
  return segments;
}

// Forward has two products for each query and key that it sees, and backward has five.
double flops_of(const Shape& shape, const kernels::Segments& segments) {
  double pairs = 0;
  for (const int64_t length : segments.lengths) {
    const int64_t reach = shape.window > 0 ? std::min(length, shape.window) : length;
    pairs += static_cast<double>(reach * ((2 * length) - reach)) / 2;
  }
  return 7 * 2 * pairs * static_cast<double>(shape.heads * shape.head_dim);
}

}  // namespace

int run_benchmark(int argc, char** argv) {
  Shape shape;
  CLI::App app("Measures causal attention with its backward, in bf16 on a GPU.", "attention_bench");
  app.option_defaults()->always_capture_default();
  app.add_option("--median", shape.median, "Tokens in a record");
  app.add_option("--spread", shape.spread, "The deviation of their logarithm; 0 for full rows");
  app.add_option("--longest", shape.longest);
  app.add_option("--tokens", shape.tokens, "The most in a micro-batch");
  app.add_option("--heads", shape.heads);
  app.add_option("--key-heads", shape.key_heads);
  app.add_option("--head-size", shape.head_dim);
  app.add_option("--window", shape.window, "0 for none");
  for (CLI::Option* option : app.get_options()) {
    if (option != app.get_help_ptr()) option->check(CLI::NonNegativeNumber);
  }
  CLI11_PARSE(app, argc, argv);

  constexpr int kMicroBatches = 8;
  constexpr int kRepeats = 10;
  const auto gpu = Device::open(DeviceKind::kCuda);
  const auto stream = gpu->make_caller_stream("compute");
  const kernels::ComputeScope scope(*gpu, *stream);
  const auto bf16 = at::TensorOptions(at::kBFloat16).device(kernels::torch_device(*gpu));

  double flops = 0;
  std::map<std::string, double> seconds;
  for (int batch = 0; batch < kMicroBatches; ++batch) {
    const kernels::Segments segments = draw_records(shape, RandomKey(batch), bf16.device());
    const kernels::Attention attention{&segments, 1 / std::sqrt(shape.head_dim), shape.window};
    const int64_t tokens = segments.offsets[-1].item<int32_t>();
    const auto parts =
        at::randn({tokens, shape.heads + (2 * shape.key_heads), shape.head_dim}, bf16)
            .split_with_sizes({shape.heads, shape.key_heads, shape.key_heads}, 1);
    const kernels::Heads heads{parts[0], parts[1], parts[2]};
    const at::Tensor grad = at::randn(heads.queries.sizes(), bf16);
    flops += kRepeats * flops_of(shape, segments);

    std::vector backends = kernels::attention_backends(attention, heads.queries);
    backends.pop_back();  // the reference
    for (const kernels::AttentionBackend& backend : backends) {
      const auto time = [&](int repeats) {
        const double began = seconds_now();
        while (repeats-- > 0)
          backend.backward(attention, heads, backend.forward(attention, heads), grad);
        stream->synchronize();
        return seconds_now() - began;
      };
      time(1);  // it may have to build a plan
      seconds[backend.name] += time(kRepeats);
    }
  }
  Json rates;
  for (const auto& [name, taken] : seconds) rates[name] = flops / taken;
  std::cout << to_text({{"flops_per_second", rates}}) << '\n';
  return 0;
}

}  // namespace sluice
