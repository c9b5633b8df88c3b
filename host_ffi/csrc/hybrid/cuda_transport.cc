// An exchange is six small kernels, which read and write pinned memory themselves.
//
// A recorded copy has a fixed size, while a kernel can leave rows behind. A host function
// (cuLaunchHostFunc) may not call the driver, may be serialised with those of other streams, has no
// deadline, and may not be part of a graph's loop; so none is used. The thread that a waiting
// kernel depends on makes no driver call either, and so cannot be blocked by one that awaits it.
#include <algorithm>
#include <cstddef>

#include "../check.h"
#include "../kernels.h"
#include "cuda_driver.h"
#include "cuda_kernels.h"
#include "transport.h"

namespace moejax {
namespace {

static_assert(sizeof(Slot) == 64 && offsetof(Slot, status) == 12 && sizeof(Ticket) == 12);
static_assert(sizeof(Transport::Parcels) == 96 && offsetof(Parcel, words) == 28);

using Handle = CudaDriver::Handle;

// Makes a context current. It also lets this thread allocate and load while a graph is being
// recorded, which is safe because the graph does not need those calls replayed.
class Scope {
 public:
  explicit Scope(Handle context) {
    driver_.push_context(context);
    driver_.exchange_capture_mode.function(&mode_);
  }
  ~Scope() {
    Handle popped;
    driver_.exchange_capture_mode.function(&mode_);
    driver_.pop_context.function(&popped);
  }

 private:
  const CudaDriver& driver_ = cuda_driver();
  int mode_ = CudaDriver::kRelaxedCapture;
};

class CudaTransport final : public Transport {
 public:
  explicit CudaTransport(Stream stream) {
    driver_.context_of(stream, &context_);
    const Scope scope(context_);
    Handle module;
    driver_.load_module(&module, kCudaKernels);
    // Finding a function loads it, which must not be left until another one is waiting.
    driver_.find_function(&claim_, module, "claim");
    driver_.find_function(&carry_, module, "carry");
    driver_.find_function(&post_, module, "post");
    driver_.find_function(&await_, module, "await");
    driver_.find_function(&release_, module, "release");
    driver_.create_stream(&uploads_, CudaDriver::kNonBlocking);
  }

 private:
  bool posts_silently() const override { return true; }

  SharedMemory allocate(uint64_t bytes) override {
    const Scope scope(context_);
    void* host;
    uint64_t device;
    driver_.allocate_pinned(&host, bytes, CudaDriver::kMapped);
    driver_.device_address(&device, host, 0);
    return {static_cast<std::byte*>(host), device};
  }

  void claim(Stream stream, const Mailbox& box, const int32_t* wanted, Ticket* ticket) override {
    launch(claim_, stream, {}, box.memory.device, box.slots, wanted, ticket);
  }

  void carry(Stream stream, const Mailbox& box, const Ticket* ticket, const Parcels& parcels,
             bool back) override {
    Grid grid{0, 1, kCarryThreads};
    for (const Parcel& parcel : parcels) {
      grid.x += parcel.rows;
      grid.y = std::max<unsigned>(grid.y, ceil_div(parcel.words, kCarryThreads));
    }
    check(grid.x > 0 && grid.y < 65536, "an exchange has no rows, or too wide a one");
    launch(carry_, stream, grid, box.memory.device + box.payload_offset(0), box.capacity, ticket,
           uint32_t{back}, parcels);
  }

  void post(Stream stream, const Mailbox& box, const Ticket* ticket) override {
    launch(post_, stream, {}, box.memory.device, ticket);
  }

  void await(Stream stream, const Mailbox& box, const Ticket* ticket, uint64_t nanoseconds,
             Ticket* receipt) override {
    launch(await_, stream, {}, box.memory.device, ticket, nanoseconds, receipt);
  }

  void release(Stream stream, const Mailbox& box, const Ticket* ticket) override {
    launch(release_, stream, {}, box.memory.device, ticket);
  }

  void read(Stream stream, void* host, const void* device, uint64_t bytes) override {
    const Scope scope(context_);
    driver_.copy_to_host(host, reinterpret_cast<uint64_t>(device), bytes, stream);
    driver_.synchronize(stream);
  }

  void write(Stream stream, int32_t* device, int32_t value) override {
    const Scope scope(context_);
    driver_.set_words(reinterpret_cast<uint64_t>(device), value, 1, stream);
  }

  void upload(void* device, const std::byte* host, uint64_t bytes) override {
    const Scope scope(context_);
    driver_.copy_to_device(reinterpret_cast<uint64_t>(device), host, bytes, uploads_);
  }

  void finish_uploads() override {
    const Scope scope(context_);
    driver_.synchronize(uploads_);
  }

  struct Grid {
    unsigned x = 1, y = 1, threads = 1;
  };

  // The driver copies the parameters before it returns.
  template <typename... Parameters>
  void launch(Handle kernel, Stream stream, Grid grid, Parameters... parameters) {
    const Scope scope(context_);
    void* pointers[] = {&parameters...};
    driver_.launch(kernel, grid.x, grid.y, 1, grid.threads, 1, 1, 0, stream, pointers, nullptr);
  }

  const CudaDriver& driver_ = cuda_driver();
  Handle context_, uploads_, claim_, carry_, post_, await_, release_;
};

}  // namespace

std::unique_ptr<Transport> cuda_transport(Transport::Stream stream) {
  return std::make_unique<CudaTransport>(stream);
}

}  // namespace moejax
