// The XLA FFI handlers of the cpu backend: each checks its buffers' shapes, then calls one
// operation.
#include <numeric>

#include "attention.h"
#include "binding.h"
#include "dense.h"
#include "experts.h"
#include "mapping.h"
#include "neurons.h"
#include "recurrence.h"

namespace moejax {
namespace {

using Bytes = ffi::Buffer<ffi::U8, 3>;
using Actions = ffi::Buffer<ffi::S8, 2>;
using Pages = ffi::Buffer<ffi::U16, 6>;
using State = Floats<5>;
using Constants = ffi::Span<const float>;
using Description = ffi::Span<const int32_t>;

template <typename Buffer>
auto* at_layer(const Buffer& stack, const Ints<0>& layer) {
  const int index = *layer.typed_data();
  check(index >= 0 && index < size(stack, 0), "a layer is out of range");
  return stack.typed_data() + stack.element_count() / size(stack, 0) * index;
}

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

void Linear(Workspace& workspace, Bytes weights, Ints<0> layer, Floats<3> inputs,
            Out<Floats<3>> outputs, Description format) {
  const Stack stack = stack_of(format, span(weights));
  const int tokens = size(inputs, 0), heads = size(inputs, 1);
  linear(workspace, stack, *layer.typed_data(), shaped(inputs, {tokens, heads, stack.columns}),
         tokens, heads, shaped(*outputs, {tokens, heads, stack.rows}));
}

// `base` and `rows` have one matrix each, and `offsets` is what the base lacks in every row.
void SplitLinear(Workspace& workspace, Bytes base, ffi::Buffer<ffi::U8, 2> rows, Floats<1> offsets,
                 Floats<2> inputs, Out<Floats<2>> outputs, Description base_format,
                 Description format, int32_t stride, int32_t rank) {
  const Stack stack = stack_of(base_format, span(base));
  const Layout whole({format.begin(), format.size()});
  const int tokens = size(inputs, 0);
  const int64_t row_size = round_up(row_bytes(whole.groups, whole.half_bits), 64);
  split_linear(workspace,
               {stack, whole, shaped(rows, {stack.rows, row_size}), row_size, stride, rank},
               shaped(offsets, {tokens}), shaped(inputs, {tokens, stack.columns}), tokens,
               shaped(*outputs, {tokens, stack.rows}));
}

void FloatLinear(Workspace& workspace, Floats<3> weights, Ints<0> layer, Floats<2> inputs,
                 Out<Floats<2>> outputs) {
  const int tokens = size(inputs, 0), rows = size(weights, 1), columns = size(weights, 2);
  float_linear(workspace, at_layer(weights, layer), rows, columns,
               shaped(inputs, {tokens, columns}), tokens, shaped(*outputs, {tokens, rows}));
}

void Attend(Workspace& workspace, Pages cache, Ints<2> page_table, Ints<0> layer, Ints<1> sequences,
            Ints<1> positions, Floats<3> qkv, Floats<3> rotary, Out<Pages> updated,
            Out<Floats<3>> outputs, float scale, int32_t window) {
  const int tokens = size(qkv, 0), head_dim = size(qkv, 2), half = size(rotary, 2);
  const int kv_heads = size(cache, 1), pages = size(cache, 2), planes = size(cache, 3) == 1 ? 1 : 2;
  check(shaped(*updated, {size(cache, 0), kv_heads, pages, planes, kPage,
                          round_up(head_dim, 16)}) == cache.typed_data(),
        "the cache must be updated in place");
  Attention job{
      .tokens = tokens,
      .heads = size(qkv, 1) - planes * kv_heads,
      .kv_heads = kv_heads,
      .head_dim = head_dim,
      .rotary_dim = 2 * half,
      .latent = planes == 1,
      .window = window,
      .scale = scale,
      .qkv = qkv.typed_data(),
      .rotary = shaped(rotary, {tokens, 2, half}),
      .sequences = shaped(sequences, {tokens}),
      .positions = shaped(positions, {tokens}),
      .page_table = page_table.typed_data(),
      .sequence_count = size(page_table, 0),
      .pages_per_sequence = size(page_table, 1),
      .cache = at_layer(*updated, layer),
      .pages = pages,
      .outputs = nullptr,
  };
  job.outputs = shaped(*outputs, {tokens, job.heads, job.value_dim()});
  attend(workspace, job);
}

Recurrence recurrence(const State& state, const State& updated, const Ints<2>& table,
                      const Ints<0>& layer, const Ints<1>& sequences, const Ints<1>& positions,
                      int columns) {
  const int tokens = size(sequences, 0);
  const int heads = size(state, 1), entries = size(state, 2), rows = size(state, 3);
  check(shaped(updated, {size(state, 0), heads, entries, rows, round_up(columns, kStrip)}) ==
            state.typed_data(),
        "the state must be updated in place");
  check(size(table, 1) == 1 && rows > 0, "a sequence has one state, which is not empty");
  check(int64_t{tokens} * heads * ceil_div(columns, kStrip) < 1 << 30, "too many tokens in a call");
  return {tokens,
          sequences.typed_data(),
          shaped(positions, {tokens}),
          span(table),
          at_layer(updated, layer),
          heads,
          entries,
          rows,
          columns};
}

void Convolve(Workspace& workspace, State state, Ints<2> table, Ints<0> layer, Ints<1> sequences,
              Ints<1> positions, Floats<2> inputs, Floats<2> taps, Out<State> updated,
              Out<Floats<2>> outputs) {
  const int channels = size(inputs, 1);
  const Recurrence job = recurrence(state, *updated, table, layer, sequences, positions, channels);
  convolve(workspace, job, shaped(taps, {job.rows + 1, channels}),
           shaped(inputs, {job.tokens, channels}), shaped(*outputs, {job.tokens, channels}));
}

void DeltaRule(Workspace& workspace, State state, Ints<2> table, Ints<0> layer, Ints<1> sequences,
               Ints<1> positions, Floats<2> qkv, Floats<2> decays, Floats<2> rates,
               Out<State> updated, Out<Floats<3>> outputs) {
  const Recurrence job =
      recurrence(state, *updated, table, layer, sequences, positions, size(*outputs, 2));
  const int64_t values = int64_t{job.heads} * job.columns;
  const int key_heads = (size(qkv, 1) - values) / (2 * job.rows);
  delta_rule(workspace, job, key_heads,
             shaped(qkv, {job.tokens, 2 * key_heads * job.rows + values}),
             shaped(decays, {job.tokens, job.heads}), shaped(rates, {job.tokens, job.heads}),
             shaped(*outputs, {job.tokens, job.heads, job.columns}));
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

// Makes a handler from an operation's signature. Each also takes `isa` and `threads`.
template <typename... Parameters>
ffi::Ffi* make_handler(void (*operation)(Workspace&, Parameters...), Names names = {}) {
  const auto function = [operation](std::string_view isa, int32_t threads, Parameters... rest) {
    return guarded([&] {
      Workspace workspace(isa, threads);
      operation(workspace, rest...);
    });
  };
  return Binder<Parameters...>::bind(
      ffi::Ffi::Bind().Attr<std::string_view>("isa").Attr<int32_t>("threads"), names.begin(),
      function, {});
}

}  // namespace
}  // namespace moejax

MOEJAX_HANDLER(moejax_embed, make_handler(Embed, {"format"}))
MOEJAX_HANDLER(moejax_rms_norm, make_handler(RmsNorm, {"epsilon"}))
MOEJAX_HANDLER(moejax_linear, make_handler(Linear, {"format"}))
MOEJAX_HANDLER(moejax_split_linear,
               make_handler(SplitLinear, {"base_format", "format", "stride", "rank"}))
MOEJAX_HANDLER(moejax_float_linear, make_handler(FloatLinear))
MOEJAX_HANDLER(moejax_attend, make_handler(Attend, {"scale", "window"}))
MOEJAX_HANDLER(moejax_convolve, make_handler(Convolve))
MOEJAX_HANDLER(moejax_delta_rule, make_handler(DeltaRule))
MOEJAX_HANDLER(moejax_multiply, make_handler(Multiply, {"format"}))
MOEJAX_HANDLER(moejax_base_gate_up, make_handler(BaseGateUp, {"format", "activation"}))
MOEJAX_HANDLER(moejax_choose_neurons, make_handler(ChooseNeurons, {"activation"}))
MOEJAX_HANDLER(moejax_finish_experts,
               make_handler(FinishExperts, {"low_format", "residual_format", "high_format",
                                            "by_neuron", "activation"}))
