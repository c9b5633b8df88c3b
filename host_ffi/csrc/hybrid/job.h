// What a program asks of the host in one exchange, and the host's doing it.
#pragma once

#include <span>

#include "../workspace.h"

namespace moejax {

// After its header, a job's control words are `locations` [experts] and then these, each
// [tokens][per_token]. `given` marks the rows of gate and up that the device supplies, to which
// the host adds its products. The last two
// are there only with `mask_words`, which hold a bit for each of a choice's neurons.
enum ChoiceField { kExperts, kActions, kLacksBase, kGiven, kMixing, kRestElsewhere, kNeurons };

struct JobShape {
  int32_t tokens, per_token, experts, width;
  int32_t gate_up_width;
  int32_t mask_words = 0;  // None if refined choices are refined whole.

  int64_t choices() const { return int64_t{tokens} * per_token; }
  // Where a field starts among the control words.
  int64_t word_of(ChoiceField field) const;
  int64_t control_words() const {
    return mask_words ? word_of(kNeurons) + choices() * mask_words : word_of(kRestElsewhere);
  }

  // A payload is the control words and then these arrays of floats. Only marked rows are valid.
  uint64_t inputs_offset() const { return rows_bytes(1, control_words()); }
  uint64_t outputs_offset() const { return inputs_offset() + rows_bytes(tokens, width); }
  uint64_t gate_up_offset() const { return outputs_offset() + rows_bytes(tokens, width); }
  uint64_t bytes() const { return gate_up_offset() + rows_bytes(choices(), gate_up_width); }

  // Throws unless every size is within its limit.
  void validate() const;

 private:
  static uint64_t rows_bytes(int64_t rows, int64_t width) { return round_up(rows * width * 4, 64); }
};

// host_ffi/exchange.py writes this.
struct JobHeader {
  JobShape shape;
  int32_t finish;     // Otherwise the job ends after base gate and up.
  int32_t by_neuron;  // Whether the last two stacks are records.
  Nonlinearity activation;
  // Of base gate and up, low down, the refinement of gate and up, and high down.
  int32_t descriptions[4][5 + 64];
  int32_t handles[4];  // Zero if the pool has no such stack.
};

// Computes base gate and up of the choices that lack them and then, if asked, the mixed outputs.
void run_job(Workspace& workspace, std::span<std::byte> payload);

}  // namespace moejax
