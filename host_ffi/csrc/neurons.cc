#include "neurons.h"

#include <algorithm>
#include <numeric>

#include "check.h"
#include "gathering.h"

namespace moejax {
namespace {

// An expert's neurons are cut into runs, and a choice's neurons in one run into blocks. Neither
// depends on anything but that choice, so no batch, thread or NUMA node can change a sum.
constexpr int kPieceNeurons = kGatheredTiles * kTileRows / 2, kSharedPieceNeurons = 64;
// Records are unpacked once for all tokens when, on average, so many pick each.
constexpr int kLeastSharing = 2;
// Up to so many floats, each block has outputs of its own, so that threads can divide the blocks.
constexpr int64_t kMostApart = 1 << 20;

// Up to kColumnBlock neurons of one expert, and the choices that refine exactly those, by token.
struct Block {
  Picked picked;
  int place;  // Of its activations, in a choice's row of them.
  std::span<const int32_t> choices;
  std::span<Weighing> operands;
  bool shared = false;  // Whether its rows are multiplied with those of the run's other blocks.
  int in_line = 0;      // The records that are read before its own.
};

// One run of one expert, with the blocks of choices that refine part of it, and of all the others.
struct Run {
  Picked all;
  std::span<Block> partial, whole;

  bool is_shared_by(std::span<const Block> blocks) const {
    int64_t picks = 0;
    for (const Block& block : blocks) picks += block.picked.count;
    return picks >= kLeastSharing * all.count;
  }
};

// The entries of a rising list that are from `first` up to `end`.
Picked within(const Picked& picked, int first, int end) {
  const std::span indices(picked.indices, picked.count);
  const int start = std::ranges::lower_bound(indices, first) - indices.begin();
  return part_of(picked, start, std::ranges::lower_bound(indices, end) - indices.begin() - start);
}

Picked moved(Picked picked, int64_t bytes) {
  picked.base += bytes;
  return picked;
}

class Refinement {
 public:
  Refinement(Workspace& workspace, const Records& records, const Choices& choices)
      : workspace_(workspace),
        records_(records),
        choices_(choices),
        width_(records.neurons),
        run_count_(ceil_div(width_, kRun)),
        counts_(workspace.allocate<int32_t>(size_t(choices.count()) * run_count_)),
        lists_(workspace.allocate<int32_t>(choices.neurons ? size_t(choices.count()) * width_ : 0)),
        every_(workspace.allocate<int32_t>(width_)),
        hidden_(workspace.allocate<float>(size_t(choices.count()) * width_)) {
    std::iota(every_.begin(), every_.end(), 0);
  }

  void list_neurons(bool* has_rest) {
    workspace_.for_each(choices_.count(), width_, [&](int64_t choice) {
      int total = 0;
      for (int run = 0; run < run_count_; ++run) {
        const int64_t first = choice * width_ + run * kRun;
        const int size = choices_.actions[choice] == kRefine ? run_size(run) : 0;
        const int count = choices_.neurons
                              ? workspace_.kernels.list_marked(choices_.neurons + first, size,
                                                               run * kRun, &lists_[first])
                              : size;
        total += counts_[choice * run_count_ + run] = count;
      }
      has_rest[choice] = total < width_;
    });
  }

