#include "src/engine/hook_driver.h"

#include <algorithm>
#include <functional>
#include <memory>

#include <ATen/ops/empty.h>
#include <ATen/ops/zeros.h>
#include <c10/core/Event.h>
#include <c10/core/GradMode.h>
#include <c10/core/InferenceMode.h>
#include <c10/core/impl/VirtualGuardImpl.h>

namespace sluice::engine {
namespace {

// The model computes by itself, so these operations only mark its place among the others.
class Elsewhere final : public Compute {
 public:
  void run(const plan::Operation& /*operation*/) override {}
  std::vector<Swap> swaps(const plan::Operation& /*operation*/) override { return {}; }
};

c10::Stream current_stream(at::Device device) {
  return c10::impl::VirtualGuardImpl(device.type()).getStream(device);
}

void follow(const c10::Stream& follower, const c10::Stream& leader) {
  if (follower == leader) return;
  c10::Event event(leader.device_type());
  event.record(leader);
  event.block(follower);
}

bool can_merge(const UpdatedRange& one, const UpdatedRange& next) {
  const bool decay_is_contiguous = one.decayed == one.end || next.decayed == next.first;
  return one.end == next.first && one.adam.number == next.adam.number && decay_is_contiguous;
}

}  // namespace

HookDriver::HookDriver(ParameterStore& store, Rendezvous& rendezvous)
    : store_(store),
      rendezvous_(rendezvous),
      id_(rendezvous.add(std::bind_front(&HookDriver::serve, this))),
      block_of_unit_(store.layout().units.size()),
      gradients_(block_of_unit_.size()) {
  for (int block = 0; block < blocks(); ++block) {
    for (const int unit : store.layout().blocks[block].units) block_of_unit_[unit] = block;
  }
  forget_gradients();
}

HookDriver::~HookDriver() {
  rendezvous_.remove(id_);
  try {
    store_.drain();                  // its tensors may be in flight
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): it has been thrown before
  }
}

// Requests are numbered as they come in a plain chain: each block's forward, and then from the last
// to the first its backward, followed by the handing in of its gradient.
int HookDriver::request_for(int block, Direction direction) const {
  return direction == Direction::kForward ? block : (3 * blocks()) - 2 - (2 * block);
}

int HookDriver::block_of(int request) const {
  return request < blocks() ? request : blocks() - 1 - ((request - blocks()) / 2);
}

void HookDriver::serve(int request) {
  const c10::InferenceMode keeps_normal_tensors(false);
  const c10::NoGradGuard no_grad;
  const int block = block_of(request);
  if (request <= request_for(block, Direction::kBackward)) return bring(request);
  for (const int unit : store_.layout().blocks[block].units) {
    if (!store_.layout().units[unit].frozen()) reduce(unit);
  }
}

plan::Place HookDriver::shard_of(int unit) const {
  const plan::Place shadow =
      plan::shard_place(store_.layout(), store_.plan(), plan::Space::kShadow, unit);
  return uses_shadow_ && shadow.elements > 0
             ? shadow
             : plan::shard_place(store_.layout(), store_.plan(), plan::Space::kWeights, unit);
}

plan::Place HookDriver::place_of(plan::Space space, int unit) const {
  const plan::Space shard =
      space == plan::Space::kWholeWeights ? plan::Space::kWeights : plan::Space::kGradients;
  plan::Place place = plan::shard_place(store_.layout(), store_.plan(), shard, unit);
  place.space = space;
  place.elements *= store_.plan().mesh.shards;
  return place;
}

// The store's compute queue stands for the caller's stream, so each follows the other.
void HookDriver::submit(plan::Schedule schedule) {
  // It marks the end of the model's work so far, which would otherwise count as a wait.
  schedule.insert(schedule.begin(), {plan::Action::kForward, plan::Queue::kCompute});
  const c10::Stream callers = current_stream(store_.device());
  const kernels::ComputeScope scope = store_.compute_scope();
  const c10::Stream compute = current_stream(store_.device());
  follow(compute, callers);
  store_.submit(schedule, std::make_unique<Elsewhere>());
  follow(callers, compute);

  // A model that takes no steps would let the store's record of operations grow without end.
  constexpr int64_t kMostOperations = 100'000;
  undrained_operations_ += std::ssize(schedule);
  if (undrained_operations_ < kMostOperations) return;
  store_.drain();
  undrained_operations_ = 0;
}

