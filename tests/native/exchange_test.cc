// The hybrid backend's handlers, for CUDA on a double of the driver and for CPUs, against the same
// operations called directly.
#include <thread>

#include "call_frame.h"
#include "driver_double.h"
#include "fixtures.h"
#include "hybrid/cuda_driver.h"
#include "hybrid/cuda_kernels.h"
#include "hybrid/job.h"
#include "hybrid/lane.h"

extern "C" XLA_FFI_Handler moejax_submit, moejax_wait, moejax_start_fetch, moejax_finish_fetch,
    moejax_cuda_submit, moejax_cuda_wait, moejax_cuda_start_fetch, moejax_cuda_finish_fetch,
    moejax_cuda_initialize_submit, moejax_cuda_initialize_start_fetch, moejax_mark_step,
    moejax_cuda_mark_step;

namespace {

namespace cuda = double_of_cuda;
using Ints = std::vector<int32_t>;
constexpr auto kF32 = XLA_FFI_DataType_F32, kS32 = XLA_FFI_DataType_S32;
constexpr float kPatient = 600, kHasty = 0.02;

// A GPU with a stream of its own, or a CPU.
struct Device {
  Device(bool gpu, int number) : gpu(gpu), context{gpu ? cuda::new_stream() : nullptr, number} {}

  Buffer array(XLA_FFI_DataType type, std::vector<int64_t> shape) const {
    void* data =
        cuda::allocate(4 * std::accumulate(shape.begin(), shape.end(), 1, std::multiplies{}));
    return {type, shape, gpu ? data : cuda::contents(data)};
  }
  void run(std::function<void()> work) const { gpu ? cuda::enqueue(context.stream, work) : work(); }
  void finish() const {
    if (gpu) cuda::synchronize(context.stream);
  }
  void* contents(const Buffer& buffer) const {
    return gpu ? cuda::contents(buffer.data) : buffer.data;
  }

  template <typename T>
  void put(const Buffer& buffer, const std::vector<T>& values) const {
    run([=, this] { std::memcpy(contents(buffer), values.data(), values.size() * sizeof(T)); });
  }
  template <typename T>
  std::vector<T> get(const Buffer& buffer, size_t count) const {
    finish();
    const T* values = static_cast<const T*>(contents(buffer));
    return {values, values + count};
  }

  std::string call(XLA_FFI_Handler* for_cpu, XLA_FFI_Handler* for_gpu, std::vector<Buffer> operands,
                   std::vector<Buffer> results, std::map<std::string, Attribute> attributes) const {
    attributes.insert({{"isa", std::string("portable")}, {"threads", 2}});
    return ::call(gpu ? for_gpu : for_cpu, context, operands, results, attributes);
  }
  // The double lets nothing else load a module or allocate pinned memory.
  void initialize(XLA_FFI_Handler* handler, std::map<std::string, Attribute> attributes) const {
    if (!gpu) return;
    attributes.insert({{"isa", std::string("portable")}, {"threads", 2}});
    cuda::before_a_program([&] {
      expect(
          ::call(handler, context, {}, {}, attributes, XLA_FFI_ExecutionStage_INITIALIZE).empty(),
          "a program is initialized");
    });
  }
  void expect(bool condition, const std::string& what) const {
    ::expect(condition, what + (gpu ? ", with CUDA" : ", on a CPU"));
  }

  bool gpu;
  XLA_FFI_ExecutionContext context;
};

int32_t mapped(const RandomStack& weights) {
  const ScratchFile file(weights.bytes);
  return open_mapping(file.path, weights.stack().tiles(), weights.stack().tile_bytes);
}

// One submit and its wait, with their buffers.
struct Exchange {
  static constexpr int kT = ExpertCase::kTokens, kD = ExpertCase::kWidth,
                       kR = 2 * ExpertCase::kInner;
  static constexpr JobShape kShape{kT, 2, 3, kD, kR};

  static constexpr int kTicketWords = sizeof(Ticket) / 4;