  // In the order of experts and then of neurons, which is the order of every token's sum.
  bool form_blocks() {
    const auto refined = workspace_.allocate<int32_t>(choices_.count());
    int count = 0, most_blocks = 0;
    for (int choice = 0; choice < choices_.count(); ++choice) {
      if (choices_.actions[choice] != kRefine) continue;
      check(size_t(choices_.experts[choice]) < choices_.locations.size(),
            "an expert id is out of range");
      refined[count++] = choice;
      for (int run = 0; run < run_count_; ++run)
        most_blocks += ceil_div(count_of(choice, run), kColumnBlock);
    }
    const auto expert_of = [&](int choice) { return choices_.experts[choice]; };
    std::ranges::sort(refined.first(count), {}, [&](int c) { return std::pair(expert_of(c), c); });
    blocks_ = workspace_.allocate<Block>(most_blocks).first(0);
    operands_ = workspace_.allocate<Weighing>(most_blocks).first(0);
    runs_ = workspace_.allocate<Run>(most_blocks).first(0);
    int32_t* members = workspace_.allocate<int32_t>(size_t(count) * run_count_).data();

    for (int first = 0, end = 0; first < count; first = end) {
      while (end < count && expert_of(refined[end]) == expert_of(refined[first])) ++end;
      const uint8_t* expert = records_.expert(choices_.locations[expert_of(refined[first])]);
      for (int run = 0; run < run_count_; ++run) {
        const std::span own = refined.subspan(first, end - first);
        int32_t* const whole = members;
        const size_t start = blocks_.size();
        for (const int32_t& choice : own) {
          if (count_of(choice, run) == run_size(run)) {
            *members++ = choice;
          } else if (count_of(choice, run) > 0) {
            const int32_t* list = &lists_[int64_t{choice} * width_ + run * kRun];
            add_blocks({expert, records_.record_bytes, list, count_of(choice, run)}, run,
                       {&choice, 1});
          }
        }
        const Picked all{expert, records_.record_bytes, &every_[run * kRun], run_size(run)};
        const std::span partial = blocks_.subspan(start);
        if (members != whole) add_blocks(all, run, {whole, members});
        if (blocks_.size() == start) continue;
        runs_ = {runs_.data(), runs_.size() + 1};
        runs_.back() = {all, partial, blocks_.subspan(start + partial.size())};
        if (runs_.back().is_shared_by(partial)) {
          for (Block& block : partial) block.shared = true;
        }
      }
    }
    return !blocks_.empty();
  }

  void activate(Nonlinearity function, const Activations* inputs, float* gate_up) {
    constexpr int kPieces = kColumnBlock / kPieceNeurons;
    const int threads = workspace_.pool().threads(), groups = records_.residual.groups;
    size_t most = 0;
    for (const Block& block : blocks_) {
      if (block.shared) continue;
      most = std::max(most, block.choices.size());
      workspace_.stopwatch.count_bytes(block.picked.count * records_.columns_offset);
    }
    const int64_t room = most > 1 ? kGatheredTiles * records_.residual.tile_bytes + kSpareBytes : 0;
    const auto scratch = workspace_.allocate<uint8_t>(threads * room);
    const auto operands = workspace_.allocate<Operand>(threads * round_up(most, 8));
    const auto products = workspace_.allocate<float>(threads * most * 2 * kPieceNeurons);
    const auto pieces = workspace_.allocate<std::pair<int, int>>(blocks_.size() * kPieces);
    int count = 0;
    const auto order = by_node();
    const Picked all = line_up(order, false);
    const Gathering gathering(workspace_, all, records_.columns_offset);
    for (const int index : order) {
      if (blocks_[index].shared) continue;
      for (int first = 0; first < blocks_[index].picked.count; first += kPieceNeurons) {
        pieces[count++] = {index, first};
      }
    }
    const auto picked_of = [&](int task) {
      return part_of(blocks_[pieces[task].first].picked, pieces[task].second, kPieceNeurons);
    };
    workspace_.pool().run(count, [&](int task, int thread) {
      const Block& block = blocks_[pieces[task].first];
      Operand* const own = &operands[thread * round_up(most, 8)];
      const int tokens = block.choices.size();
      for (int i = 0; i < tokens; ++i) {
        own[i] = {inputs + int64_t{token_of(block.choices[i])} * groups,
                  &products[(thread * most + i) * 2 * kPieceNeurons], 1.0f};
      }
      if (tokens == 1)
        prefetch_neurons(gate_up + int64_t{block.choices[0]} * 2 * width_, picked_of(task));
      workspace_.kernels.multiply_rows({
          .format = &records_.residual.format,
          .picked = picked_of(task),
          .upcoming =
              gathering.after(thread, block.in_line + pieces[task].second, picked_of(task).count),
          .prefetched = int(records_.columns_offset),
          .rows_per_entry = 2,
          .groups = groups,
          .operands = own,
          .operand_count = tokens,
          .scratch = scratch.data() + thread * room,
      });
      for (int i = 0; i < tokens; ++i) {
        const int64_t row = int64_t{block.choices[i]} * width_;
        workspace_.kernels.refine_activations(function, picked_of(task), own[i].output, width_,
                                              gate_up + 2 * row,
                                              &hidden_[row + block.place + pieces[task].second]);
      }
    });
  }

