// A query's pages are scored one by one and merged in order within fixed runs, which are merged in
// order too. So the result depends on neither the batch nor how threads share the pages.
// A token's chosen entries count as pages of their own, in the order of its list.
#include "attention.h"

#include <algorithm>
#include <atomic>
#include <bit>
#include <cmath>
#include <numeric>

#include "check.h"

namespace moejax {
namespace {

constexpr int kRunPages = 8;

// Queries of one sequence and one key-value head, at ascending positions. Query q is head
// q % sharing of token q / sharing, among the heads that share the key-value head.
struct Bundle {
  int kv_head, first_query, count;
  int first_page, end_page;  // That any of them sees.

  int pages() const { return end_page - first_page; }
};

// A bundle's, as floats or for `attend_rows`.
struct Queries {
  float* floats;
  ShortQuery* shorts;
};

class Attender {
 public:
  Attender(Workspace& workspace, const Attention& job)
      : workspace_(workspace),
        job_(job),
        width_(round_up(job.head_dim, job.bytes ? kScaled : 16)),
        words_(entry_words(width_, job.bytes)),
        skipped_(job.latent ? job.rotary_dim / 16 * 16 : 0),
        value_width_(width_ - skipped_),
        sharing_(job.heads / job.kv_heads),
        in_rows_(job.latent || job.sparse()),
        scratch_(workspace.allocate<RowScratch>(in_rows_ * workspace.pool().threads()).data()),
        counts_(workspace.allocate<int32_t>(job.tokens).data()),
        lists_(workspace.allocate<int32_t>(job.sparse() * int64_t{job.tokens} * job.list_size)
                   .data()) {}

  // Counts what each token sees, closes the gaps in its list, and answers for those that see
  // nothing.
  void count_entries() const {
    std::atomic<bool> unwritten = false;
    workspace_.for_each(job_.tokens, job_.list_size, [&](int64_t token) {
      const int written = job_.written(token),
                size = job_.sequences[token] < 0 ? 0 : job_.list_size;
      int count = job_.sparse() ? 0 : written, highest = -1;
      for (int i = 0; i < size; ++i) {
        const int entry = job_.chosen[token * size + i];
        lists_[token * size + count] = entry;
        count += entry >= 0;
        highest = std::max(highest, entry);
      }
      if (highest >= written) unwritten = true;
      if ((counts_[token] = count) > 0) return;
      const int64_t row = int64_t{job_.heads} * job_.value_dim();
      std::fill_n(job_.outputs + token * row, row, 0.0f);
      std::fill_n(job_.logs + token * job_.heads, job_.heads, kNothing);
    });
    check(!unwritten, "a chosen entry has not been written");
  }

  void write_cache() const {
    const auto encode = job_.bytes ? workspace_.kernels.to_bytes : workspace_.kernels.to_halves;
    workspace_.for_each(job_.kv_heads * job_.tokens, 32 * width_, [&](int index) {
      const int kv_head = index / job_.tokens, token = index % job_.tokens;
      if (!job_.writes(token)) return;
      const int slot = job_.positions[token] % kPage / job_.stride();
      uint16_t* target = page(token, kv_head, job_.positions[token] / kPage);
      float row[kMaxHeadDim];
      uint16_t key[kMaxHeadDim];
      rotate(token, job_.heads + kv_head, 1.0f, row);
      encode(row, width_, in_rows_ ? target + slot * words_ : key);
      if (!in_rows_) write_key(key, slot % kKeyBlock, target + (slot - slot % kKeyBlock) * words_);
      if (job_.latent) return;
      std::copy_n(head(token, job_.heads + job_.kv_heads + kv_head), job_.head_dim, row);
      encode(row, width_, target + (job_.rows + slot) * words_);
    });
  }

