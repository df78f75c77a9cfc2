#include "cpu/runtime/memory.h"

#include <sys/mman.h>

#include <memory>

namespace jaxgemm::cpu {
namespace {

constexpr uintptr_t kHugePageBytes = 2 << 20;

// Within one huge page, the workspace's buffers have no page-colouring conflicts in a physically indexed cache.
struct alignas(kHugePageBytes) WorkspacePage {
  WorkspacePage() { advise_huge_pages(this, sizeof(*this)); }

  ThreadWorkspace workspace;
};

static_assert(sizeof(WorkspacePage) == kHugePageBytes);

}  // namespace

ThreadWorkspace& get_thread_workspace() {
  thread_local const auto page = std::make_unique<WorkspacePage>();
  return page->workspace;
}

void advise_huge_pages([[maybe_unused]] void* data, [[maybe_unused]] int64_t bytes) {
#ifdef MADV_HUGEPAGE
  const uintptr_t begin = (uintptr_t(data) + kHugePageBytes - 1) & -kHugePageBytes;
  const uintptr_t end = (uintptr_t(data) + bytes) & -kHugePageBytes;
  // A failure is harmless: the range keeps its small pages.
  if (begin < end) madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
#endif
}

}  // namespace jaxgemm::cpu