  // The same for shared blocks, neuron by neuron.
  void activate_shared(Nonlinearity function, const Activations* inputs, float* gate_up) {
    constexpr int kPiece = kSharedPieceNeurons;
    const auto pieces =
        workspace_.allocate<std::pair<const Run*, int>>(runs_.size() * kRun / kPiece);
    size_t count = 0, most = 0;
    for (const Run& run : runs_) {
      if (run.partial.empty() || !run.partial[0].shared) continue;
      most = std::max(most, run.partial.size());
      workspace_.stopwatch.count_bytes(run.all.count * records_.columns_offset);
      for (int i = 0; i < run.all.count; i += kPiece) pieces[count++] = {&run, run.all.indices[i]};
    }
    if (count == 0) return;
    std::ranges::stable_sort(pieces.first(count), {}, [&](auto& p) { return node_of(p.second); });
    const int threads = workspace_.pool().threads(), groups = records_.residual.groups;
    const int64_t padded = round_up(groups, kTileRows);
    const auto stretched = workspace_.allocate<Activations>(choices_.tokens * padded);
    workspace_.for_each(choices_.tokens, groups * kGroup, [&](int64_t token) {
      const std::span own(choices_.actions + token * choices_.per_token, choices_.per_token);
      if (std::ranges::count(own, kRefine) == 0) return;
      workspace_.kernels.stretch(inputs + token * groups, groups, &stretched[token * padded]);
    });
    const auto scratch = workspace_.allocate<uint8_t>(threads * padded * kUnpackedPairBytes);
    const auto operands = workspace_.allocate<Operand>(threads * most * kPiece);
    const auto products = workspace_.allocate<float>(threads * most * 2 * kPiece);
    const auto parts = workspace_.allocate<Picked>(threads * most);
    workspace_.pool().run(count, [&](int task, int thread) {
      const auto [run, first] = pieces[task];
      Operand* const pickers = &operands[thread * most * kPiece];
      int counts[kPiece] = {};
      for (size_t b = 0; b < run->partial.size(); ++b) {
        const Block& block = run->partial[b];
        const Picked part = parts[thread * most + b] = within(block.picked, first, first + kPiece);
        const Activations* input = &stretched[token_of(block.choices[0]) * padded];
        for (int i = 0; i < part.count; ++i) {
          const int n = part.indices[i] - first;
          pickers[n * most + counts[n]++] = {
              input, &products[((thread * most + b) * kPiece + i) * 2], 1.0f};
        }
      }
      for (int n = 0; n < kPiece; ++n) {
        if (counts[n] == 0) continue;
        const uint8_t* rows = run->all.base + (first + n) * run->all.stride;
        workspace_.kernels.multiply_pair({
            .format = &records_.residual.format,
            .rows = rows,
            .upcoming = rows + run->all.stride,
            .groups = groups,
            .operands = pickers + n * most,
            .operand_count = counts[n],
            .scratch = &scratch[thread * padded * kUnpackedPairBytes],
        });
      }
      // Rows of gate and up share few cache sets, so they would not stay if asked for earlier.
      constexpr size_t kAhead = 4;
      for (size_t next = 0; next < run->partial.size() + kAhead; ++next) {
        if (next < run->partial.size() && parts[thread * most + next].count) {
          prefetch_neurons(gate_up + int64_t{run->partial[next].choices[0]} * 2 * width_,
                           parts[thread * most + next]);
        }
        if (next < kAhead) continue;
        const size_t b = next - kAhead;
        const Block& block = run->partial[b];
        const Picked& part = parts[thread * most + b];
        const int64_t row = int64_t{block.choices[0]} * width_;
        workspace_.kernels.refine_activations(
            function, part, &products[(thread * most + b) * kPiece * 2], width_, gate_up + 2 * row,
            hidden_.data() + row + block.place + (part.indices - block.picked.indices));
      }
    });
  }