  std::span<const Bundle> bundle() const {
    const auto bundles = workspace_.allocate<Bundle>(size_t(job_.tokens) * job_.heads);
    // Larger bundles round each entry for more queries, but could leave threads idle.
    const int64_t pages = std::accumulate(counts_, counts_ + job_.tokens, int64_t{0}) / kPage;
    const int64_t fair = pages * job_.heads / (2 * workspace_.pool().threads());
    const int most = in_rows_ && fair >= kMaxRowQueries ? kMaxRowQueries : kMaxQueries;
    size_t count = 0;
    for (int kv_head = 0; kv_head < job_.kv_heads; ++kv_head) {
      for (int query = 0; query < job_.tokens * sharing_; ++query) {
        const int token = query / sharing_, previous = (query - 1) / sharing_;
        if (counts_[token] == 0) continue;
        if (query == 0 || (job_.sparse() && token != previous) ||
            job_.sequences[token] != job_.sequences[previous] ||
            job_.positions[token] < job_.positions[previous] || bundles[count - 1].count == most) {
          bundles[count++] = {kv_head, query, 0, earliest(token) / kPage, 0};
        }
        ++bundles[count - 1].count;
        bundles[count - 1].end_page = ceil_div(counts_[token], kPage);
      }
    }
    return bundles.first(count);
  }

  // One task for each bundle.
  void attend_whole(std::span<const Bundle> bundles) const {
    const size_t threads = workspace_.pool().threads(), count = largest(bundles);
    const auto parts = allocate_parts(threads * 3 * count);
    const auto queries = allocate_queries(threads, count);
    workspace_.pool().run(bundles.size(), [&](int task, int thread) {
      const Bundle& bundle = bundles[task];
      const Bundle& next = bundles[std::min<size_t>(task + 1, bundles.size() - 1)];
      PartialAttention *whole = &parts[thread * 3 * count], *run = whole + count;
      load_queries(bundle, queries[thread]);
      for (int first = bundle.first_page, end; first < bundle.end_page; first = end) {
        end = std::min<int>(round_up(first + 1, kRunPages), bundle.end_page);
        PartialAttention* const own = first == bundle.first_page ? whole : run;
        attend_pages(bundle, first, end, next, queries[thread], thread, own, run + count);
        if (own == run) merge(bundle, run, whole);
      }
      finish(bundle, whole);
    });
  }

  // For when bundles are too few to occupy the threads: a task for each of their runs or, if those
  // are few too, for each page.
  void attend_in_spans(std::span<const Bundle> bundles) const {
    const size_t threads = workspace_.pool().threads(), count = largest(bundles);
    const size_t pages = std::ranges::max(bundles, {}, &Bundle::pages).pages();
    const int span = bundles.size() * pages >= 4 * threads * kRunPages ? kRunPages : 1;
    int spans = 0;
    for (const Bundle& each : bundles)
      spans = std::max<int>(spans, ceil_div(each.end_page, span) - each.first_page / span);
    const auto parts = allocate_parts(bundles.size() * spans * count);
    const auto spare = allocate_parts(threads * count);
    const auto queries = allocate_queries(bundles.size(), count);
    workspace_.for_each(bundles.size(), count * width_,
                        [&](int i) { load_queries(bundles[i], queries[i]); });
    workspace_.pool().run(bundles.size() * spans, [&](int task, int thread) {
      const Bundle& bundle = bundles[task / spans];
      const int first = (bundle.first_page / span + task % spans) * span;
      if (first >= bundle.end_page) return;
      attend_pages(bundle, std::max(first, bundle.first_page),
                   std::min(first + span, bundle.end_page), bundle, queries[task / spans], thread,
                   &parts[task * count], &spare[thread * count]);
    });
    workspace_.for_each(bundles.size() * count, spans * width_, [&](int index) {
      Bundle query = bundles[index / count];
      if (int(index % count) >= query.count) return;
      query.first_query += index % count, query.count = 1;
      PartialAttention* const whole = &parts[index / count * spans * count + index % count];
      PartialAttention *run = whole, *part = whole;
      for (int first = round_up(query.first_page + 1, span); first < query.end_page;
           first += span) {
        part += count;
        if (first % kRunPages) {
          merge(query, part, run);
        } else {
          if (run != whole) merge(query, run, whole);
          run = part;
        }
      }
      if (run != whole) merge(query, run, whole);
      finish(query, whole);
    });
  }

