// An exchange is two kernels, which read and write pinned memory themselves.
//
// A recorded copy has a fixed size, while a kernel can leave rows behind. A host function
// (cuLaunchHostFunc) may not call the driver, may be serialised with those of other streams, has no
// deadline, and may not be part of a graph's loop; so none is used. The thread that a waiting
// kernel depends on makes no driver call either, and so cannot be blocked by one that awaits it.
#include <algorithm>
#include <cstddef>

#include "../kernels.h"
#include "cuda_driver.h"
#include "cuda_kernels.h"
#include "transport.h"

namespace moejax {
namespace {

static_assert(sizeof(Slot) == 64 && offsetof(Slot, status) == 12 && offsetof(Ticket, left) == 20);
static_assert(sizeof(Transport::Parcels) == 120 && offsetof(Parcel, marks.count) == 16 &&
              offsetof(Parcel, offset) == 24 && offsetof(Parcel, words) == 36);

using Handle = CudaDriver::Handle;

// Makes a context current.
class Scope {
 public:
  explicit Scope(Handle context) { driver_.push_context(context); }
  ~Scope() {
    Handle popped;
    driver_.pop_context.function(&popped);
  }

 private:
  const CudaDriver& driver_ = cuda_driver();
};

class CudaTransport final : public Transport {
 public:
  explicit CudaTransport(Stream stream) {
    driver_.context_of(stream, &context_);
    const Scope scope(context_);
    Handle module;
    driver_.load_module(&module, cuda_kernels().c_str());
    // Finding a function loads it, which must not be left until another one is waiting.
    driver_.find_function(&submit_, module, "submit");
    driver_.find_function(&wait_, module, "wait");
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

  void submit(Stream stream, const Mailbox& box, Ticket* ticket, Marks wanted,
              const Parcels& parcels) override {
    launch(submit_, stream, box, ticket, parcels, box.slots, wanted.words, wanted.count);
  }

  void wait(Stream stream, const Mailbox& box, Ticket* ticket, uint64_t nanoseconds,
            const Parcel& reply, int32_t* status) override {
    launch(wait_, stream, box, ticket, {reply}, nanoseconds, status);
  }

  void read(Stream stream, void* host, const void* device, uint64_t bytes) override {
    const Scope scope(context_);
    driver_.copy_to_host(host, reinterpret_cast<uint64_t>(device), bytes, stream);
  }

  void drain(Stream stream) override {
    const Scope scope(context_);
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

  // The driver copies the parameters before it returns.
  template <typename... Own>
  void launch(Handle kernel, Stream stream, Mailbox box, Ticket* ticket, Parcels parcels,
              Own... own) {
    uint64_t pieces = 0, payloads = box.memory.device + box.payload_offset(0);
    for (const Parcel& parcel : parcels) {
      pieces += parcel.rows * ceil_div(parcel.words, kPieceWords);
    }
    const unsigned blocks = std::min<uint64_t>(pieces, kMostBlocks);
    void* pointers[] = {&own..., &box.memory.device, &payloads, &box.capacity, &ticket, &parcels};
    const Scope scope(context_);
    driver_.launch(kernel, blocks, 1, 1, kBlockThreads, 1, 1, 0, stream, pointers, nullptr);
  }

  const CudaDriver& driver_ = cuda_driver();
  Handle context_, uploads_, submit_, wait_;
};

}  // namespace

std::unique_ptr<Transport> cuda_transport(Transport::Stream stream) {
  return std::make_unique<CudaTransport>(stream);
}

}  // namespace moejax