  void sum_columns(const float* mixing, float* outputs) {
    const int slabs = records_.slabs, tokens = choices_.tokens;
    const int64_t padded = int64_t{slabs} * kSlab;
    const bool apart = int64_t(operands_.size()) * padded <= kMostApart;
    const auto sums = workspace_.allocate<float>((apart ? operands_.size() : tokens) * padded);

    // Each token's parts of its sum, in order.
    const auto ends = workspace_.allocate<int>(tokens + 1);
    const auto parts = workspace_.allocate<Weighing>(operands_.size());
    std::ranges::fill(ends, 0);
    for (const Block& block : blocks_) {
      for (const int choice : block.choices) ++ends[token_of(choice) + 1];
    }
    for (const Run& run : runs_) {
      const bool shared = !apart && run.is_shared_by(run.partial);
      int64_t read = shared || !run.whole.empty() ? run.all.count : 0;
      for (const Block& block : run.partial) read += shared ? 0 : block.picked.count;
      workspace_.stopwatch.count_bytes(read * slabs * records_.slab_size);
    }
    std::partial_sum(ends.begin(), ends.end(), ends.begin());
    for (const Block& block : blocks_) {
      for (size_t i = 0; i < block.choices.size(); ++i) {
        const int choice = block.choices[i], part = ends[token_of(choice)]++;
        parts[part] =
            block.operands[i] = {&hidden_[int64_t{choice} * width_ + block.place],
                                 &sums[(apart ? part : token_of(choice)) * padded], mixing[choice]};
      }
    }

    apart ? sum_apart() : sum_in_turn(sums);

    const int width = records_.column.columns;
    const int64_t floats = apart ? kSlab * ceil_div(operands_.size(), tokens) / 4 : kSlab;
    workspace_.for_each(tokens * slabs, floats, [&](int index) {
      const int64_t token = index / slabs;
      const int first = token ? ends[token - 1] : 0, count = ends[token] - first;
      const Weighing whole{nullptr, apart ? nullptr : &sums[token * padded], 1.0f};
      if (count == 0) return;
      workspace_.kernels.mix_slab(apart ? &parts[first] : &whole, apart ? count : 1, index % slabs,
                                  width, outputs + token * width);
    });
  }

 private:
  ColumnSum job_of(const Picked& picked, int slab, int slabs, std::span<const Weighing> operands,
                   const Picked& next, bool accumulate) const {
    const int64_t offset = records_.columns_offset + slab * records_.slab_size;
    return {
        .format = &records_.column.format,
        .picked = moved(picked, offset),
        .upcoming = moved(next, offset),
        .scales_offset = records_.scales_offset + slab * 2 * kSlabGroups - offset,
        .first_slab = slab,
        .slabs = std::min(slabs, records_.slabs - slab),
        .operands = operands.data(),
        .operand_count = int(operands.size()),
        .accumulate = accumulate,
    };
  }

