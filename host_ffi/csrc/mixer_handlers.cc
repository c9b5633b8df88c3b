// The XLA FFI handlers of the cpu backend that update a mixer's state in place.
#include <cstring>

#include "attention.h"
#include "handlers.h"
#include "indexer.h"
#include "recurrence.h"

namespace moejax {
namespace {

using Pages = ffi::Buffer<ffi::U16, 6>;
using State = Floats<5>;

Paging paging(const Pages& cache, const Pages& updated, const Ints<2>& table, const Ints<0>& layer,
              const Ints<1>& sequences, const Ints<1>& positions, int heads, int planes,
              int words) {
  const int tokens = size(sequences, 0), pages = size(cache, 2), rows = size(cache, 4);
  check(shaped(updated, {size(cache, 0), heads, pages, planes, rows, words}) == cache.typed_data(),
        "the cache must be updated in place");
  return {tokens,
          sequences.typed_data(),
          shaped(positions, {tokens}),
          table.typed_data(),
          size(table, 0),
          size(table, 1),
          at_layer(updated, layer),
          pages,
          rows};
}

void Attend(Workspace& workspace, Pages cache, Ints<2> table, Ints<0> layer, Ints<1> sequences,
            Ints<1> positions, Floats<3> qkv, Floats<3> rotary, Ints<2> chosen, Out<Pages> updated,
            Out<Floats<3>> outputs, Out<Floats<2>> logs, float scale, int32_t window, bool sparse,
            bool bytes) {
  const int tokens = size(sequences, 0), head_dim = size(qkv, 2), half = size(rotary, 2);
  const int kv_heads = size(cache, 1), planes = size(cache, 3) == 1 ? 1 : 2;
  const int heads = size(qkv, 1) - planes * kv_heads;
  const int words = entry_words(round_up(head_dim, bytes ? kScaled : 16), bytes);
  attend(workspace,
         {paging(cache, *updated, table, layer, sequences, positions, kv_heads, planes, words),
          heads, kv_heads, head_dim, 2 * half, planes == 1, window, scale,
          shaped(qkv, {tokens, size(qkv, 1), head_dim}), shaped(rotary, {tokens, 2, half}),
          shaped(*outputs, {tokens, heads, head_dim - (planes == 1) * 2 * half}),
          shaped(*logs, {tokens, heads}), sparse ? size(chosen, 1) : -1,
          shaped(chosen, {tokens, size(chosen, 1)}), bytes});
}

void Choose(Workspace& workspace, Pages cache, Ints<2> table, Ints<0> layer, Ints<1> sequences,
            Ints<1> positions, Floats<2> keys, Floats<3> queries, Floats<2> weights,
            Out<Pages> updated, Out<Ints<2>> chosen) {
  const int tokens = size(sequences, 0), heads = size(queries, 1), head_dim = size(queries, 2);
  const int count = size(*chosen, 1);
  choose(workspace,
         {paging(cache, *updated, table, layer, sequences, positions, 1, 1, round_up(head_dim, 16)),
          heads, head_dim, count, shaped(keys, {tokens, head_dim}),
          shaped(queries, {tokens, heads, head_dim}), shaped(weights, {tokens, heads}),
          shaped(*chosen, {tokens, count})});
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
               Ints<1> positions, Floats<2> qkv, Floats<3> decays, Floats<2> rates,
               Out<State> updated, Out<Floats<3>> outputs) {
  const Recurrence job =
      recurrence(state, *updated, table, layer, sequences, positions, size(*outputs, 2));
  const int64_t values = int64_t{job.heads} * job.columns;
  const int key_heads = (size(qkv, 1) - values) / (2 * job.rows);
  delta_rule(workspace, job, key_heads,
             shaped(qkv, {job.tokens, 2 * key_heads * job.rows + values}),
             shaped(decays, {job.tokens, job.heads, size(decays, 2)}), size(decays, 2),
             shaped(rates, {job.tokens, job.heads}),
             shaped(*outputs, {job.tokens, job.heads, job.columns}));
}

void Pool(Workspace& workspace, State state, Ints<2> table, Ints<0> layer, Ints<1> sequences,
          Ints<1> positions, Floats<2> values, Floats<2> logits, Out<State> updated,
          Out<Floats<2>> outputs, int32_t block, bool overlap) {
  const int channels = size(values, 1);
  const Recurrence job = recurrence(state, *updated, table, layer, sequences, positions, channels);
  pool(workspace, job, block, overlap, shaped(values, {job.tokens, channels}),
       shaped(logits, {job.tokens, channels}),
       shaped(*outputs, {job.tokens, overlap ? channels / 2 : channels}));
}

void CopyEntries(Workspace& workspace, ffi::AnyBuffer state, Ints<1> sources, Ints<1> targets,
                 Ints<0> used, Out<ffi::AnyBuffer> updated) {
  check(updated->untyped_data() == state.untyped_data(), "the state must be updated in place");
  check(state.dimensions().size() > 3 && state.size_bytes() > 0, "a state has no entries");
  const int count = *used.typed_data(), entries = size(state, 2);
  check(count >= 0 && count <= size(sources, 0), "there are not so many entries to copy");
  const int32_t *from = sources.typed_data(), *to = shaped(targets, {size(sources, 0)});
  for (int n = 0; n < count; ++n) {
    check(std::min(from[n], to[n]) >= 0 && std::max(from[n], to[n]) < entries,
          "an entry to copy is outside the cache");
  }
  const int heads = size(state, 0) * size(state, 1);
  const size_t bytes = state.size_bytes() / heads / entries;
  workspace.for_each(count ? heads : 0, count * bytes / sizeof(float), [&](int head) {
    auto* own = static_cast<std::byte*>(state.untyped_data()) + head * bytes * entries;
    for (int n = 0; n < count; ++n) std::memmove(own + to[n] * bytes, own + from[n] * bytes, bytes);
  });
}

}  // namespace
}  // namespace moejax

MOEJAX_HANDLER(moejax_attend, make_handler(Attend, {"scale", "window", "sparse", "bytes"}))
MOEJAX_HANDLER(moejax_convolve, make_handler(Convolve))
MOEJAX_HANDLER(moejax_delta_rule, make_handler(DeltaRule))
MOEJAX_HANDLER(moejax_choose, make_handler(Choose))
MOEJAX_HANDLER(moejax_copy_entries, make_handler(CopyEntries))
MOEJAX_HANDLER(moejax_pool, make_handler(Pool, {"block", "overlap"}))