  const Device& device;
  Buffer inputs = device.array(kF32, {kT, kD}), gate_up = device.array(kF32, {kT, 2, kR});
  Buffer control = device.array(kS32, {kTicketWords + kShape.control_words()});
  Buffer outputs = device.array(kF32, {kT, kD}), outcome = device.array(kS32, {});
  Ints shape{kT, 2, 3, kD, kR, 0};

  void initialize() const { device.initialize(moejax_cuda_initialize_submit, {{"shape", shape}}); }

  // The device supplies base gate and up of the refined choices; the host computes the others'.
  void load(const ExpertCase& job) const {
    static const int32_t handles[] = {mapped(job.base), mapped(job.low), mapped(job.residual),
                                      mapped(job.high)};
    Ints words(kTicketWords), given, lacking;
    const auto append = [&](const auto& values) {
      words.insert(words.end(), std::begin(values), std::end(values));
    };
    append(shape), append(Ints{true, false});
    append(std::bit_cast<std::array<int32_t, 4>>(Nonlinearity{}));
    for (const RandomStack* stack : {&job.base, &job.low, &job.residual, &job.high}) {
      append(stack->description);
    }
    for (int choice = 0; choice < 2 * kT; ++choice) {
      given.push_back(job.actions[choice] == kRefine);
      lacking.push_back(job.actions[choice] == kBase);
    }
    append(handles), append(job.locations), append(job.experts), append(job.actions);
    append(lacking), append(given);
    for (float weight : job.mixing) words.push_back(std::bit_cast<int32_t>(weight));

    const Ints valid = ExpertCase().locations;
    Floats base(2 * kT * kR);
    Workspace workspace("portable", 1);
    project_base(workspace, job.base.stack(),
                 {kT, 2, job.experts.data(), job.actions.data(), valid}, job.inputs.data(),
                 base.data());
    device.put(control, words), device.put(inputs, job.inputs), device.put(gate_up, base);
  }

