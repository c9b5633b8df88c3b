#include "job.h"

#include <cstring>

#include "../check.h"
#include "../experts.h"
#include "../mapping.h"

namespace moejax {

int64_t JobShape::word_of(ChoiceField field) const {
  return sizeof(JobHeader) / 4 + experts + field * choices();
}

void JobShape::validate() const {
  for (int size : {tokens, per_token, experts, width, gate_up_width}) {
    check(size > 0 && size < 1 << 24, "an exchange's sizes must be from 1 to 2^24");
  }
  check(mask_words == 0 || mask_words == ceil_div(gate_up_width, 64),
        "a mask has a bit for each neuron");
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
  const auto field = [&](ChoiceField name) {
    return reinterpret_cast<const int32_t*>(payload.data()) + shape.word_of(name);
  };
  const int32_t *wanted = field(kActions), *lacks_base = field(kLacksBase);
  const auto* mixing = reinterpret_cast<const float*>(field(kMixing));
  const auto floats = [&](uint64_t offset) {
    return reinterpret_cast<float*>(payload.data() + offset);
  };
  const float* inputs = floats(shape.inputs_offset());
  float* gate_up = floats(shape.gate_up_offset());

  const auto actions = workspace.allocate<int8_t>(shape.choices());
  Choices choices{shape.tokens, shape.per_token, field(kExperts), actions.data(),
                  std::span(locations, shape.experts)};
  const auto source = [&](int stack) {
    return MappedFinishing::Source{header.descriptions[stack], header.handles[stack]};
  };
  const MappedStack base(header.descriptions[0], header.handles[0]);
  const MappedFinishing pool(source(1), source(2), source(3), header.by_neuron, header.activation);
  const FinishingWeights weights = pool.weights();
  check(base.stack.rows == shape.gate_up_width && base.stack.columns == shape.width &&
            weights.down_low.rows == shape.width &&
            2 * weights.down_low.columns == shape.gate_up_width,
        "the experts' weights do not match the exchange's shape");

  for (size_t i = 0; i < actions.size(); ++i) {
    actions[i] = lacks_base[i] ? kBase : kSkip;
    if ((lacks_base[i] || wanted[i] != kSkip) && !field(kGiven)[i]) {
      std::fill_n(gate_up + i * shape.gate_up_width, shape.gate_up_width, 0.0f);
    }
  }
  project_base(workspace, base.stack, choices, inputs, gate_up, Outputs::kAdd);
  if (!header.finish) return;

  for (size_t i = 0; i < actions.size(); ++i) actions[i] = std::clamp(wanted[i], -1, kRefine + 1);
  if (shape.mask_words) {
    choices.rest_elsewhere = field(kRestElsewhere);
    const int inner = shape.gate_up_width / 2;
    const auto neurons = workspace.allocate<bool>(shape.choices() * inner);
    workspace.for_each(shape.choices(), inner, [&](int64_t choice) {
      const int32_t* bits = field(kNeurons) + choice * shape.mask_words;
      for (int i = 0; i < inner; ++i) neurons[choice * inner + i] = bits[i / 32] >> i % 32 & 1;
    });
    choices.neurons = neurons.data();
  }
  finish_experts(workspace, weights, choices, mixing, inputs, gate_up,
                 floats(shape.outputs_offset()));
}

}  // namespace moejax
