// The XLA FFI handlers of the hybrid backend, for CPUs and for CUDA. Their buffers may lie on a
// GPU, so they look at shapes and addresses, never at contents.
#include "../binding.h"
#include "fetch.h"
#include "job.h"
#include "lane.h"

namespace moejax {
namespace {

struct Link {
  Lane& lane;
  Transport::Stream stream;
  // XLA initializes a program before it runs on a GPU. For a CPU it has no such stage, and there
  // the memory is ordinary, so a handler reserves its own.
  bool initialized;
};

using Words = ffi::Buffer<ffi::U32, 3>;
using Sizes = ffi::Span<const int32_t>;

JobShape shape_of(Sizes sizes) {
  check(sizes.size() == 6, "an exchange's shape has six sizes");
  const JobShape shape{sizes[0], sizes[1], sizes[2], sizes[3], sizes[4], sizes[5]};
  shape.validate();
  return shape;
}

// The array that goes from a submit to its wait: a ticket, and then the job's control words.
struct Control {
  Control(const JobShape& shape, const Ints<1>& buffer, Out<Ints<1>>& result) : shape(shape) {
    constexpr int64_t kTicketWords = sizeof(Ticket) / 4;
    int32_t* start = shaped(buffer, {kTicketWords + shape.control_words()});
    check(result->typed_data() == start, "an exchange's control must pass through in place");
    ticket = reinterpret_cast<Ticket*>(start), words = start + kTicketWords;
  }

  Marks marks(ChoiceField field, int64_t count) const {
    return {words + shape.word_of(field), uint32_t(count)};
  }
  // A token's row travels if the host has any of its choices.
  Parcel of_tokens(const Floats<2>& array, uint64_t offset) const {
    return {shaped(array, {shape.tokens, shape.width}), marks(kActions, shape.per_token), offset,
            uint32_t(shape.tokens), uint32_t(shape.width)};
  }
  Parcel of_choices(float* gate_up, ChoiceField field) const {
    return {gate_up, marks(field, 1), shape.gate_up_offset(), uint32_t(shape.choices()),
            uint32_t(shape.gate_up_width)};
  }