  std::string submit(bool even_if_empty = false) const {
    return device.call(moejax_submit, moejax_cuda_submit, {control, inputs, gate_up},
                       {control, inputs}, {{"shape", shape}, {"even_if_empty", even_if_empty}});
  }
  std::string wait(float deadline = kPatient) const {
    return device.call(moejax_wait, moejax_cuda_wait, {control, inputs},
                       {control, outputs, outcome},
                       {{"shape", shape}, {"finished", true}, {"deadline", deadline}});
  }
  int status() const { return device.get<int32_t>(outcome, 1)[0]; }
  Floats result() const { return device.get<float>(outputs, kT * kD); }
  bool gave(const ExpertCase& job) const {
    return status() == kDone && result() == job.run("portable", 1);
  }
};

ExpertCase varied(int seed) {
  ExpertCase job;
  job.inputs = gaussian(job.inputs.size(), seed);
  std::ranges::shuffle(job.actions, std::mt19937(seed));
  return job;
}

void test_missing_driver() {
  const auto complaint = [](int version, int devices) {
    cuda::pretend(version, devices);
    try {
      cuda_driver();
      return std::string();
    } catch (const std::exception& error) {
      return std::string(error.what());
    }
  };
  expect(complaint(11080, 1).ends_with("supports CUDA 11.8, and 12.0 is needed"), "an old driver");
  expect(complaint(12000, 0).ends_with("finds no GPU"), "a driver without a GPU");
  expect(complaint(12000, 1).empty(), "the oldest driver");
}

// This comes first, while the GPU has neither a module nor a mailbox.
void test_initialization(const Device& gpu) {
  const Exchange exchange{gpu};
  const auto is_refused = [&] {
    return exchange.submit().find("without initializing") != std::string::npos;
  };
  gpu.expect(is_refused(), "a running program loads no module");
  gpu.initialize(moejax_cuda_initialize_submit, {{"shape", Ints{1, 1, 1, 1, 1, 0}}});
  gpu.expect(is_refused(), "a running program allocates no mailbox");
}

void test_replay(const Device& gpu) {
  const Exchange exchange{gpu};
  exchange.initialize();
  cuda::begin_capture(gpu.context.stream);
  gpu.expect(exchange.submit().empty() && exchange.wait().empty(), "an exchange is recorded");
  const cuda::Graph graph = cuda::end_capture(gpu.context.stream);
  gpu.expect(graph.size() == 2, "an exchange is two launches");
  for (int seed = 0; seed < 4; ++seed) {
    ExpertCase job = varied(seed);
    if (seed == 1) job.locations = {9, 9, 9};
    if (seed == 2) job.actions = {kSkip, kSkip, kRefine, kSkip, kSkip, kSkip};
    if (seed == 3) std::this_thread::sleep_for(std::chrono::milliseconds(50));  // The lane naps.
    exchange.load(job);
    const uint64_t before = cuda::bytes_sent();
    cuda::replay(graph, gpu.context.stream);
    gpu.expect(seed == 1 ? exchange.status() == kFailed : exchange.gave(job),
               "a replay runs a new job");
    const uint64_t words = Exchange::kShape.control_words() + Exchange::kD + Exchange::kR;
    if (seed == 2)
      gpu.expect(cuda::bytes_sent() - before == 4 * (words + 3), "only marked rows are sent");
  }
}

void test_overlap_and_faults(const Device& device) {
  const Exchange exchange{device};
  ExpertCase job = varied(7);
  exchange.load(job);
  hold_lanes(true);
  exchange.submit();
  device.run([&] {
    device.expect(outstanding_jobs() == 1, "the stream goes on while the job is outstanding");
    hold_lanes(false);
  });
  exchange.wait();
  device.expect(exchange.gave(job), "a job's result");

  hold_lanes(true);
  exchange.submit(), exchange.wait(kHasty);
  device.expect(exchange.status() == kStalled, "a stalled job ends at the deadline");
  device.expect(exchange.result() == Floats(job.inputs.size()), "a stalled job leaves no result");
  exchange.submit(), exchange.wait();
  device.expect(exchange.status() == kStalled, "the next fails without waiting");
  ExpertCase empty;
  std::ranges::fill(empty.actions, kSkip);
  exchange.load(empty), exchange.submit(), exchange.wait();
  device.expect(exchange.status() == kDone, "an empty job needs no host");
  exchange.submit(true), exchange.wait();
  device.expect(exchange.status() == kStalled, "an empty job can be insisted on");
  hold_lanes(false);
  while (outstanding_jobs()) std::this_thread::yield();

  job.locations[job.experts[0]] = job.locations[job.experts[1]] = 3;
  exchange.load(job), exchange.submit(), exchange.wait();
  device.expect(exchange.status() == kFailed && last_failure().ends_with("out of range"),
                "a failed job");
  job = varied(8);
  exchange.load(job), exchange.submit(), exchange.wait();
  device.expect(exchange.gave(job), "the lane recovers");

  Exchange misshapen = exchange;
  misshapen.shape[3] += 1;
  device.expect(misshapen.submit().ends_with("wrong shape"), "a wrong shape is refused");
  device.expect(exchange.wait(-1).starts_with("a deadline"), "a negative deadline is refused");
}

void test_crowding(const Device& device) {
  const ExpertCase job = varied(9);
  std::vector<Exchange> crowd(33, Exchange{device});
  for (Exchange& each : crowd) {
    each.control = device.array(kS32, each.control.shape);
    each.load(job), each.submit();
  }
  for (const Exchange& each : crowd) {
    each.wait();
    device.expect(&each == &crowd.back() ? each.status() == kCrowded : each.gave(job),
                  "32 at once");
  }
}

// The transport alone, with this thread as the host. Rows end within each of a thread's four words,
// there are more pieces than blocks, and more marks than a block has threads.
void test_carrying(const Device& device) {
  constexpr uint32_t kMarksPerRow = 12, kRows = 24, kWidest = 3 * kPieceWords;
  static_assert(3 * kRows > kMostBlocks && kRows * kMarksPerRow > kBlockThreads);
  constexpr int32_t kUntouched = -1;
  const auto stream = device.context.stream;
  std::unique_ptr<Transport> transport;
  static auto& mailboxes = *new std::vector<Mailbox>;  // Shared memory is never freed.
  Mailbox& box = mailboxes.emplace_back(Mailbox{{}, 1, 4 * kRows * kWidest});
  cuda::before_a_program([&] {
    transport = device.gpu ? cuda_transport(stream) : cpu_transport();
    box.memory = transport->allocate(box.payload_offset(1));
  });
  Slot& slot = *new (&box.slot(0)) Slot{};
  const std::span payload(reinterpret_cast<int32_t*>(box.memory.host + box.payload_offset(0)),
                          kRows * kWidest);
  const Buffer array = device.array(kS32, {kRows, kWidest}), status = device.array(kS32, {});
  const Buffer marks = device.array(kS32, {kRows, kMarksPerRow});
  const Buffer ticket = device.array(kS32, {Exchange::kTicketWords});
  device.put(ticket, Ints(Exchange::kTicketWords));

  for (uint32_t round = 0; round < 4; ++round) {
    const uint32_t words = kWidest - 1 - round * kBlockThreads;
    cuda::set_resident_blocks(round % 2 ? 1 : 3);
    // In the first round only the very last mark is set.
    Ints marked(kRows * kMarksPerRow), values(payload.size());
    marked.back() = 1;
    for (uint32_t row = 0; round && row < kRows; row += round + 1) {
      marked[row * kMarksPerRow + row % kMarksPerRow] = 2;
    }
    std::iota(values.begin(), values.end(), 1);
    Ints sent(values.size(), kUntouched), returned = values;
    for (uint32_t i = 0; i < kRows * words; ++i) {
      const auto own = marked.begin() + i / words * kMarksPerRow;
      const bool travels = std::accumulate(own, own + kMarksPerRow, 0);
      sent[i] = travels ? values[i] : kUntouched, returned[i] = travels ? -values[i] : 0;
    }

    const auto* mark_words = static_cast<const int32_t*>(marks.data);
    const Parcel parcel{array.data, {mark_words, kMarksPerRow}, 0, kRows, words};
    std::ranges::fill(payload, kUntouched);
    device.put(array, values), device.put(marks, marked);
    transport->submit(stream, box, static_cast<Ticket*>(ticket.data),
                      {mark_words, kRows * kMarksPerRow}, {Parcel{}, parcel});
    const auto wait = [&] {
      transport->wait(stream, box, static_cast<Ticket*>(ticket.data), kPatient * 1e9, parcel,
                      static_cast<int32_t*>(status.data));
    };
    if (device.gpu) wait();  // Its blocks are then polling while the host works.
    while (slot.posted == round) std::this_thread::yield();
    device.expect(std::ranges::equal(payload, sent), "just the marked rows go to the host");
    for (int32_t& word : payload) word = -word;
    slot.finished = round + 1;
    if (!device.gpu) wait();
    device.expect(device.get<int32_t>(array, values.size()) == returned &&
                      device.get<int32_t>(status, 1)[0] == kDone && !slot.taken,
                  "marked rows come back, and the others are zero");
  }
  cuda::set_resident_blocks(3);
}

// Two streams of one device, and a second device.
void test_threads(bool gpu) {
  std::vector<std::jthread> callers;
  for (int caller = 0; caller < 3; ++caller) {
    callers.emplace_back([=] {
      const Device device(gpu, caller / 2);
      const Exchange exchange{device};
      exchange.initialize();
      for (int round = 0; round < 3; ++round) {
        const ExpertCase job = varied(10 * caller + round);
        exchange.load(job), exchange.submit(), exchange.wait();
        device.expect(exchange.gave(job), "concurrent exchanges keep apart");
      }
    });
  }
}

void test_fetch(const Device& device) {
  // A matrix is more than half of the staging memory.
  static const RandomStack weights(3, 16, 1 << 19, 10, 1);
  static const int32_t handle = mapped(weights);
  const size_t size = weights.stack().tile_bytes;
  const Buffer buffer = device.array(XLA_FFI_DataType_U32, {4, 1, int64_t(size / 4)});
  const Buffer request = device.array(kS32, {5}), status = device.array(kS32, {});
  device.initialize(moejax_cuda_initialize_start_fetch, {});
  const auto fetch = [&](Ints words, float deadline) {
    device.put(request, words);
    device.call(moejax_start_fetch, moejax_cuda_start_fetch, {buffer, request, status},
                {buffer, status}, {});
    const std::string error =
        device.call(moejax_finish_fetch, moejax_cuda_finish_fetch, {buffer, request},
                    {buffer, status}, {{"deadline", deadline}});
    return error.empty() ? device.get<int32_t>(status, 1)[0] : -1;
  };
  const auto holds = [&](int place, int matrix) {
    device.finish();
    return !std::memcmp(static_cast<char*>(device.contents(buffer)) + place * size,
                        &weights.bytes[matrix * size], size);
  };
  device.expect(fetch({handle, 1, 2, 1, 0}, kPatient) == kDone, "a fetch");
  device.expect(fetch({handle, 1, -1, 0, -1}, kPatient) == kDone, "a partial fetch");
  device.expect(holds(1, 2) && holds(2, 0) && holds(3, 0), "a fetch fills only its places");
  device.expect(fetch({handle, 2, 0, 0, 0}, kPatient) == kFailed, "a fetch past its buffer");
  device.expect(fetch({handle, 0, 3, 0, 0}, kPatient) == kFailed, "a fetch past the pool");
  // On a GPU the start may return before its handle is known, and then the fetch itself fails.
  const int none = fetch({0, 0, 0, 0, 0}, kPatient);
  device.expect(none == -1 || (device.gpu && none == kFailed), "finishing no fetch is refused");
  hold_lanes(true);
  device.expect(fetch({handle, 1, 1, 1, 1}, kHasty) == kStalled, "a stalled fetch");
  device.expect(fetch({handle, 1, 1, 1, 1}, kPatient) == kStalled,
                "the next fails without waiting");
  hold_lanes(false);
  while (fetch({handle, 0, 1, -1, -1}, kPatient) == kStalled) std::this_thread::yield();
  device.expect(holds(0, 1) && holds(1, 2), "an abandoned fetch writes nothing later");
  if (!device.gpu) return;

  std::atomic<bool> busy = true;
  device.put(request, Ints{handle, 0, 2, -1, -1});
  device.run([&] {
    while (busy) std::this_thread::yield();
  });
  device.call(nullptr, moejax_cuda_start_fetch, {buffer, request, status}, {buffer, status}, {});
  busy = false;  // A start that waited for the stream would never come here.
  device.call(nullptr, moejax_cuda_finish_fetch, {buffer, request}, {buffer, status},
              {{"deadline", kPatient}});
  device.expect(holds(0, 2), "a fetch starts without waiting for the stream");
}

void test_marks(const Device& device) {
  const Buffer word = device.array(kS32, {1});
  const auto mark = [&](bool begins) {
    device.call(moejax_mark_step, moejax_cuda_mark_step, {word}, {word}, {{"begins", begins}});
    device.finish();
    return marked_steps();
  };
  const int64_t first = mark(true), between = mark(false), second = mark(true);
  device.expect(first && !between && second && second != first && !mark(false), "marks of steps");
}

}  // namespace

int main() {
  test_missing_driver();
  for (bool gpu : {true, false}) {
    const Device device(gpu, 0);
    if (gpu) test_initialization(device), test_replay(device);
    test_overlap_and_faults(device);
    test_crowding(device);
    test_carrying(device);
    test_threads(gpu);
    test_fetch(device);
    test_marks(device);
  }
  return report("exchange");
}