  // Threads divide the blocks, each of which has outputs of its own.
  void sum_apart() {
    const int wanted = ceil_div(4 * workspace_.pool().threads(), blocks_.size());
    const int slabs = records_.slabs, fewest = ceil_div(slabs, kMostSlabs);
    const int per_slice = ceil_div(slabs, std::max(wanted, fewest));
    const int slices = ceil_div(slabs, per_slice), tasks = blocks_.size() * slices;
    const auto order = by_node();
    const Gathering gathering(workspace_, moved(line_up(order, true), records_.columns_offset),
                              slabs * records_.slab_size);
    workspace_.pool().run(tasks, [&](int task, int thread) {
      const Block& block = blocks_[order[task / slices]];
      const int next = std::min(task + 1, tasks - 1);
      const int64_t onward = (next % slices - task % slices) * per_slice * records_.slab_size;
      const Picked upcoming =
          slices > 1 ? moved(blocks_[order[next / slices]].picked, onward)
                     : moved(gathering.after(thread, block.in_line, block.picked.count),
                             -records_.columns_offset);
      workspace_.kernels.sum_columns(job_of(block.picked, task % slices * per_slice, per_slice,
                                            block.operands, upcoming, false));
    });
  }

  // Blocks take their turns within one task, which has a slice of some tokens' sums.
  void sum_in_turn(std::span<float> sums) {
    const int slabs = records_.slabs, tokens = choices_.tokens,
              threads = workspace_.pool().threads();
    // The widest slices that leave no thread with more slabs than it must have.
    int per_slice = std::clamp(slabs / (2 * threads), 1, kMostSlabs);
    while (ceil_div(slabs, per_slice * threads) * per_slice > ceil_div(slabs, threads)) --per_slice;
    const int slices = ceil_div(slabs, per_slice);
    const int per_task = ceil_div(tokens, ceil_div(threads, slices));
    const auto unpacked = workspace_.allocate<uint8_t>(size_t(threads) * kRun * kSlab);
    workspace_.pool().run(ceil_div(tokens, per_task) * slices, [&](int task, int thread) {
      const int start = task % slices * per_slice, end = std::min(start + per_slice, slabs);
      const int first = task / slices * per_task, last = std::min(first + per_task, tokens);
      for (int64_t token = first; token < last; ++token) {
        std::fill_n(&sums[(token * slabs + start) * kSlab], (end - start) * kSlab, 0.0f);
      }
      const auto own = [&]<typename T>(std::span<T> sorted, auto choice_of) {
        const auto from = [&](int token) {
          return std::ranges::lower_bound(sorted, token * choices_.per_token, {}, choice_of);
        };
        return std::span(from(first), from(last));
      };
      const auto sum = [&](const Block& block) {
        const auto choices = own(block.choices, std::identity());
        if (choices.empty()) return;
        const auto operands =
            block.operands.subspan(choices.data() - block.choices.data(), choices.size());
        const Block& next = *std::min<const Block*>(&block + 1, &blocks_.back());
        workspace_.kernels.sum_columns(
            job_of(block.picked, start, per_slice, operands, next.picked, true));
      };
      uint8_t* const levels = &unpacked[size_t(thread) * kRun * kSlab];
      for (const Run& run : runs_) {
        const auto partial = own(run.partial, [](const Block& block) { return block.choices[0]; });
        const bool shared = run.is_shared_by(partial);
        for (int slab = start; shared && slab < end; ++slab) {
          workspace_.kernels.unpack_columns(job_of(run.all, slab, 1, {}, run.all, true), levels);
          for (const Block& block : partial) {
            workspace_.kernels.sum_unpacked_columns(
                job_of(block.picked, slab, 1, block.operands, block.picked, true), levels);
          }
        }
        if (!shared) std::ranges::for_each(partial, sum);
        std::ranges::for_each(run.whole, sum);
      }
    });
  }

  __attribute__((always_inline)) void prefetch_neurons(const float* gate_up, Picked picked) const {
    for (int i = picked.indices[0]; i <= picked.indices[picked.count - 1]; i += 16) {
      __builtin_prefetch(gate_up + i, 1), __builtin_prefetch(gate_up + width_ + i);
    }
  }

