#include "experts.h"

#include <algorithm>
#include <numeric>

#include "check.h"
#include "neurons.h"
#include "products.h"

namespace moejax {
namespace {

// Gathers choices into one term for each expert and action, ordered by expert id. `stack_of` gives
// an action's weights, or null to leave it out; `operand_of` gives a choice's operand.
template <typename StackOf, typename OperandOf>
std::span<const Term> gather(Workspace& workspace, const Choices& choices, StackOf stack_of,
                             OperandOf operand_of) {
  const int experts = choices.locations.size();
  // Actions that share weights share a term, so that those weights are read once.
  const bool apart = stack_of(kBase) != stack_of(kRefine);
  const auto key_of = [&](int choice) {
    const int action = choices.actions[choice], expert = choices.experts[choice];
    check(action >= kSkip && action <= kRefine, "a gate returned an unknown action");
    if (action == kSkip || !stack_of(action)) return -1;
    check(expert >= 0 && expert < experts, "an expert id is out of range");
    return 2 * expert + (apart && action == kRefine);
  };
  const auto cursors = workspace.allocate<int>(2 * experts + 1);
  std::ranges::fill(cursors, 0);
  for (int choice = 0; choice < choices.count(); ++choice) {
    if (const int key = key_of(choice); key >= 0) ++cursors[key + 1];
  }
  std::partial_sum(cursors.begin(), cursors.end(), cursors.begin());

  const auto operands = workspace.allocate<Operand>(cursors.back());
  const auto terms = workspace.allocate<Term>(2 * experts);
  int term_count = 0;
  for (int key = 0; key < 2 * experts; ++key) {
    if (cursors[key] == cursors[key + 1]) continue;
    const Stack* stack = stack_of(key % 2 ? kRefine : kBase);
    terms[term_count++] = {stack, stack->matrix(choices.locations[key / 2]),
                           operands.subspan(cursors[key], cursors[key + 1] - cursors[key])};
  }
  for (int choice = 0; choice < choices.count(); ++choice) {
    if (const int key = key_of(choice); key >= 0) operands[cursors[key]++] = operand_of(choice);
  }
  return terms.first(term_count);
}

// Only of the tokens that have a choice whose action is `wanted`.
template <typename Wanted>
std::span<const Activations> quantize(Workspace& workspace, const Layout& shape, Wanted wanted,
                                      const Choices& choices, const float* inputs) {
  const auto activations = workspace.allocate<Activations>(size_t(choices.tokens) * shape.groups);
  workspace.for_each(choices.tokens, shape.columns, [&](int64_t token) {
    const std::span own(choices.actions + token * choices.per_token, choices.per_token);
    if (std::ranges::none_of(own, [&](int action) { return action != kSkip && wanted(action); }))
      return;
    workspace.kernels.quantize(inputs + token * shape.columns, shape.columns,
                               &activations[token * shape.groups]);
  });
  return activations;
}

// Multiplies each token by gate and up of its choices, for the actions that `stack_of` has.
template <typename StackOf>
void project(Workspace& workspace, const Stack& shape, StackOf stack_of, const Choices& choices,
             const float* inputs, float* gate_up, Outputs outputs) {
  const auto activations = quantize(workspace, shape, stack_of, choices, inputs);
  const auto operand_of = [&](int64_t choice) {
    return Operand{&activations[choice / choices.per_token * shape.groups],
                   gate_up + choice * shape.rows, 1.0f};
  };
  multiply(workspace, gather(workspace, choices, stack_of, operand_of), outputs);
}

// Refines from records, and returns the choices that are left for low down.
Choices refine_by_neuron(Workspace& workspace, const FinishingWeights& weights, Choices choices,
                         const float* mixing, const float* inputs, float* gate_up, float* outputs) {
  const Records& records = *weights.records;
  check(records.neurons == weights.down_low.columns &&
            records.column.columns == weights.down_low.rows,
        "low and high down differ in shape");
  workspace.stopwatch.begin("residual gate and up");
  const auto rounded = quantize(
      workspace, records.residual, [](int action) { return action == kRefine; }, choices, inputs);
  const auto has_rest = workspace.allocate<bool>(choices.count());
  refine_neurons(workspace, records, weights.activation, choices, mixing, rounded.data(), gate_up,
                 outputs, has_rest.data());
  const auto actions = workspace.allocate<int8_t>(choices.count());
  for (int i = 0; i < choices.count(); ++i) {
    const bool here = has_rest[i] && !(choices.rest_elsewhere && choices.rest_elsewhere[i]);
    actions[i] = choices.actions[i] != kRefine ? choices.actions[i] : int8_t(here ? kBase : kSkip);
  }
  choices.actions = actions.data();
  return choices;
}

}  // namespace

void project_base(Workspace& workspace, const Stack& base, const Choices& choices,
                  const float* inputs, float* gate_up, Outputs outputs) {
  workspace.stopwatch.begin("base gate and up");
  project(workspace, base, [&](int) { return &base; }, choices, inputs, gate_up, outputs);
}

void base_gate_up(Workspace& workspace, const Stack& base, const Choices& choices,
                  const float* inputs, float* gate_up, Nonlinearity activation, float* norms) {
  check(!norms || base.rows % 2 == 0, "gate and up must have the same number of rows");
  project_base(workspace, base, choices, inputs, gate_up);
  for (int64_t choice = 0; choice < choices.count(); ++choice) {
    if (choices.actions[choice] == kSkip) std::fill_n(gate_up + choice * base.rows, base.rows, 0.f);
  }
  if (!norms) return;
  workspace.stopwatch.begin("activation norms");
  workspace.for_each(choices.count(), base.rows, [&](int64_t choice) {
    norms[choice] = workspace.kernels.activate(activation, gate_up + choice * base.rows,
                                               base.rows / 2, nullptr);
  });
}

void finish_experts(Workspace& workspace, const FinishingWeights& weights, Choices choices,
                    const float* mixing, const float* inputs, float* gate_up, float* outputs) {
  const Stack& low = weights.down_low;
  check(weights.records || !choices.neurons, "these experts cannot be refined by neuron");
  std::fill_n(outputs, size_t(choices.tokens) * low.rows, 0.0f);
  if (weights.records) {
    choices = refine_by_neuron(workspace, weights, choices, mixing, inputs, gate_up, outputs);
  }
  const Stack& high = weights.down_high ? *weights.down_high : low;
  check(high.rows == low.rows && high.columns == low.columns, "low and high down differ in shape");
  if (const Stack* residual = weights.residual) {
    check(residual->rows == 2 * low.columns && residual->columns == low.rows,
          "the residual and down differ in shape");
    workspace.stopwatch.begin("residual gate and up");
    project(
        workspace, *residual, [&](int action) { return action == kRefine ? residual : nullptr; },
        choices, inputs, gate_up, Outputs::kAdd);
  }

  workspace.stopwatch.begin("SwiGLU");
  Activations* hidden =
      workspace.allocate<Activations>(size_t(choices.count()) * low.groups).data();
  workspace.for_each(choices.count(), 4 * low.columns, [&](int64_t choice) {
    if (choices.actions[choice] == kSkip) return;
    workspace.kernels.activate(weights.activation, gate_up + choice * 2 * low.columns, low.columns,
                               hidden + choice * low.groups);
  });

  workspace.stopwatch.begin(weights.records ? "low down" : "down, low and high");
  const auto stack_of = [&](int action) { return action == kRefine ? &high : &low; };
  const auto operand_of = [&](int64_t choice) {
    return Operand{hidden + choice * low.groups, outputs + choice / choices.per_token * low.rows,
                   mixing[choice]};
  };
  multiply(workspace, gather(workspace, choices, stack_of, operand_of), Outputs::kMix);
}

}  // namespace moejax
