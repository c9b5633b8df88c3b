// The XLA FFI handlers of the cpu backend that keep no state.
#include "handlers.h"

#include <cmath>
#include <numeric>

#include "calibration.h"
#include "dense.h"
#include "experts.h"
#include "mapping.h"
#include "neurons.h"
#include "streams.h"
#include "table.h"

namespace moejax {
namespace {

using Bytes = ffi::Buffer<ffi::U8, 3>;
using Actions = ffi::Buffer<ffi::S8, 2>;
using Constants = ffi::Span<const float>;
using Description = ffi::Span<const int32_t>;

Stack stack_of(Description format, std::span<const uint8_t> bytes) {
  return Stack({format.begin(), format.size()}, bytes);
}

MappedStack mapped(Description format, const Ints<1>& handle) {
  return {{format.begin(), format.size()}, *shaped(handle, {1})};
}

Choices choices_of(const Ints<2>& locations, const Ints<0>& layer, const Ints<2>& experts,
                   const Actions& actions) {
  const int tokens = size(experts, 0), per_token = size(experts, 1);
  check(experts.element_count() < 1 << 30, "too many choices of experts in one call");
  return {tokens, per_token, experts.typed_data(), shaped(actions, {tokens, per_token}),
          std::span(at_layer(locations, layer), size(locations, 1))};
}

Nonlinearity nonlinearity(Constants constants) {
  check(constants.size() == 4, "an activation has four constants");
  return {constants[0], constants[1], constants[2], constants[3]};
}

void Zeros(Workspace&, Out<ffi::AnyBuffer> outputs) {
  zero_lazily({static_cast<uint8_t*>(outputs->untyped_data()), outputs->size_bytes()});
}

void Embed(Workspace& workspace, Bytes table, Ints<1> ids, Out<Floats<2>> outputs,
           Description format) {
  const Stack stack = stack_of(format, span(table));
  embed(workspace, stack, span(ids), shaped(*outputs, {size(ids, 0), stack.columns}));
}

void RmsNorm(Workspace& workspace, Floats<2> gains, Ints<0> layer, Floats<2> inputs,
             Out<Floats<2>> outputs, Out<Floats<1>> norms, float epsilon) {
  const int tokens = size(inputs, 0), width = size(gains, 1);
  rms_norm(workspace, std::span(at_layer(gains, layer), width), epsilon,
           shaped(inputs, {tokens, width}), tokens, shaped(*outputs, {tokens, width}),
           shaped(*norms, {tokens}));
}

void TurnLastNeighbours(Workspace& workspace, Floats<3> inputs, Floats<3> rotary,
                        Out<Floats<3>> outputs) {
  const int tokens = size(inputs, 0), heads = size(inputs, 1), width = size(inputs, 2);
  check(shaped(*outputs, {tokens, heads, width}) == inputs.typed_data(),
        "heads must be turned in place");
  turn_last_neighbours(workspace, shaped(rotary, {tokens, 2, size(rotary, 2)}), size(rotary, 2),
                       tokens, heads, width, inputs.typed_data());
}

void Linear(Workspace& workspace, Bytes weights, Ints<0> layer, Floats<3> inputs,
            Out<Floats<3>> outputs, Description format) {
  const Stack stack = stack_of(format, span(weights));
  const int tokens = size(inputs, 0), heads = size(inputs, 1);
  linear(workspace, stack, *layer.typed_data(), shaped(inputs, {tokens, heads, stack.columns}),
         tokens, heads, shaped(*outputs, {tokens, heads, stack.rows}));
}

// `base` and `rows` have one matrix each, and `offsets` is what the base lacks in every row.
void SplitLinear(Workspace& workspace, Bytes base, ffi::Buffer<ffi::U8, 2> rows, Floats<1> offsets,
                 Floats<2> inputs, ffi::Buffer<ffi::U8, 2> marks, Out<Floats<2>> outputs,
                 Description base_format, Description format, int32_t stride, int32_t rank) {
  const Stack stack = stack_of(base_format, span(base));
  const Layout whole({format.begin(), format.size()});
  const int tokens = size(inputs, 0);
  const int64_t row_size = round_up(row_bytes(whole.groups, whole.half_bits), 64);
  split_linear(workspace,
               {stack, whole, shaped(rows, {stack.rows, row_size}), row_size, stride, rank},
               shaped(offsets, {tokens}), shaped(inputs, {tokens, stack.columns}),
               shaped(marks, {tokens, stack.rows}), tokens, shaped(*outputs, {tokens, stack.rows}));
}

void FloatLinear(Workspace& workspace, Floats<3> weights, Ints<0> layer, Floats<2> inputs,
                 Out<Floats<2>> outputs) {
  const int tokens = size(inputs, 0), rows = size(weights, 1), columns = size(weights, 2);
  float_linear(workspace, at_layer(weights, layer), rows, columns,
               shaped(inputs, {tokens, columns}), tokens, shaped(*outputs, {tokens, rows}));
}

void CoarseProduct(Workspace& workspace, Floats<2> left, Floats<2> right, Out<Floats<2>> outputs) {
  const int rows = size(left, 0), columns = size(right, 0), width = size(left, 1);
  coarse_product(workspace, left.typed_data(), rows, shaped(right, {columns, width}), columns,
                 width, shaped(*outputs, {rows, columns}));
}

// A matrix of one part has that twice.
void PairGroups(Workspace& workspace, ffi::Buffer<ffi::U8, 2> first, ffi::Buffer<ffi::U8, 2> last,
                Floats<2> weights, Floats<2> moments, Out<Floats<4>> products,
                Description first_format, Description last_format, int32_t parts) {
  const Stack a = stack_of(first_format, span(first)), b = stack_of(last_format, span(last));
  check(a.rows == b.rows && a.groups == b.groups, "a matrix's parts differ in shape");
  check(parts == 1 || parts == 2, "a matrix has one or two parts");
  const int64_t columns = int64_t{a.groups} * kGroup, count = parts * a.groups + 1;
  pair_groups(workspace,
              {parts,
               a.groups,
               {&a.format, &b.format},
               {a.matrix(0), b.matrix(0)},
               shaped(weights, {a.tiles() * kTileRows, columns}),
               shaped(moments, {columns, columns}),
               shaped(*products, {a.tiles(), count, count, kTileRows})},
              a.tiles());
}

void LookUp(Workspace& workspace, Ints<1> handle, Ints<2> rows, Out<Floats<3>> outputs) {
  const int columns = size(*outputs, 2);
  look_up(workspace, *find_mapping(*shaped(handle, {1})), columns, span(rows),
          shaped(*outputs, {size(rows, 0), size(rows, 1), columns}));
}

void StreamWeights(Workspace& workspace, Floats<2> logits, Out<Floats<2>> weights, int32_t rounds,
                   float epsilon) {
  const int tokens = size(logits, 0), streams = std::sqrt(size(logits, 1) + 1) - 1;
  const auto shape = {int64_t{tokens}, int64_t{streams} * (streams + 2)};
  stream_weights(workspace, {tokens, streams, rounds, epsilon, shaped(logits, shape),
                             shaped(*weights, shape)});
}

// `norms` has no columns unless the gate wants them.
void BaseGateUp(Workspace& workspace, Ints<1> handle, Ints<2> locations, Ints<0> layer,
                Ints<2> experts, Actions actions, Floats<2> inputs, Out<Floats<3>> gate_up,
                Out<Floats<2>> norms, Description format, Constants activation) {
  const MappedStack base = mapped(format, handle);
  const Choices choices = choices_of(locations, layer, experts, actions);
  const int tokens = choices.tokens, per_token = choices.per_token;
  base_gate_up(workspace, base.stack, choices, shaped(inputs, {tokens, base.stack.columns}),
               shaped(*gate_up, {tokens, per_token, base.stack.rows}), nonlinearity(activation),
               norms->element_count() ? shaped(*norms, {tokens, per_token}) : nullptr);
}

// Each choice's input times one matrix of a stack that XLA holds, or zeros if that is negative.
void Multiply(Workspace& workspace, ffi::Buffer<ffi::U32, 3> weights, Ints<2> matrices,
              Floats<2> inputs, Out<Floats<3>> outputs, Description format) {
  const Stack stack = stack_of(
      format, {reinterpret_cast<const uint8_t*>(weights.typed_data()), weights.size_bytes()});
  const int tokens = size(matrices, 0), per_token = size(matrices, 1);
  check(matrices.element_count() < 1 << 30, "too many choices of experts in one call");
  const auto locations = workspace.allocate<int32_t>(size(weights, 0));
  const auto actions = workspace.allocate<int8_t>(matrices.element_count());
  std::iota(locations.begin(), locations.end(), 0);
  std::ranges::transform(span(matrices), actions.begin(),
                         [](int index) { return index < 0 ? kSkip : kBase; });
  base_gate_up(workspace, stack,
               {tokens, per_token, matrices.typed_data(), actions.data(), locations},
               shaped(inputs, {tokens, stack.columns}),
               shaped(*outputs, {tokens, per_token, stack.rows}), {}, nullptr);
}

void ChooseNeurons(Workspace& workspace, ffi::Buffer<ffi::U16, 4> factors, Ints<0> layer,
                   Ints<2> experts, Floats<2> inputs, Floats<3> gate_up, Floats<2> bounds,
                   Out<ffi::Buffer<ffi::PRED, 3>> marks, Out<Ints<2>> counts,
                   Constants activation) {
  const int tokens = size(experts, 0), per_token = size(experts, 1);
  const int width = size(inputs, 1), inner = size(factors, 3);
  check(size(factors, 2) == 3 && experts.element_count() < 1 << 30, "an array has the wrong shape");
  choose_neurons(
      workspace,
      {tokens, per_token, size(factors, 1), width, inner, nonlinearity(activation),
       at_layer(factors, layer), experts.typed_data(), shaped(inputs, {tokens, width}),
       shaped(gate_up, {tokens, per_token, 2 * inner}), shaped(bounds, {tokens, per_token}),
       shaped(*marks, {tokens, per_token, inner}), shaped(*counts, {tokens, per_token})});
}

// The residual's and high down's formats are empty if the experts are not split, and `neurons` is
// empty if refined choices are refined whole.
void FinishExperts(Workspace& workspace, Floats<3> gate_up, Ints<1> low_handle,
                   Ints<1> residual_handle, Ints<1> high_handle, Ints<2> locations, Ints<0> layer,
                   Ints<2> experts, Actions actions, ffi::Buffer<ffi::PRED, 3> neurons,
                   Floats<2> mixing, Floats<2> inputs, Out<Floats<3>> refined_gate_up,
                   Out<Floats<2>> outputs, Description low_format, Description residual_format,
                   Description high_format, bool by_neuron, Constants activation) {
  const auto source = [](Description format, const Ints<1>& handle) {
    return MappedFinishing::Source{{format.begin(), format.size()},
                                   format.size() ? *shaped(handle, {1}) : 0};
  };
  const MappedFinishing pool(source(low_format, low_handle),
                             source(residual_format, residual_handle),
                             source(high_format, high_handle), by_neuron, nonlinearity(activation));
  const FinishingWeights weights = pool.weights();
  Choices choices = choices_of(locations, layer, experts, actions);
  const int tokens = choices.tokens, per_token = choices.per_token;
  const int width = weights.down_low.rows, inner = weights.down_low.columns;
  if (neurons.element_count()) choices.neurons = shaped(neurons, {tokens, per_token, inner});
  check(shaped(*refined_gate_up, {tokens, per_token, 2 * inner}) == gate_up.typed_data(),
        "gate and up must be refined in place");
  finish_experts(workspace, weights, choices, shaped(mixing, {tokens, per_token}),
                 shaped(inputs, {tokens, width}), gate_up.typed_data(),
                 shaped(*outputs, {tokens, width}));
}

}  // namespace
}  // namespace moejax

