#include "streams.h"

#include "check.h"

namespace moejax {

void stream_weights(Workspace& workspace, const StreamWeighing& job) {
  check(job.streams > 0 && job.streams <= kMaxStreams, "there are too many streams, or none");
  workspace.stopwatch.begin("streams' weights");
  constexpr int kTokens = 16;
  const int64_t size = job.streams * (job.streams + 2);
  workspace.for_each(ceil_div(job.tokens, kTokens), kTokens * size * job.rounds, [&](int task) {
    const int first = task * kTokens;
    workspace.kernels.stream_weights({std::min(kTokens, job.tokens - first), job.streams,
                                      job.rounds, job.epsilon, job.logits + first * size,
                                      job.weights + first * size});
  });
}

}  // namespace moejax
