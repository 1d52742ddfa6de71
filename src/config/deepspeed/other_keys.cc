// The keys that set nothing in Sluice, and why. A name may be a whole block's.
#include <algorithm>
#include <vector>

#include "src/config/deepspeed/rules.h"

namespace sluice::config::deepspeed {
namespace {

using Names = std::vector<std::string>;

Names under(const Names& blocks, const Names& names) {
  Names keys;
  for (const std::string& block : blocks) {
    for (const std::string& name : names) keys.push_back(block + name);
  }
  return keys;
}

Names zero(const Names& names) {
  return under({"zero_optimization.", "zero_optimization.stage3_"}, names);
}

Names offload(const Names& names) {
  return under({"zero_optimization.offload_optimizer.", "zero_optimization.offload_param.",
                "zero_optimization.offload_act."},
               names);
}

// Whatever its value, a run loses nothing without it.
struct Needless {
  Names names;
  const char* reason;
};

std::vector<Needless> needless_keys() {
  return {
      {zero({"reduce_bucket_size", "allgather_bucket_size", "use_multi_rank_bucket_allreduce",
             "module_granularity_threshold", "leaf_module", "allgather_sequential"}),
       "each layer is gathered and reduced in one piece"},
      {zero({"prefetch_bucket_size", "max_live_parameters", "max_reuse_distance",
             "param_persistence_threshold", "model_persistence_threshold"}),
       "the plan decides what is gathered, and when"},
      {zero({"reduce_scatter", "allgather_partitions", "use_all_reduce_for_fetch_params",
             "round_robin_gradients", "contiguous_gradients"}),
       "flat buffers are always reduce-scattered and all-gathered"},
      {zero({"overlap_comm"}), "communication always overlaps compute"},
      {zero({"sub_group_size"}), "the update streams in chunks of a few MiB"},
      {zero({"gather_16bit_weights_on_model_save", "gather_fp16_weights_on_model_save"}),
       "the export always has whole weights"},
      {zero({"load_from_fp32_weights", "elastic_checkpoint", "pipeline_loading_checkpoint"}),
       "a checkpoint has the fp32 master, and loads on any ranks"},
      {zero({"ignore_unused_parameters", "legacy_stage1", "memory_efficient_linear",
             "override_module_apply", "log_trace_cache_warnings", "enable_sanity_checks",
             "save_muon_momentum_buffer_in_memory"}),
       "it concerns DeepSpeed's own workings"},
      {offload({"pin_memory"}), "host memory is always pinned for a GPU"},
      {zero({"cpu_offload_use_pin_memory"}), "host memory is always pinned for a GPU"},
      {offload({"buffer_count", "buffer_size", "max_in_cpu"}), "the plan sizes the buffers"},
      {offload({"pipeline", "pipeline_read", "pipeline_write"}), "swapping is always pipelined"},
      {offload({"fast_init", "super_offload", "cpuadam_cores_perc"}),
       "it concerns DeepSpeed's own workings"},
      {under({"aio."}, {"pipeline_read", "pipeline_write", "overlap_events", "single_submit"}),
       "swapping is always pipelined"},
      {{"aio.thread_count", "aio.intra_op_parallelism"}, "the plan picks the threads that swap"},
      {{"activation_checkpointing"}, "the plan decides what to keep; see memory.activations"},
      {{"zero_allow_untested_optimizer", "zero_force_ds_cpu_optimizer", "optimizer.legacy_fusion",
        "optimizer.params.fused", "optimizer.params.foreach", "optimizer.params.set_grad_none"},
       "Sluice has one Adam, on the CPU and the GPU"},
      {{"prescale_gradients", "gradient_predivide_factor", "communication_data_type",
        "seq_parallel_communication_data_type", "fp32_allreduce", "data_types.grad_accum_dtype",
        "sparse_gradients", "disable_allgather"},
       "gradients are always summed whole, in fp32"},
      {{"bf16.check_grad_overflow", "bf16.immediate_grad_update"},
       "every gradient is checked as it lands"},
      {{"fp16.auto_cast", "torch_autocast", "data_types.buffer_dtype"},
       "train.precision decides every type"},
      {{"steps_per_print", "log_level", "dump_state"}, "every step is printed"},
      {{"wall_clock_breakdown", "memory_breakdown", "flops_profiler", "comms_logger", "timers"},
       "`sluice report` shows time and memory"},
      {{"tensorboard"}, "events always go to the output's tensorboard folder"},
      {{"compile", "graph_harvesting", "autotuning"}, "kernels are fused and runs are planned"},
      {{"checkpoint.tag_validation", "checkpoint.parallel_write"},
       "all ranks write each checkpoint, and verify it"},
  };
}

// A feature that Sluice lacks. It is harmless while it is off.
struct Feature {
  Names names;
  const char* lack;
  std::vector<Json> off = {false};  // for a block with `enabled` keys, those decide instead
};

// Without these, training is still what the file means, or more exact.
std::vector<Feature> dispensable_features() {
  constexpr const char* kMesh = "train.shard_ranks decides which ranks share a copy";
  return {
      {{"bf16.bf16_master_weights_and_grads", "bf16.bf16_optimizer_states",
        "fp16.fp16_master_weights_and_grads"},
       "the master and the moments stay in fp32; optimizer.state=bf16 would halve them"},
      {{"optimizer.params.fp32_optimizer_states"}, "optimizer.state decides", {true}},
      {{"fp16.consecutive_hysteresis"}, "only growth of the scale restores the hysteresis"},
      {{"amp"}, "Sluice has no Apex; train.precision decides"},
      {{"data_types.param_dtype"}, "train.precision decides"},
      {zero({"zero_quantized_weights", "zero_quantized_nontrainable_weights",
             "zero_quantized_gradients", "zeropp_loco_param"}),
       "weights and gradients travel unquantized"},
      {zero({"zero_hpz_partition_size"}), kMesh, {0, 1}},
      {zero({"mics_shard_size"}), kMesh, {-1}},
      {zero({"mics_hierarchical_params_gather"}), kMesh},
      {zero({"zenflow"}), "every weight is updated in every step"},
      {{"aio.use_gds"}, "swapping goes through host memory"},
      {{"dataloader_drop_last"}, "an epoch's last short batch is kept"},
      {{"wandb"}, "track.to decides which trackers get the metrics"},
      {{"comet", "csv_monitor"}, "metrics go to metrics.jsonl, TensorBoard and those of track.to"},
      {{"checkpoint.use_node_local_storage"}, "all nodes must share the output folder"},
      {{"checkpoint.load_universal", "nebula", "datastates"}, "Sluice has its own checkpoints"},
      {{"elasticity"}, "train.global_batch serves any number of ranks"},
      {{"hybrid_engine", "pipeline"}, "Sluice trains with ZeRO-3 alone"},
  };
}

// Without these, another model would be trained.
std::vector<Feature> essential_features() {
  return {
      {{"optimizer.params.amsgrad"}, "AMSGrad"},
      {{"optimizer.params.maximize"}, "gradient ascent"},
      {{"optimizer.params.bias_correction"}, "Adam without bias correction", {true}},
      {{"optimizer.params.max_grad_norm"}, "clipping but gradient_clipping", {0}},
      {{"scheduler.params.last_batch_iteration"}, "way to begin within a schedule", {-1}},
      {{"gradient_allreduce_op"}, "reduction but the mean", {"mean"}},
      {{"tensor_parallel.autotp_size"}, "tensor parallelism", {0, 1}},
      {{"expert_parallel"}, "way to set it but train.expert_parallel", {0, 1}},
      {{"sequence_parallel_size"}, "way to set it but train.sequence_parallel", {0, 1}},
      {{"sparse_attention"}, "sparse attention"},
      {{"progressive_layer_drop"}, "layer dropping"},
      {{"curriculum_learning", "data_efficiency"}, "curriculum"},
      {{"compression_training", "quantize_training", "weight_quantization", "eigenvalue"},
       "quantization or pruning"},
  };
}

// The key that turns the feature `name` on, if any does.
std::optional<std::string> find_switch(const Translation& file, const std::string& name,
                                       const std::vector<Json>& off) {
  const Names keys = file.keys_in(name);
  const auto enables = [](const std::string& key) { return key.ends_with(".enabled"); };
  const bool has_switch = std::ranges::any_of(keys, enables);
  for (const std::string& key : keys) {
    const std::optional<Json> value = file.literal(key);
    const bool asks = value && std::ranges::count(off, *value) == 0;
    if (has_switch ? enables(key) && file.is_on(key) : asks) return key;
  }
  return std::nullopt;
}

// Gives the verdict to the keys in `name` that have none.
void explain(Translation& file, const std::string& name, Verdict verdict,
             const std::string& reason) {
  const Names open = file.open_keys();
  for (const std::string& key : file.keys_in(name)) {
    if (std::ranges::count(open, key) > 0) file.note(key, verdict, reason);
  }
}

void explain_features(Translation& file) {
  for (const Feature& feature : essential_features()) {
    for (const std::string& name : feature.names) {
      if (const auto key = find_switch(file, name, feature.off)) {
        file.refuse(*key, ", but Sluice has no ", feature.lack, ". To train without, remove ",
                    name);
      }
      explain(file, name, Verdict::kNotNeeded, "it asks for nothing special");
    }
  }
  for (const Feature& feature : dispensable_features()) {
    for (const std::string& name : feature.names) {
      const std::optional<std::string> key = find_switch(file, name, feature.off);
      if (key) explain(file, *key, Verdict::kNotFollowed, feature.lack);
      explain(file, name, Verdict::kNotNeeded, key ? feature.lack : "it asks for nothing special");
    }
  }
}

}  // namespace

void explain_other_keys(Translation& file) {
  explain_features(file);
  for (const auto& [names, reason] : needless_keys()) {
    for (const std::string& name : names) explain(file, name, Verdict::kNotNeeded, reason);
  }

  const Names open = file.open_keys();
  Names known(file.known_keys().begin(), file.known_keys().end());
  std::erase_if(known, [&](const std::string& key) { return std::ranges::count(open, key) > 0; });
  for (const std::string& key : open) {
    // Only names of the same block compete, or its prefix would make them all look alike.
    const std::string block = key.substr(0, key.rfind('.') + 1);
    Names siblings;
    for (const std::string& name : known) {
      if (name.starts_with(block)) siblings.push_back(name.substr(block.size()));
    }
    const std::optional<std::string> guess = nearest(key.substr(block.size(), 200), siblings);
    file.note(key, Verdict::kUnknown,
              str("it is ignored", guess ? str(". Did you mean ", *guess, "?") : ""));
  }
}

}  // namespace sluice::config::deepspeed