// Weights

std::vector<at::Tensor> HookDriver::acquire(int block, Direction direction) {
  const int request = request_for(block, direction);
  if (last_two_.second != request) rendezvous_.request(id_, request);
  const Arrival& arrival = arrivals_.at(block);
  std::vector<at::Tensor> wholes;
  for (const int unit : store_.layout().blocks[block].units) {
    if (arrival.wholes.contains(unit)) {
      wholes.push_back(arrival.wholes.at(unit));
      continue;
    }
    const plan::Place own = shard_of(unit);
    wholes.push_back(
        kernels::tensor_over(store_.storage()[own].memory(), {own.elements}, store_.device()));
  }
  return wholes;
}

// Two requests tell the next, because tied weights come at several places in a pass.
std::optional<int> HookDriver::predict_next(int request) {
  successors_[last_two_] = request;
  last_two_ = {last_two_.second, request};
  if (const auto known = successors_.find(last_two_); known != successors_.end()) {
    return known->second;
  }
  const int next = request + (request < blocks() ? 1 : 2);
  return next < 3 * blocks() ? std::optional(next) : std::nullopt;
}

void HookDriver::bring(int request) {
  const int block = block_of(request);
  const int next = block_of(predict_next(request).value_or(request));
  drop_arrivals({block, next});
  Arrival& arrival = begin_arrival(block);
  if (!std::exchange(arrival.is_complete, true)) {
    for (const int unit : store_.layout().blocks[block].units) {
      if (arrival.wholes.contains(unit)) {
        submit(store_.schedules().finish_acquiring(place_of(plan::Space::kWholeWeights, unit)));
      } else {
        in_use_.insert(unit);
        submit({{plan::Action::kForward, plan::Queue::kCompute, {shard_of(unit)}, {}, unit}});
      }
    }
  }
  begin_arrival(next);
}

HookDriver::Arrival& HookDriver::begin_arrival(int block) {
  const auto [arrival, is_new] = arrivals_.try_emplace(block);
  for (const int unit : store_.layout().blocks[block].units) {
    if (!is_new || store_.plan().computes_in_place(unit)) continue;
    const plan::Place place = place_of(plan::Space::kWholeWeights, unit);
    const at::TensorOptions options(kernels::scalar_type(place.dtype));
    const at::Tensor whole = at::empty({place.elements}, options.device(store_.device()));
    arrival->second.wholes[unit] = whole;
    store_.storage().lend(place, kernels::buffer_of(whole));
    submit(store_.schedules().begin_acquiring(place, uses_shadow_));
  }
  return arrival->second;
}

// One that was never used may still be arriving.
void HookDriver::drop_arrivals(std::initializer_list<int> but_for) {
  std::erase_if(arrivals_, [&](const auto& entry) {
    if (std::ranges::count(but_for, entry.first) > 0) return false;
    for (const auto& [unit, whole] : entry.second.wholes) {
      const plan::Place place = place_of(plan::Space::kWholeWeights, unit);
      submit({{plan::Action::kDrop, plan::Queue::kCompute, {}, {place}, unit}});
    }
    return true;
  });
}

// Gradients

at::Tensor HookDriver::whole_gradient(int unit) {
  at::Tensor& whole = gradients_.at(unit).whole;
  if (!whole.defined()) {
    whole = at::zeros({place_of(plan::Space::kWholeGradient, unit).elements},
                      at::TensorOptions(at::kFloat).device(store_.device()));
  }
  return whole;
}

void HookDriver::add_gradient(plan::ParameterId id, const at::Tensor& part, double factor) {
  const c10::NoGradGuard no_grad;
  const plan::Parameter& parameter = store_.layout().at(id);
  whole_gradient(id.unit)
      .narrow(0, parameter.offset, parameter.elements())
      .view(parameter.shape)
      .add_(part, factor);
  gradients_[id.unit].marks[id.index] = 1;
}

// Serving another rank may have taken it already. Gradients add up, so any part may go at any time.
void HookDriver::hand_in(int unit) {
  if (!gradients_.at(unit).whole.defined()) return;
  rendezvous_.request(id_, request_for(block_of_unit_[unit], Direction::kBackward) + 1);
}

