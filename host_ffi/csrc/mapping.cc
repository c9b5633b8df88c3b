#include "mapping.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cerrno>
#include <map>
#include <mutex>
#include <system_error>

#include "check.h"

namespace moejax {
namespace {

struct Registry {
  std::mutex mutex;
  std::map<int32_t, std::shared_ptr<const Mapping>> open;
  int32_t last_handle = 0;
};

Registry& registry() {
  static auto& instance = *new Registry;
  return instance;
}

}  // namespace

Mapping::Mapping(const char* path) {
  const int file = ::open(path, O_RDONLY | O_CLOEXEC);
  if (file < 0) throw std::system_error(errno, std::generic_category(), path);
  const off_t size = lseek(file, 0, SEEK_END);
  void* data = mmap(nullptr, size, PROT_READ, MAP_SHARED, file, 0);
  const int error = errno;
  ::close(file);
  if (data == MAP_FAILED) throw std::system_error(error, std::generic_category(), path);
  bytes_ = {static_cast<const uint8_t*>(data), size_t(size)};
#if defined(MADV_HUGEPAGE)
  madvise(data, size, MADV_HUGEPAGE);
#endif
  // The first touch of a page is slow, so take it here rather than while generating.
  for (size_t offset = 0; offset < bytes_.size(); offset += 4096) {
    static_cast<void>(*static_cast<const volatile uint8_t*>(&bytes_[offset]));
  }
}

Mapping::~Mapping() { munmap(const_cast<uint8_t*>(bytes_.data()), bytes_.size()); }

int32_t open_mapping(const char* path) {
  auto mapping = std::make_shared<const Mapping>(path);
  const std::lock_guard lock(registry().mutex);
  registry().open[++registry().last_handle] = std::move(mapping);
  return registry().last_handle;
}

void close_mapping(int32_t handle) {
  const std::lock_guard lock(registry().mutex);
  registry().open.erase(handle);
}

std::shared_ptr<const Mapping> find_mapping(int32_t handle) {
  const std::lock_guard lock(registry().mutex);
  const auto found = registry().open.find(handle);
  check(found != registry().open.end(), "the experts' file is closed: keep the model alive");
  return found->second;
}

}  // namespace moejax
