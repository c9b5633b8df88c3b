// What a program asks of the host in one exchange, and the host's doing it.
#pragma once

#include <span>

#include "../workspace.h"

namespace moejax {

constexpr int kControlRow = 256;  // The control words are padded to whole rows of this many.

struct JobShape {
  int32_t tokens, per_token, experts, width;
  int32_t gate_up_width;

  int64_t choices() const { return int64_t{tokens} * per_token; }
  // The header, `locations`, and four arrays over choices.
  int64_t control_rows() const;

  // A payload is the control words and then these arrays of floats. Only marked rows are valid.
  uint64_t inputs_offset() const { return control_rows() * kControlRow * 4; }
  uint64_t outputs_offset() const { return inputs_offset() + rows_bytes(tokens, width); }
  uint64_t gate_up_offset() const { return outputs_offset() + rows_bytes(tokens, width); }
  uint64_t bytes() const { return gate_up_offset() + rows_bytes(choices(), gate_up_width); }

  // Throws unless every size is within its limit.
  void validate() const;

 private:
  static uint64_t rows_bytes(int64_t rows, int64_t width) { return round_up(rows * width * 4, 64); }
};

// host_ffi/exchange.py writes this. It is followed by `locations` [experts], and by `experts`,
// `actions`, `lacks_base` and `mixing`, each [tokens][per_token].
struct JobHeader {
  JobShape shape;
  int32_t finish;    // Otherwise the job ends after base gate and up.
  int32_t replaces;  // The third stack holds whole matrices, not residuals.
  Nonlinearity activation;
  struct {
    int32_t handle;  // Zero if the pool has no such stack.
    int32_t description[5 + 64];
  } base, down_low, refinement, down_high;
};

// Computes base gate and up of the choices that lack them and then, if asked, the mixed outputs.
void run_job(Workspace& workspace, std::span<std::byte> payload);

}  // namespace moejax