  // What one pass over each bundle's positions reads.
  int64_t bytes_read(std::span<const Bundle> bundles) const {
    int64_t positions = 0;
    for (const Bundle& bundle : bundles) {
      const int last = (bundle.first_query + bundle.count - 1) / sharing_;
      positions += counts_[last] - earliest(bundle.first_query / sharing_);
    }
    return positions * job_.planes() * words_ * sizeof(uint16_t);
  }

 private:
  void write_key(const uint16_t* key, int lane, uint16_t* block) const {
    const int coded = job_.bytes ? width_ / 2 : 0;
    write_across((const uint8_t*)key, 2 * coded, kKeyBlock, lane, (uint8_t*)block);
    write_across(key + coded, words_ - coded, kKeyBlock, lane, block + coded * kKeyBlock);
  }

  const float* head(int64_t token, int index) const {
    return job_.qkv +
           (token * (job_.heads + job_.planes() * job_.kv_heads) + index) * job_.head_dim;
  }

  uint16_t* page(int token, int64_t kv_head, int index) const {
    const int64_t number = kv_head * job_.pages + job_.page(token, index);
    return job_.cache + number * job_.planes() * job_.rows * words_;
  }

  const uint16_t* page(const Bundle& bundle, int index) const {
    return page(bundle.first_query / sharing_, bundle.kv_head, index);
  }

  // Where the keys of a page are, and then a few that follow.
  void find_rows(const Bundle& bundle, int index, const uint16_t** rows) const {
    const int64_t token = (bundle.first_query + bundle.count - 1) / sharing_;
    const int shift = std::countr_zero<unsigned>(job_.rows);
    for (int i = 0; i < kPage + kRowsAhead; ++i) {
      const int place = std::min(index * kPage + i, counts_[token] - 1);
      const int entry = job_.sparse() ? lists_[token * job_.list_size + place] : place;
      rows[i] = page(token, bundle.kv_head, entry >> shift) + (entry & (job_.rows - 1)) * words_;
    }
  }

  int earliest(int token) const {
    return job_.sparse() ? 0 : std::max(0, counts_[token] - job_.window);
  }

  Visible visible(const Bundle& bundle, int query, int index) const {
    const int token = (bundle.first_query + query) / sharing_, start = index * kPage;
    return {std::max(0, earliest(token) - start), std::min(kPage, counts_[token] - start)};
  }

  void rotate(int64_t token, int index, float gain, float* output) const {
    const int half = job_.rotary_dim / 2;
    const float* x = head(token, index);
    const float *cosines = job_.rotary + token * job_.rotary_dim, *sines = cosines + half;
    for (int d = 0; d < half; ++d) {
      output[d] = (x[d] * cosines[d] - x[half + d] * sines[d]) * gain;
      output[half + d] = (x[half + d] * cosines[d] + x[d] * sines[d]) * gain;
    }
    for (int d = job_.rotary_dim; d < job_.head_dim; ++d) output[d] = x[d] * gain;
    std::fill(output + job_.head_dim, output + width_, 0.0f);
  }

  std::span<PartialAttention> allocate_parts(size_t count) const {
    const auto parts = workspace_.allocate<PartialAttention>(count);
    float* values = workspace_.allocate<float>(count * value_width_).data();
    for (size_t i = 0; i < count; ++i) parts[i].values = values + i * value_width_;
    return parts;
  }

  static int largest(std::span<const Bundle> bundles) {
    return std::ranges::max(bundles, {}, &Bundle::count).count;
  }

  std::span<Queries> allocate_queries(size_t bundles, size_t count) const {
    const size_t floats = in_rows_ ? 0 : count * width_, shorts = in_rows_ ? count : 0;
    const Queries all{workspace_.allocate<float>(bundles * floats).data(),
                      workspace_.allocate<ShortQuery>(bundles * shorts).data()};
    const auto each = workspace_.allocate<Queries>(bundles);
    for (size_t i = 0; i < bundles; ++i)
      each[i] = {all.floats + i * floats, all.shorts + i * shorts};
    return each;
  }

  void load_queries(const Bundle& bundle, Queries queries) const {
    for (int i = 0; i < bundle.count; ++i) {
      const int query = bundle.first_query + i;
      float row[kMaxHeadDim];
      rotate(query / sharing_, bundle.kv_head * sharing_ + query % sharing_, job_.scale,
             in_rows_ ? row : queries.floats + i * width_);
      if (!in_rows_) continue;
      queries.shorts[i].scale = workspace_.kernels.to_shorts(row, width_, queries.shorts[i].codes);
    }
  }