  int run_size(int run) const { return std::min(kRun, width_ - run * kRun); }
  int count_of(int64_t choice, int run) const { return counts_[choice * run_count_ + run]; }
  int node_of(int64_t neuron) const { return neuron * workspace_.pool().nodes() / width_; }
  int token_of(int choice) const { return choice / choices_.per_token; }

  void add_blocks(const Picked& picked, int run, std::span<const int32_t> choices) {
    for (int first = 0; first < picked.count; first += kColumnBlock) {
      operands_ = {operands_.data(), operands_.size() + choices.size()};
      blocks_ = {blocks_.data(), blocks_.size() + 1};
      blocks_.back() = {part_of(picked, first, kColumnBlock), run * kRun + first, choices,
                        operands_.last(choices.size())};
    }
  }

  // The records of the blocks in this order, as one list.
  Picked line_up(std::span<const int> order, bool with_shared) {
    const uint8_t* const base = records_.expert(0);
    int count = 0;
    for (const Block& block : blocks_) count += (with_shared || !block.shared) * block.picked.count;
    int32_t *const indices = workspace_.allocate<int32_t>(count).data(), *end = indices;
    for (const int index : order) {
      Block& block = blocks_[index];
      if (block.shared && !with_shared) continue;
      const int32_t first = (block.picked.base - base) / records_.record_bytes;
      block.in_line = end - indices;
      for (int i = 0; i < block.picked.count; ++i) *end++ = first + block.picked.indices[i];
    }
    return {base, records_.record_bytes, indices, count};
  }

  // The blocks' numbers. Tasks are numbered node by node, as the pool's threads are.
  std::span<const int> by_node() {
    const auto order = workspace_.allocate<int>(blocks_.size());
    std::iota(order.begin(), order.end(), 0);
    if (workspace_.pool().nodes() == 1) return order;
    std::ranges::stable_sort(order, {},
                             [&](int i) { return node_of(blocks_[i].picked.indices[0]); });
    return order;
  }

  Workspace& workspace_;
  const Records& records_;
  const Choices& choices_;
  const int width_, run_count_;
  const std::span<int32_t> counts_, lists_, every_;  // Lists and activations start with their run.
  const std::span<float> hidden_;
  std::span<Block> blocks_;
  std::span<Run> runs_;
  std::span<Weighing> operands_;
};

}  // namespace

void choose_neurons(Workspace& workspace, const NeuronChoice& job) {
  workspace.stopwatch.begin("choosing neurons");
  const int64_t count = int64_t{job.tokens} * job.per_token, inner = job.inner;
  for (const int32_t expert : std::span(job.experts, count)) {
    check(expert >= 0 && expert < job.expert_count, "an expert id is out of range");
  }
  workspace.stopwatch.count_bytes(std::min<int64_t>(count, job.expert_count) * 3 * inner * 2);
  const auto energies = workspace.allocate<float>(job.tokens);
  workspace.for_each(job.tokens, job.width, [&](int64_t token) {
    const float* own = job.inputs + token * job.width;
    workspace.kernels.multiply_floats(own, 1, job.width, own, &energies[token]);
  });
  workspace.for_each(count, 4 * inner, [&](int64_t choice) {
    job.counts[choice] = workspace.kernels.mark_neurons(
        job.activation, job.gate_up + choice * 2 * inner, inner,
        job.factors + job.experts[choice] * 3 * inner, energies[choice / job.per_token],
        job.bounds[choice], job.marks + choice * inner);
  });
}

void refine_neurons(Workspace& workspace, const Records& records, Nonlinearity activation,
                    const Choices& choices, const float* mixing, const Activations* inputs,
                    float* gate_up, float* outputs, bool* has_rest) {
  Refinement refinement(workspace, records, choices);
  refinement.list_neurons(has_rest);
  if (!refinement.form_blocks()) return;
  refinement.activate(activation, inputs, gate_up);
  refinement.activate_shared(activation, inputs, gate_up);
  workspace.stopwatch.begin("high down");
  refinement.sum_columns(mixing, outputs);
}

}  // namespace moejax