MOEJAX_HANDLER(moejax_zeros, make_handler(Zeros))
MOEJAX_HANDLER(moejax_embed, make_handler(Embed, {"format"}))
MOEJAX_HANDLER(moejax_rms_norm, make_handler(RmsNorm, {"epsilon"}))
MOEJAX_HANDLER(moejax_turn_last_neighbours, make_handler(TurnLastNeighbours))
MOEJAX_HANDLER(moejax_linear, make_handler(Linear, {"format"}))
MOEJAX_HANDLER(moejax_split_linear,
               make_handler(SplitLinear, {"base_format", "format", "stride", "rank"}))
MOEJAX_HANDLER(moejax_float_linear, make_handler(FloatLinear))
MOEJAX_HANDLER(moejax_coarse_product, make_handler(CoarseProduct))
MOEJAX_HANDLER(moejax_pair_groups,
               make_handler(PairGroups, {"first_format", "last_format", "parts"}))
MOEJAX_HANDLER(moejax_look_up, make_handler(LookUp))
MOEJAX_HANDLER(moejax_stream_weights, make_handler(StreamWeights, {"rounds", "epsilon"}))
MOEJAX_HANDLER(moejax_multiply, make_handler(Multiply, {"format"}))
MOEJAX_HANDLER(moejax_base_gate_up, make_handler(BaseGateUp, {"format", "activation"}))
MOEJAX_HANDLER(moejax_choose_neurons, make_handler(ChooseNeurons, {"activation"}))
MOEJAX_HANDLER(moejax_finish_experts,
               make_handler(FinishExperts, {"low_format", "residual_format", "high_format",
                                            "by_neuron", "activation"}))