  JobShape shape;
  Ticket* ticket;
  int32_t* words;
};

uint64_t nanoseconds(float seconds) {
  check(seconds > 0 && seconds <= 86400, "a deadline must be above 0 and at most a day");
  return seconds * 1e9;
}

// `gate_up` has no tokens if the host is to compute all that it needs. The remaining results are
// operands that pass through in place, so that work which reads them comes after this.
void Submit(Link link, Ints<1> buffer, Floats<2> inputs, Floats<3> gate_up, ffi::RemainingArgs,
            Out<Ints<1>> result, ffi::RemainingRets, Sizes sizes, bool even_if_empty) {
  const JobShape shape = shape_of(sizes);
  const Control control(shape, buffer, result);
  Transport::Parcels parcels{Parcel{control.words, {}, 0, 1, uint32_t(shape.control_words())},
                             control.of_tokens(inputs, shape.inputs_offset())};
  if (size(gate_up, 0)) {
    parcels[2] = control.of_choices(
        shaped(gate_up, {shape.tokens, shape.per_token, shape.gate_up_width}), kGiven);
  }
  const Marks wanted = even_if_empty ? Marks{} : control.marks(kActions, shape.choices());
  if (!link.initialized) link.lane.reserve_mailbox(shape.bytes());
  link.lane.transport().submit(link.stream, link.lane.mailbox(shape.bytes()), control.ticket,
                               wanted, parcels);
  link.lane.wake();
}

// The unnamed operand is the result of the work that must come before the wait.
void Wait(Link link, Ints<1> buffer, ffi::AnyBuffer, Out<Ints<1>> result, Out<Floats<2>> rows,
          Out<Ints<0>> status, Sizes sizes, bool finished, float deadline) {
  const JobShape shape = shape_of(sizes);
  const Control control(shape, buffer, result);
  const Parcel reply =
      finished
          ? control.of_tokens(*rows, shape.outputs_offset())
          : control.of_choices(shaped(*rows, {shape.choices(), shape.gate_up_width}), kLacksBase);
  link.lane.transport().wait(link.stream, link.lane.mailbox(shape.bytes()), control.ticket,
                             nanoseconds(deadline), reply, status->typed_data());
}

std::span<std::byte> in_place(const Words& buffer, Out<Words>& result) {
  check(result->typed_data() == buffer.typed_data(), "a fetch must fill its buffer in place");
  return std::as_writable_bytes(span(buffer));
}

// The unnamed operand passes through, for the work that must come after this.
void StartFetch(Link link, Words buffer, Ints<1> request, ffi::AnyBuffer, Out<Words> result,
                Out<ffi::AnyBuffer>) {
  if (!link.initialized) link.lane.reserve_staging();
  start_fetch(link.lane, link.stream, span(request), in_place(buffer, result),
              uint64_t{4} * size(buffer, 1) * size(buffer, 2));
}

void FinishFetch(Link link, Words buffer, ffi::AnyBuffer, Out<Words> result, Out<Ints<0>> status,
                 float deadline) {
  const Status outcome =
      finish_fetch(link.lane, in_place(buffer, result).data(), nanoseconds(deadline));
  link.lane.transport().write(link.stream, status->typed_data(), outcome);
}

// The operand passes through, so that this keeps its place among a step's collectives.
void MarkStep(Link link, ffi::AnyBuffer, Out<ffi::AnyBuffer>, bool begins) {
  if (!link.initialized) link.lane.reserve_staging();
  link.lane.mark_step(link.stream, begins);
}

// Makes a handler from an operation's signature. Each also takes `isa` and `threads`.
template <bool Cuda, typename... Parameters>
ffi::Ffi* make_handler(void (*operation)(Link, Parameters...), Names names, Traits traits) {
  const auto run = [operation](void* stream, int32_t device, std::string_view isa, int32_t threads,
                               Parameters... rest) {
    return guarded([&] {
      const LaneName name{Cuda, device, std::string(isa), threads};
      operation({Cuda ? Lane::of(name) : Lane::open(name, stream), stream, Cuda}, rest...);
    });
  };
  const auto rest = [&](auto&& binding, auto function) {
    return Binder<Parameters...>::bind(std::move(binding)
                                           .template Ctx<ffi::DeviceOrdinal>()
                                           .template Attr<std::string_view>("isa")
                                           .template Attr<int32_t>("threads"),
                                       names.begin(), function, traits);
  };
  if constexpr (Cuda) {
    return rest(ffi::Ffi::Bind().Ctx<ffi::PlatformStream<void*>>(), run);
  } else {
    return rest(ffi::Ffi::Bind(), [run](auto... arguments) { return run(nullptr, arguments...); });
  }
}

template <typename T>
T attribute(const ffi::Dictionary& attributes, std::string_view name) {
  const auto value = attributes.get<T>(name);
  check(value.has_value(), "a handler lacks an attribute");
  return *value;
}

void InitializeSubmit(Lane& lane, const ffi::Dictionary& attributes) {
  lane.reserve_mailbox(shape_of(attribute<Sizes>(attributes, "shape")).bytes());
}

void InitializeStaging(Lane& lane, const ffi::Dictionary&) { lane.reserve_staging(); }

// XLA runs all of these on a GPU before it launches or records any of the program.
ffi::Ffi* make_initializer(void (*reserve)(Lane&, const ffi::Dictionary&)) {
  return ffi::Ffi::Bind<ffi::ExecutionStage::kInitialize>()
      .Ctx<ffi::PlatformStream<void*>>()
      .Ctx<ffi::DeviceOrdinal>()
      .Attrs<ffi::Dictionary>()
      .To([reserve](void* stream, int32_t device, ffi::Dictionary attributes) {
        return guarded([&] {
          const std::string isa(attribute<std::string_view>(attributes, "isa"));
          const LaneName name{true, device, isa, attribute<int32_t>(attributes, "threads")};
          reserve(Lane::open(name, stream), attributes);
        });
      })
      .release();
}

constexpr Traits kReplayable = {ffi::Traits::kCmdBufferCompatible};

}  // namespace
}  // namespace moejax

#define MOEJAX_HANDLERS(name, operation, cuda_traits, ...)                         \
  MOEJAX_HANDLER(moejax_##name, make_handler<false>(operation, {__VA_ARGS__}, {})) \
  MOEJAX_HANDLER(moejax_cuda_##name, make_handler<true>(operation, {__VA_ARGS__}, cuda_traits))

MOEJAX_HANDLERS(submit, Submit, kReplayable, "shape", "even_if_empty")
MOEJAX_HANDLERS(wait, Wait, kReplayable, "shape", "finished", "deadline")
MOEJAX_HANDLERS(start_fetch, StartFetch, {})
MOEJAX_HANDLERS(finish_fetch, FinishFetch, {}, "deadline")
MOEJAX_HANDLERS(mark_step, MarkStep, {}, "begins")
MOEJAX_HANDLER(moejax_cuda_initialize_submit, make_initializer(InitializeSubmit))
MOEJAX_HANDLER(moejax_cuda_initialize_start_fetch, make_initializer(InitializeStaging))
MOEJAX_HANDLER(moejax_cuda_initialize_mark_step, make_initializer(InitializeStaging))