void HookDriver::reduce(int unit) {
  drop_leaving();
  leaving_ = {unit, whole_gradient(unit)};
  Gradient& gradient = gradients_[unit];
  gradient.whole.reset();
  const plan::Place place = place_of(plan::Space::kWholeGradient, unit);
  store_.storage().lend(place, kernels::buffer_of(leaving_->second));
  submit(store_.schedules().hand_in(place, /*is_first=*/!std::exchange(gradient.is_stored, true)));
}

void HookDriver::drop_leaving() {
  if (!leaving_) return;
  const plan::Place place = place_of(plan::Space::kWholeGradient, leaving_->first);
  submit({{plan::Action::kDrop, plan::Queue::kCompute, {}, {place}, place.unit}});
  leaving_.reset();
}

void HookDriver::forget_gradients() {
  for (size_t unit = 0; unit < gradients_.size(); ++unit) {
    gradients_[unit] = {.marks =
                            std::vector<double>(store_.layout().units[unit].parameters.size())};
  }
}

// Steps

void HookDriver::meet(const std::string& place) {
  rendezvous_.meet(place);
  drop_arrivals({});
  drop_leaving();
  if (last_two_.second >= 0) successors_[last_two_].reset();
  last_two_ = {-1, -1};

  // What changes the weights next must wait for the model's last use of them.
  plan::Operation last_use{plan::Action::kForward};
  for (const int unit : std::exchange(in_use_, {})) last_use.reads.push_back(shard_of(unit));
  submit({last_use});
}

void HookDriver::use_shadow_weights(bool shadow) {
  meet("a change of weights");
  uses_shadow_ = shadow;
}

void HookDriver::discard_gradients() {
  rendezvous_.meet("zero_grad()");
  forget_gradients();
}

UpdatedRanges HookDriver::ranges_of(std::span<const Group> groups) const {
  UpdatedRanges ranges(gradients_.size());
  for (const Group& group : groups) {
    std::vector<plan::ParameterId> ids = group.parameters;
    std::ranges::sort(ids, {}, [&](plan::ParameterId id) {
      return std::pair(id.unit, store_.layout().at(id).offset);
    });
    int last_unit = -1;
    for (const plan::ParameterId id : ids) {
      if (gradients_[id.unit].marks[id.index] == 0) continue;
      const plan::Parameter& parameter = store_.layout().at(id);
      const auto missed = missed_updates_.find(parameter.tensors[0].name);
      const int64_t earlier =
          store_.updates() - (missed != missed_updates_.end() ? missed->second : 0);
      const int64_t end = parameter.offset + round_up(parameter.elements(), plan::kAlignment);
      const UpdatedRange range{parameter.offset,
                               end,
                               group.decays_all || parameter.decays() ? end : parameter.offset,
                               {group.config, earlier + 1, group.config.lr}};
      std::vector<UpdatedRange>& own = ranges[id.unit];
      if (std::exchange(last_unit, id.unit) != id.unit || !can_merge(own.back(), range)) {
        own.push_back(range);
        continue;
      }
      if (range.decayed == end) own.back().decayed = end;
      own.back().end = end;
    }
  }
  return ranges;
}

StepResult HookDriver::step(std::span<const Group> groups, StepSettings settings) {
  const std::vector<int> trained = store_.layout().trained_units();
  for (const int unit : trained) hand_in(unit);  // of a backward pass that was cut short
  meet("optimizer.step()");

  std::vector<double> marks;
  for (const int unit : trained)
    std::ranges::copy(gradients_[unit].marks, std::back_inserter(marks));
  rendezvous_.world().all_reduce(marks, Reduction::kMax);
  auto next = marks.begin();
  for (const int unit : trained) {
    for (double& mark : gradients_[unit].marks) mark = *next++;
    if (!gradients_[unit].is_stored) submit(store_.schedules().hand_in_nothing(unit));
  }

  settings.ranges = ranges_of(groups);
  settings.apply = settings.apply && std::ranges::count(marks, 1) > 0;
  const kernels::ComputeScope scope = store_.compute_scope();
  store_.begin_step(std::move(settings));
  const StepResult result = store_.finish_step();
  undrained_operations_ = 0;
  for (const int unit : result.applied ? trained : std::vector<int>()) {
    for (int index = 0; index < std::ssize(gradients_[unit].marks); ++index) {
      if (gradients_[unit].marks[index] == 0)
        ++missed_updates_[store_.layout().at({unit, index}).tensors[0].name];
    }
  }
  forget_gradients();
  return result;
}

}  // namespace sluice::engine
