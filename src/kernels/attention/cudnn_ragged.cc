// cuDNN on segments of any lengths, with or without a window, on Hopper.
//
// A graph is built for fixed sizes, which takes far longer than running it. So sizes are rounded
// up, the segments that are missing are empty, and graphs are kept.
#include <array>
#include <map>
#include <memory>
#include <mutex>
#include <unordered_map>
#include <vector>

#include <ATen/cuda/CUDAContextLight.h>
#include <ATen/cudnn/Handle.h>
#include <ATen/ops/arange.h>

// LibTorch exports templates of its own version of this library, which must not stand in for ours.
#define cudnn_frontend sluice_cudnn_frontend  // NOLINT(readability-identifier-naming)
#define CUDNN_FRONTEND_SKIP_JSON_LIB
#include <cudnn_frontend.h>

#include "sluice/core/error.h"
#include "src/kernels/attention/backends.h"
#include "src/kernels/tensor.h"

namespace sluice::kernels {
namespace {

namespace fe = cudnn_frontend;
using GraphTensor = std::shared_ptr<fe::graph::Tensor_attributes>;

// The ways in which tensors are laid out. Each needs its own list of where the segments start.
enum Layout : uint8_t {
  kQueries,
  kKeys,
  kValues,
  kLikeOutput,
  kLikeKeyGradient,
  kLogSums,
  kLayouts
};

// cuDNN's names for a call's tensors. The starts of each Layout follow the last.
enum Id : uint8_t {
  kQ = 1,
  kK,
  kV,
  kO,
  kStats,
  kGradO,
  kGradQ,
  kGradK,
  kGradV,
  kLengths,
  kKeyLengths,
  kStarts
};

// The grid has a block for each tile of each segment as if all were the longest, so rounding up
// costs some empty blocks.
constexpr int64_t kSegmentMultiple = 8;
constexpr int64_t kLengthMultiple = 1024;

// All that a graph depends on.
struct Problem {
  Problem(const Attention& attention, const Heads& given, bool backward)
      : is_backward(backward),
        device(given.queries.device().index()),
        type(given.queries.scalar_type()),
        segments(round_up(std::ssize(attention.segments->lengths), kSegmentMultiple)),
        longest(round_up(attention.longest(), kLengthMultiple)),
        tokens(backward ? round_up(given.queries.size(0), kRaggedTokenMultiple) : 0),
        heads(given.queries.size(1)),
        key_heads(given.keys.size(1)),
        head_dim(given.queries.size(2)),
        window(attention.reach() ? attention.window : 0),
        scale(static_cast<float>(attention.scale)),
        token_strides{given.queries.stride(0), given.keys.stride(0), given.values.stride(0),
                      heads * head_dim,        key_heads * head_dim, heads} {}

  auto operator<=>(const Problem&) const = default;

  bool is_backward;
  at::DeviceIndex device;
  at::ScalarType type;
  int64_t segments;
  int64_t longest;
  int64_t tokens;  // they size the workspace
  int64_t heads;
  int64_t key_heads;
  int64_t head_dim;
  int64_t window;
  float scale;
  std::vector<int64_t> token_strides;  // by Layout
};

void check_cudnn(fe::error_t status, const char* action) {
  if (status.is_bad()) throw Error("cuDNN cannot ", action, " attention: ", status.get_message());
}

class RaggedGraph {
 public:
  // Never freed, since the GPU's runtime may be gone by the time that statics are.
  static const RaggedGraph& of(const Problem& problem) {
    static std::mutex mutex;
    static auto* const graphs = new std::map<Problem, RaggedGraph>;
    const std::lock_guard lock(mutex);
    return graphs->try_emplace(problem, problem).first->second;
  }

  explicit RaggedGraph(const Problem& problem) : problem_(problem) {
    graph_
        .set_io_data_type(problem.type == at::kHalf ? fe::DataType_t::HALF
                                                    : fe::DataType_t::BFLOAT16)
        .set_intermediate_data_type(fe::DataType_t::FLOAT)
        .set_compute_data_type(fe::DataType_t::FLOAT);
    problem.is_backward ? describe_backward() : describe_forward();
    check_cudnn(graph_.build(at::native::getCudnnHandle(), {fe::HeurMode_t::A}), "plan");
    // Last, since it waits for the GPU, which until here could work through its queue.
    token_strides_ = upload(problem.token_strides, {at::kCUDA, problem.device});
  }

  void run(const Segments& segments, std::unordered_map<int64_t, void*> tensors) const {
    // With one end more than cuDNN reads, each layout's starts are aligned to 16 bytes.
    const at::Tensor ends = segments.offsets.index_select(
        0, at::arange(problem_.segments + 2, segments.offsets.options())
               .clamp_max_(std::ssize(segments.lengths)));
    const at::Tensor lengths = ends.diff();
    const at::Tensor starts = token_strides_.unsqueeze(1).mul(ends);
    for (int layout = 0; layout < kLayouts; ++layout) {
      if (starts_.at(layout)) tensors[kStarts + layout] = starts[layout].data_ptr();
    }
    tensors[kLengths] = tensors[kKeyLengths] = lengths.data_ptr();
    const at::Tensor workspace = ends.new_empty({graph_.get_workspace_size()}, at::kByte);
    check_cudnn(graph_.execute(at::native::getCudnnHandle(), tensors, workspace.data_ptr()), "run");
  }

