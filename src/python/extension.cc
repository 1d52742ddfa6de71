// The module sluice._engine. python/sluice/_engine.pyi describes it. Every call that may wait gives
// up the interpreter's lock.
#include <ATen/ThreadLocalState.h>
#include <ATen/ops/from_blob.h>
#include <nlohmann/json.hpp>

#include "sluice/core/log.h"
#include "src/api/fine_tune.h"
#include "src/checkpoint/staged_folder.h"
#include "src/cli/program.h"
#include "src/kernels/fused.h"
#include "src/python/bridge.h"
#include "src/python/gloo_transport.h"
#include "src/python/module.h"

namespace sluice::python {
namespace {

using Unlocked = py::call_guard<py::gil_scoped_release>;
using Direction = engine::HookDriver::Direction;
using Strings = std::vector<std::string>;

// A view of `whole` that keeps the store alive, since it may point into that and outlive its model.
// Its storage and its count of changes are new.
at::Tensor lent(const at::Tensor& whole, const Driver& driver) {
  const c10::InferenceMode keeps_normal_tensors(false);
  return at::for_blob(whole.data_ptr(), whole.sizes())
      .deleter([whole, driver](void* /*data*/) {})
      .options(whole.options())
      .target_device(whole.device())
      .make_tensor();
}

void bind_driver(py::module_& module) {
  const auto store = [](const Driver& it) -> engine::ParameterStore& { return it.get().store(); };
  py::class_<Driver>(module, "Driver")
      .def(
          "acquire",
          [](const Driver& it, int block, bool backward) {
            std::vector<at::Tensor> wholes =
                it.get().acquire(block, backward ? Direction::kBackward : Direction::kForward);
            for (at::Tensor& whole : wholes) whole = lent(whole, it);
            return wholes;
          },
          Unlocked())
      .def(
          "add_gradient",
          [](const Driver& it, int unit, int index, const at::Tensor& part, double factor) {
            it.get().add_gradient({unit, index}, part, factor);
          },
          Unlocked())
      .def(
          "hand_in", [](const Driver& it, int unit) { it.get().hand_in(unit); }, Unlocked())
      .def(
          "pause", [](const Driver& it) { it.get().pause(); }, Unlocked())
      .def(
          "discard_gradients", [](const Driver& it) { it.get().discard_gradients(); }, Unlocked())
      .def("offset", [=](const Driver& it, int unit,
                         int index) { return store(it).layout().at({unit, index}).offset; })
      .def("loss_scale", [=](const Driver& it) { return store(it).scaler().scale(); })
      .def_property_readonly("device", [=](const Driver& it) { return store(it).device(); })
      .def_property_readonly(
          "dtype",
          [=](const Driver& it) { return kernels::scalar_type(store(it).layout().precision); })
      .def_property_readonly(
          "device_room", [=](const Driver& it) { return store(it).plan().autograd->device_bytes; })
      .def_property_readonly(
          "host_room", [=](const Driver& it) { return store(it).plan().autograd->host_bytes; })
      .def_property_readonly("nvme_paths", [](const Driver& it) { return it.memory.nvme_paths; })
      .def_property_readonly("activations", [](const Driver& it) {
        return it.memory.activations ? str(name_of(*it.memory.activations)) : "auto";
      });
}

// Of each group: its parameters, lr, betas, eps and weight decay, and whether all of them decay.
using GroupFields = std::tuple<std::vector<std::pair<int, int>>, double, std::array<double, 2>,
                               double, double, bool>;

std::pair<float, bool> take_step(Module& module, const std::vector<GroupFields>& given) {
  std::vector<engine::HookDriver::Group> groups;
  for (const auto& [ids, lr, betas, eps, weight_decay, decays_all] : given) {
    engine::HookDriver::Group& group = groups.emplace_back();
    for (const auto& [unit, index] : ids) group.parameters.push_back({unit, index});
    group.config = {module.config().optimizer.type, lr, betas, eps, weight_decay};
    group.decays_all = decays_all;
  }
  const engine::StepResult result = module.step(groups);
  return {result.grad_norm, !result.applied};
}

void bind_module(py::module_& module) {
  py::class_<Module, std::shared_ptr<Module>>(module, "Module")
      .def("driver",
           [](const std::shared_ptr<Module>& it) {
             return Driver{[it]() -> engine::HookDriver& { return it->driver(); },
                           it->config().memory};
           })
      .def(
          "load",
          [](Module& it, const std::function<at::Tensor(const std::string&)>& whole) {
            it.load(
                [&](const std::string& name) { return in_python([&] { return whole(name); }); });
          },
          Unlocked())
      .def("step", &take_step, Unlocked())
      .def("reset_optimizer", &Module::reset_optimizer, Unlocked())
      .def("gather", &Module::gather, Unlocked())
      .def("save", &Module::save, Unlocked())
      .def("resume", &Module::resume, Unlocked())
      .def_property_readonly("steps", &Module::steps)
      .def_property_readonly("memory_table", &Module::memory_table);
}

// Both texts are JSON: a RewardRequest, and its scores.
using Reward = std::function<std::string(const std::string& request)>;

// Returns whether it has finished, and the signal that it has caught.
std::pair<bool, std::optional<std::string>> train(Job& job, const std::filesystem::path& config,
                                                  const Strings& overrides, const Reward& reward) {
  job.meet("sluice.train()");
  job.drop_unused_modules();
  const auto judge = [&](const objectives::RewardRequest& request) {
    return objectives::parse_scores(in_python([&] { return reward(to_text(request.to_json())); }));
  };
  StopSignals signals(StopSignals::Catches::kUserSignal);
  const bool has_finished = api::fine_tune(job.world(), config, overrides,
                                           reward ? judge : objectives::Judge(), &signals);
  return {has_finished, std::optional<std::string>(signals.caught())};
}

void bind_job(py::module_& module) {
  // It is never destroyed, because its modules may outlive it in Python's own ending.
  using Lasting = std::unique_ptr<Job, py::nodelete>;
  py::class_<Job, Lasting>(module, "Job")
      .def(py::init([] { return Lasting(new Job(nullptr)); }))
      .def(py::init([](c10::intrusive_ptr<c10d::Backend> group, std::vector<int> node_ranks) {
        return Lasting(new Job(make_gloo_transport(std::move(group), std::move(node_ranks))));
      }))
      .def_property_readonly("rank", [](Job& it) { return it.world().rank(); })
      .def_property_readonly("size", [](Job& it) { return it.world().size(); })
      .def_property_readonly("local_rank", [](Job& it) { return it.world().local_rank(); })
      .def_property_readonly("local_size", [](Job& it) { return it.world().local_size(); })
      .def("meet", &Job::meet, Unlocked())
      .def("all_gather",
           [](Job& it, const std::string& own) {
             Strings all;
             {
               const py::gil_scoped_release unlocked;
               all = it.world().all_gather(own);
             }
             return std::vector<py::bytes>(all.begin(), all.end());
           })
      .def(
          "broadcast",
          [](Job& it, const at::Tensor& bytes) { it.world().broadcast(kernels::buffer_of(bytes)); },
          Unlocked())
      .def(
          "together",
          [](Job& it, const std::function<void()>& work) {
            it.world().together([&] { in_python(work); });
          },
          Unlocked())
      .def(
          "shard",
          [](Job& it, const std::string& settings, const std::string& blocks) {
            return it.shard(config::Config::for_module(Json::parse(settings)), Json::parse(blocks));
          },
          Unlocked())
      .def("train", &train, Unlocked())
      .def("close", &Job::close, Unlocked())
      .def("abort", [](Job& it, int status) { it.world().abort(status); });
}

std::pair<at::Tensor, at::Tensor> cross_entropy(const at::Tensor& logits, int64_t vocabulary,
                                                const at::Tensor& targets,
                                                const std::optional<at::Tensor>& weights,
                                                double cap) {
  const kernels::TargetScores scores =
      kernels::cross_entropy(logits, vocabulary, targets, weights.value_or(at::Tensor()), cap);
  return {scores.log_probabilities, scores.hits};
}

void run_program(Strings words) {
  std::vector<char*> argv;
  for (std::string& word : words) argv.push_back(word.data());
  cli::run_program(narrow<int>(argv.size()), argv.data());
}

void bind_all(py::module_& module) {
  py::module_::import("torch");
  const auto& error = py::register_exception<Error>(module, "Error", PyExc_RuntimeError);
  py::register_exception<InputError>(module, "InputError",
                                     py::make_tuple(error, py::handle(PyExc_ValueError)));
  bind_driver(module);
  bind_module(module);
  bind_job(module);

  py::class_<at::ThreadLocalState>(module, "ThreadState")
      .def(py::init<>())
      .def("restore", &at::ThreadLocalState::setThreadLocalState);
  using checkpoint::StagedFolder;
  py::class_<StagedFolder>(module, "StagedFolder")
      .def(py::init([](const std::filesystem::path& target) {
        return std::make_unique<StagedFolder>(target, StagedFolder::IfOccupied::kSetAside);
      }))
      .def_property_readonly("path", &StagedFolder::path)
      .def("publish", &StagedFolder::publish, Unlocked());
  module.def("resolve_settings", [](const std::string& settings) {
    return to_text(config::Config::for_module(Json::parse(settings)).to_json());
  });
  module.def("announce", [](const std::string& line) { log::info(line); });
  module.def("cross_entropy", &cross_entropy, Unlocked());
  module.def("run_program", &run_program, Unlocked());
  offer_transformers_models();
}

}  // namespace
}  // namespace sluice::python

PYBIND11_MODULE(_engine, module) { sluice::python::bind_all(module); }
