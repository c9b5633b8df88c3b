// Kernels for several residual streams.
#pragma once

#include "vector.h"

namespace moejax::MOEJAX_ISA {

// models/sinkhorn.py has the formulas. Each lane holds a token.
inline void stream_weights(const StreamWeighing& job) {
  const int count = job.streams, size = count * (count + 2);
  F32 cells[kMaxStreams * (kMaxStreams + 2)];
  F32* const matrix = cells + 2 * count;
  // Divides each row or column by its sum. Its cells are `step` apart.
  const auto normalise = [&](int step, int next, float epsilon) {
    for (F32* line = matrix; line < matrix + count * next; line += next) {
      F32 sum = line[0];
      for (int i = 1; i < count; ++i) sum += line[i * step];
      const F32 inverse = 1.0f / (sum + epsilon);
      for (int i = 0; i < count; ++i) line[i * step] *= inverse;
    }
  };
  for (int first = 0; first < job.tokens; first += kLanes) {
    const int lanes = smaller(kLanes, job.tokens - first);
    for (int i = 0; i < size; ++i) {
      cells[i] = F32{};
      for (int lane = 0; lane < lanes; ++lane)
        cells[i][lane] = job.logits[(first + lane) * size + i];
    }
    for (int i = 0; i < count; ++i) {
      cells[i] = sigmoid(cells[i]) + job.epsilon;
      cells[count + i] = 2.0f * sigmoid(cells[count + i]);
      F32 *const row = matrix + i * count, peak = row[0];
      for (int j = 1; j < count; ++j) peak = max(peak, row[j]);
      for (int j = 0; j < count; ++j) row[j] = exp(row[j] - peak);
    }
    normalise(1, count, 0);
    for (int i = 0; i < count * count; ++i) matrix[i] += job.epsilon;
    normalise(count, 1, job.epsilon);
    for (int round = 1; round < job.rounds; ++round) {
      normalise(1, count, job.epsilon);
      normalise(count, 1, job.epsilon);
    }
    for (int i = 0; i < size; ++i) {
      for (int lane = 0; lane < lanes; ++lane)
        job.weights[(first + lane) * size + i] = cells[i][lane];
    }
  }
}

}  // namespace moejax::MOEJAX_ISA