  // Some pages of one run. A query that sees none of them gets a total of zero.
  void attend_pages(const Bundle& bundle, int first, int end, const Bundle& next, Queries queries,
                    int thread, PartialAttention* results, PartialAttention* spare) const {
    for (int index = first; index < end; ++index) {
      PartialAttention* const own = index == first ? results : spare;
      Visible seen[kMaxRowQueries];
      for (int i = 0; i < bundle.count; ++i) {
        seen[i] = visible(bundle, i, index);
        own[i].total = 0;
      }
      const Querying querying{width_, value_width_, job_.bytes, seen, own, bundle.count};
      if (in_rows_) {
        const uint16_t* rows[kPage + kRowsAhead];
        find_rows(bundle, index, rows);
        const int value_offset = job_.latent ? 0 : job_.rows * words_;
        workspace_.kernels.attend_rows(
            {querying, queries.shorts, rows, value_offset, scratch_ + thread});
      } else {
        const uint16_t* upcoming =
            index + 1 < bundle.end_page ? page(bundle, index + 1) : page(next, next.first_page);
        workspace_.kernels.attend_page({querying, queries.floats, page(bundle, index), upcoming});
      }
      if (index > first) merge(bundle, spare, results);
    }
  }

  void merge(const Bundle& bundle, const PartialAttention* parts, PartialAttention* whole) const {
    for (int i = 0; i < bundle.count; ++i) {
      if (parts[i].total == 0) continue;
      if (whole[i].total == 0) {
        whole[i] = {parts[i].maximum, parts[i].total, whole[i].values};
        std::copy_n(parts[i].values, value_width_, whole[i].values);
      } else {
        workspace_.kernels.merge_attention(parts[i], value_width_, whole[i]);
      }
    }
  }

  void finish(const Bundle& bundle, const PartialAttention* whole) const {
    const int dim = job_.value_dim(), first = job_.head_dim - dim - skipped_;
    for (int i = 0; i < bundle.count; ++i) {
      const int64_t query = bundle.first_query + i;
      const int64_t row =
          query / sharing_ * job_.heads + bundle.kv_head * sharing_ + query % sharing_;
      job_.logs[row] = whole[i].maximum + std::log(whole[i].total);
      const float inverse = 1.0f / whole[i].total;
      for (int d = 0; d < dim; ++d)
        job_.outputs[row * dim + d] = whole[i].values[first + d] * inverse;
    }
  }

  Workspace& workspace_;
  const Attention& job_;
  const int width_, words_;          // Of an entry.
  const int skipped_, value_width_;  // Of an entry's columns, those before the values and the rest.
  const int sharing_;
  const bool in_rows_;  // Whether keys lie as values do, or else in blocks.
  RowScratch* const scratch_;
  int32_t* const counts_;  // For each token: where its positions end, or how many it chose.
  int32_t* const lists_;
};

}  // namespace

void attend(Workspace& workspace, const Attention& job) {
  check(job.kv_heads > 0 && job.heads > 0 && job.heads % job.kv_heads == 0,
        "query heads must be a multiple of key-value heads");
  check(job.value_dim() > 0 && job.head_dim <= kMaxHeadDim, "a head is too wide, or empty");
  check(job.rotary_dim <= job.head_dim, "the rotary part is wider than the head");
  check(job.window > 0, "a window must have at least one position");
  check(job.sparse() || job.rows == kPage, "pages with a stride need chosen entries");
  job.check_addresses();
  workspace.stopwatch.begin(job.sparse() ? "attention to chosen entries" : "attention");
  const Attender attender(workspace, job);
  attender.count_entries();
  attender.write_cache();
  const auto bundles = attender.bundle();
  if (bundles.empty()) return;
  workspace.stopwatch.count_bytes(attender.bytes_read(bundles));
  if (int(bundles.size()) >= 4 * workspace.pool().threads()) {
    attender.attend_whole(bundles);
  } else {
    attender.attend_in_spans(bundles);
  }
}

}  // namespace moejax