 private:
  GraphTensor list(int64_t id, int64_t count, fe::DataType_t type) {
    return graph_.tensor(fe::graph::Tensor_attributes()
                             .set_uid(id)
                             .set_data_type(type)
                             .set_dim({count, 1, 1, 1})
                             .set_stride({1, 1, 1, 1}));
  }

  // cuDNN sees it as [segments, heads, longest, width], with each segment at its own start.
  GraphTensor lay_out(GraphTensor tensor, Id id, Layout layout) {
    const bool of_keys = layout == kKeys || layout == kValues || layout == kLikeKeyGradient;
    const int64_t width = layout == kLogSums ? 1 : problem_.head_dim;
    const int64_t stride = problem_.token_strides.at(layout);
    GraphTensor& starts = starts_.at(layout);
    if (!starts)
      starts = list(kStarts + int64_t{layout}, problem_.segments + 1, fe::DataType_t::INT64);
    tensor->set_uid(id)
        .set_dim({problem_.segments, of_keys ? problem_.key_heads : problem_.heads,
                  problem_.longest, width})
        .set_stride({problem_.longest * stride, width, stride, 1})
        .set_ragged_offset(starts);
    if (layout == kLogSums) tensor->set_data_type(fe::DataType_t::FLOAT);
    return tensor;
  }
  GraphTensor input(Id id, Layout layout) {
    return lay_out(graph_.tensor(fe::graph::Tensor_attributes()), id, layout);
  }
  void output(const GraphTensor& tensor, Id id, Layout layout) {
    lay_out(tensor, id, layout)->set_output(true);
  }

  template <class Options>
  Options masked(Options options) {
    options.set_attn_scale(problem_.scale)
        .set_causal_mask(true)
        .set_padding_mask(true)
        .set_seq_len_q(list(kLengths, problem_.segments, fe::DataType_t::INT32))
        .set_seq_len_kv(list(kKeyLengths, problem_.segments, fe::DataType_t::INT32));
    if (problem_.window > 0) options.set_diagonal_band_left_bound(narrow<int>(problem_.window));
    return options;
  }

  void describe_forward() {
    const auto [result, log_sums] =
        graph_.sdpa(input(kQ, kQueries), input(kK, kKeys), input(kV, kValues),
                    masked(fe::graph::SDPA_attributes()).set_generate_stats(true));
    output(result, kO, kLikeOutput);
    output(log_sums, kStats, kLogSums);
  }

  void describe_backward() {
    const auto [queries, keys, values] = graph_.sdpa_backward(
        input(kQ, kQueries), input(kK, kKeys), input(kV, kValues), input(kO, kLikeOutput),
        input(kGradO, kLikeOutput), input(kStats, kLogSums),
        masked(fe::graph::SDPA_backward_attributes())
            .set_max_total_seq_len_q(problem_.tokens)
            .set_max_total_seq_len_kv(problem_.tokens));
    output(queries, kGradQ, kQueries);
    output(keys, kGradK, kLikeKeyGradient);
    output(values, kGradV, kLikeKeyGradient);
  }

  Problem problem_;
  at::Tensor token_strides_;
  fe::graph::Graph graph_;
  std::array<GraphTensor, kLayouts> starts_;  // null for a layout that it does not use
};

// Its deterministic backward takes memory for all scores. So does any, for heads that are no
// multiple of 16.
bool ragged_supports(const Attention& attention, const at::Tensor& queries) {
  const int64_t head_dim = queries.size(2);
  return at::cuda::getDeviceProperties(queries.device().index())->major == 9 &&
         head_dim % 16 == 0 && (head_dim <= 128 || head_dim == 256) && attention.soft_cap == 0 &&
         attention.dropout.probability == 0 && !attention.deterministic &&
         attention.sequences == nullptr;
}

Attended ragged_forward(const Attention& attention, const Heads& heads) {
  const at::Tensor output = heads.queries.new_empty(heads.queries.sizes());
  const at::Tensor log_sums = output.new_empty({output.size(0), output.size(1)}, at::kFloat);
  RaggedGraph::of({attention, heads, /*backward=*/false})
      .run(*attention.segments, {{kQ, strided(heads.queries).data},
                                 {kK, strided(heads.keys).data},
                                 {kV, strided(heads.values).data},
                                 {kO, output.data_ptr()},
                                 {kStats, log_sums.data_ptr()}});
  return {output, log_sums};
}

// cuDNN gets the queries' gradient wrong after the first segment if that is laid out in another way
// than they are.
Heads ragged_backward(const Attention& attention, const Heads& heads, const Attended& saved,
                      const at::Tensor& grad_output) {
  const auto like = [](const at::Tensor& it) { return it.new_empty(it.sizes()); };
  Heads grad{heads.queries.new_empty_strided(heads.queries.sizes(), heads.queries.strides()),
             like(heads.keys), like(heads.values)};
  RaggedGraph::of({attention, heads, /*backward=*/true})
      .run(*attention.segments, {{kQ, strided(heads.queries).data},
                                 {kK, strided(heads.keys).data},
                                 {kV, strided(heads.values).data},
                                 {kO, buffer_of(saved[kOutput]).data},
                                 {kStats, buffer_of(saved[kLogSumExp]).data},
                                 {kGradO, grad_output.contiguous().data_ptr()},
                                 {kGradQ, grad.queries.data_ptr()},
                                 {kGradK, grad.keys.data_ptr()},
                                 {kGradV, grad.values.data_ptr()}});
  return grad;
}

}  // namespace

AttentionBackend cudnn_ragged_attention() {
  return {"cuDNN, ragged", ragged_supports, ragged_forward, ragged_backward};
}

}  // namespace sluice::kernels
