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
};

using Words = ffi::Buffer<ffi::U32, 3>;
using Sizes = ffi::Span<const int32_t>;

JobShape shape_of(Sizes sizes) {
  check(sizes.size() == 5, "an exchange's shape has five sizes");
  const JobShape shape{sizes[0], sizes[1], sizes[2], sizes[3], sizes[4]};
  shape.validate();
  return shape;
}

Ticket* ticket_in(const Ints<1>& buffer) { return reinterpret_cast<Ticket*>(shaped(buffer, {3})); }

Parcel parcel(const Floats<2>& array, const Ints<1>& marks, uint64_t offset, int64_t rows,
              int64_t words) {
  return {reinterpret_cast<uint64_t>(shaped(array, {rows, words})),
          reinterpret_cast<uint64_t>(shaped(marks, {rows})), offset, uint32_t(rows),
          uint32_t(words)};
}

uint64_t nanoseconds(float seconds) {
  check(seconds > 0 && seconds <= 86400, "a deadline must be above 0 and at most a day");
  return seconds * 1e9;
}

// `inputs` and `gate_up` pass through, so that work which reads them from here comes after this.
// `gate_up` has no rows if the host is to compute all that it needs.
void Submit(Link link, Floats<2> inputs, Ints<1> input_marks, Floats<2> gate_up,
            Ints<1> gate_up_marks, Ints<2> control, Ints<0> wanted, Out<Floats<2>> passed_inputs,
            Out<Floats<2>> passed_gate_up, Out<Ints<1>> ticket_buffer, Sizes sizes) {
  const JobShape shape = shape_of(sizes);
  check(passed_inputs->typed_data() == inputs.typed_data() &&
            (size(gate_up, 0) == 0 || passed_gate_up->typed_data() == gate_up.typed_data()),
        "a submit's arrays must pass through in place");
  const int64_t rows = shape.control_rows(), given = size(gate_up, 0) ? shape.choices() : 0;
  const Transport::Parcels parcels{
      Parcel{reinterpret_cast<uint64_t>(shaped(control, {rows, kControlRow})), 0, 0, uint32_t(rows),
             kControlRow},
      parcel(inputs, input_marks, shape.inputs_offset(), shape.tokens, shape.width),
      parcel(gate_up, gate_up_marks, shape.gate_up_offset(), given, shape.gate_up_width)};
  Ticket* ticket = ticket_in(*ticket_buffer);
  const Mailbox& mailbox = link.lane.mailbox(shape.bytes());
  Transport& transport = link.lane.transport();
  transport.claim(link.stream, mailbox, wanted.typed_data(), ticket);
  transport.carry(link.stream, mailbox, ticket, parcels, false);
  transport.post(link.stream, mailbox, ticket);
  link.lane.wake();
}

// The unnamed operand is the result of the work that must come before the wait.
void Wait(Link link, Ints<1> ticket_buffer, Ints<1> marks, ffi::AnyBuffer, Out<Floats<2>> results,
          Out<Ints<1>> receipt_buffer, Sizes sizes, bool finished, float deadline) {
  const JobShape shape = shape_of(sizes);
  const Parcel reply =
      finished
          ? parcel(*results, marks, shape.outputs_offset(), shape.tokens, shape.width)
          : parcel(*results, marks, shape.gate_up_offset(), shape.choices(), shape.gate_up_width);
  Ticket *ticket = ticket_in(ticket_buffer), *receipt = ticket_in(*receipt_buffer);
  const Mailbox& mailbox = link.lane.mailbox(shape.bytes());
  Transport& transport = link.lane.transport();
  transport.await(link.stream, mailbox, ticket, nanoseconds(deadline), receipt);
  transport.carry(link.stream, mailbox, receipt, {reply}, true);
  transport.release(link.stream, mailbox, ticket);
}

std::span<std::byte> in_place(const Words& buffer, Out<Words>& result) {
  check(result->typed_data() == buffer.typed_data(), "a fetch must fill its buffer in place");
  return std::as_writable_bytes(span(buffer));
}

// The unnamed operand passes through, for the work that must come after this.
void StartFetch(Link link, Words buffer, Ints<1> request_buffer, ffi::AnyBuffer, Out<Words> result,
                Out<ffi::AnyBuffer>) {
  std::vector<int32_t> request(size(request_buffer, 0));
  // This also waits for whatever still reads the places that are about to be filled.
  link.lane.transport().read(link.stream, request.data(), request_buffer.typed_data(),
                             request_buffer.size_bytes());
  start_fetch(link.lane, std::move(request), in_place(buffer, result),
              uint64_t{4} * size(buffer, 1) * size(buffer, 2));
}

void FinishFetch(Link link, Words buffer, ffi::AnyBuffer, Out<Words> result, Out<Ints<0>> status,
                 float deadline) {
  const Status outcome =
      finish_fetch(link.lane, in_place(buffer, result).data(), nanoseconds(deadline));
  link.lane.transport().write(link.stream, status->typed_data(), outcome);
}

// Makes a handler from an operation's signature. Each also takes `isa` and `threads`.
template <bool Cuda, typename... Parameters>
ffi::Ffi* make_handler(void (*operation)(Link, Parameters...), Names names, Traits traits) {
  const auto run = [operation](void* stream, int32_t device, std::string_view isa, int32_t threads,
                               Parameters... rest) {
    return guarded(
        [&] { operation({Lane::of(Cuda, device, isa, threads, stream), stream}, rest...); });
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

constexpr Traits kReplayable = {ffi::Traits::kCmdBufferCompatible};

}  // namespace
}  // namespace moejax

#define MOEJAX_HANDLERS(name, operation, cuda_traits, ...)                         \
  MOEJAX_HANDLER(moejax_##name, make_handler<false>(operation, {__VA_ARGS__}, {})) \
  MOEJAX_HANDLER(moejax_cuda_##name, make_handler<true>(operation, {__VA_ARGS__}, cuda_traits))

MOEJAX_HANDLERS(submit, Submit, kReplayable, "shape")
MOEJAX_HANDLERS(wait, Wait, kReplayable, "shape", "finished", "deadline")
MOEJAX_HANDLERS(start_fetch, StartFetch, {})
MOEJAX_HANDLERS(finish_fetch, FinishFetch, {}, "deadline")
