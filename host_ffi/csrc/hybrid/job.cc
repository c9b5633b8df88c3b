#include "job.h"

#include <cstring>
#include <optional>

#include "../check.h"
#include "../experts.h"
#include "../mapping.h"

namespace moejax {

int64_t JobShape::control_rows() const {
  return ceil_div(sizeof(JobHeader) / 4 + experts + 4 * choices(), kControlRow);
}

void JobShape::validate() const {
  for (int size : {tokens, per_token, experts, width, gate_up_width}) {
    check(size > 0 && size < 1 << 24, "an exchange's sizes must be from 1 to 2^24");
  }
  check(choices() < 1 << 24 && bytes() <= uint64_t{1} << 32,
        "an exchange is larger than 4 GiB; run fewer tokens in a step");
}

void run_job(Workspace& workspace, std::span<std::byte> payload) {
  JobHeader header;
  std::memcpy(&header, payload.data(), sizeof header);
  const JobShape& shape = header.shape;
  shape.validate();
  check(shape.bytes() <= payload.size(), "a job is larger than its exchange");

  const auto* locations = reinterpret_cast<const int32_t*>(payload.data() + sizeof header);
  const int32_t* experts = locations + shape.experts;
  const int32_t* wanted = experts + shape.choices();
  const int32_t* lacks_base = wanted + shape.choices();
  const auto* mixing = reinterpret_cast<const float*>(lacks_base + shape.choices());
  const auto floats = [&](uint64_t offset) {
    return reinterpret_cast<float*>(payload.data() + offset);
  };
  const float* inputs = floats(shape.inputs_offset());
  float* gate_up = floats(shape.gate_up_offset());

  const auto actions = workspace.allocate<int8_t>(shape.choices());
  const Choices choices{shape.tokens, shape.per_token, experts, actions.data(),
                        std::span(locations, shape.experts)};
  const auto open = [](const auto& stack) {
    return stack.handle ? std::optional(MappedStack(stack.description, stack.handle))
                        : std::nullopt;
  };
  const auto base = open(header.base), low = open(header.down_low);
  check(base && low && base->stack.rows == shape.gate_up_width &&
            base->stack.columns == shape.width && low->stack.rows == shape.width &&
            2 * low->stack.columns == shape.gate_up_width,
        "the experts' weights do not match the exchange's shape");

  for (size_t i = 0; i < actions.size(); ++i) actions[i] = lacks_base[i] ? kBase : kSkip;
  project_base(workspace, base->stack, choices, inputs, gate_up);
  if (!header.finish) return;

  for (size_t i = 0; i < actions.size(); ++i) actions[i] = std::clamp(wanted[i], -1, kRefine + 1);
  const auto refinement = open(header.refinement), high = open(header.down_high);
  const FinishingWeights weights{low->stack, refinement ? &refinement->stack : nullptr,
                                 high ? &high->stack : nullptr, header.replaces != 0,
                                 header.activation};
  finish_experts(workspace, weights, choices, mixing, inputs, gate_up,
                 floats(shape.outputs_offset()));
}

}  // namespace moejax
