// Device memory is host storage that is charged to a GPU.
#pragma once

#include <c10/core/CPUAllocator.h>
#include <c10/core/Storage.h>

#include <cstring>

#include "syncs.h"

namespace simulated {

struct Statistic {
  int64_t current = 0, peak = 0, allocated = 0, freed = 0;

  void add(int64_t amount) {
    current += amount;
    peak = std::max(peak, current);
    (amount > 0 ? allocated : freed) += std::abs(amount);
  }
};

// bindings/memory.py has the same layout. Nothing is cached, so only graphs reserve more than they allocate.
struct Usage {
  Statistic allocation, allocated_bytes, requested_bytes, reserved_bytes;
  int64_t num_ooms = 0;
  double fraction = 1;
};

inline std::array<Usage, kMostGpus> usages;

// The memory of one graph or several. It stays reserved at its peak while a graph or a tensor uses it.
struct Pool {
  explicit Pool(c10::DeviceIndex index) : index(index) {}

  ~Pool() {
    Lock lock(state_mutex);
    usages[index].reserved_bytes.add(-bytes.peak);
  }

  c10::DeviceIndex index;
  Statistic bytes;
};

struct Block {
  c10::Storage host;
  std::shared_ptr<Pool> pool;
  std::atomic<bool> is_freed = false;
};

struct PooledCapture : Capture {
  std::shared_ptr<Pool> pool;
  std::vector<std::shared_ptr<Block>> made;
};

// NaN in every floating-point type, and -1 in every signed integer type.
inline void poison(const c10::Storage& host) {
  if (host.nbytes()) std::memset(host.mutable_data(), 0xff, host.nbytes());
}

inline c10::Storage host_storage(size_t bytes) {
  return c10::Storage(c10::Storage::use_byte_size_t(), bytes, c10::GetCPUAllocator(), /*resizable=*/true);
}

// The charge for one block, which lasts as long as a device storage points to it.
class Allocation {
 public:
  Allocation(size_t requested, c10::DeviceIndex index)
      : requested_(requested), rounded_((requested + 511) / 512 * 512), index_(index) {
    if (requested) check_alive();
    Lock lock(state_mutex);
    auto capture = std::static_pointer_cast<PooledCapture>(capture_of(current_stream(index)));
    auto pool = capture && capture->pool->index == index ? capture->pool : nullptr;
    reserve(pool ? std::max<int64_t>(0, pool->bytes.current + rounded_ - pool->bytes.peak) : rounded_);
    block->pool = pool;
    if (pool) capture->made.push_back(block);
    charge(+1);
  }

  ~Allocation() {
    Lock lock(state_mutex);
    block->is_freed = true;
    charge(-1);
    if (!block->pool) usages[index_].reserved_bytes.add(-rounded_);
  }

  static void destroy(void* allocation) { delete static_cast<Allocation*>(allocation); }

  static c10::DataPtr pointer(std::unique_ptr<Allocation> allocation, c10::Storage host) {
    void* data = host.nbytes() ? host.mutable_data() : nullptr;
    auto device = gpu(allocation->index_);
    allocation->block->host = std::move(host);
    return {data, allocation.release(), destroy, device};
  }

  const std::shared_ptr<Block> block = std::make_shared<Block>();

 private:
  void reserve(int64_t bytes) {
    auto& usage = usages[index_];
    int64_t free = static_cast<int64_t>(memory_bytes * usage.fraction) - usage.reserved_bytes.current;
    if (bytes && bytes > free) {
      usage.num_ooms++;
      TORCH_CHECK_WITH(OutOfMemoryError, false, "CUDA out of memory. Tried to allocate ", rounded_,
                       " bytes. GPU ", int{index_}, " has a total capacity of ", memory_bytes,
                       " bytes of which ", free, " are free.");
    }
    usage.reserved_bytes.add(bytes);
  }

  void charge(int sign) {
    auto& usage = usages[index_];
    usage.allocation.add(requested_ ? sign : 0);
    usage.allocated_bytes.add(sign * rounded_);
    usage.requested_bytes.add(sign * requested_);
    if (block->pool) block->pool->bytes.add(sign * rounded_);
  }

  int64_t requested_, rounded_;
  c10::DeviceIndex index_;
};

// Move what a CPU kernel has allocated to a GPU, without a copy.
inline c10::DataPtr adopt(const c10::Storage& host, c10::Device device) {
  return Allocation::pointer(std::make_unique<Allocation>(host.nbytes(), device.index()), host);
}

inline std::shared_ptr<Block> block_of(const c10::Storage& storage) {
  if (auto* allocation = storage.data_ptr().cast_context<Allocation>(Allocation::destroy))
    return allocation->block;
  // Memory that another library lends, as through DLPack.
  auto lent = std::make_shared<Block>();
  c10::DataPtr data(storage.mutable_data(), c10::kCPU);
  lent->host = c10::Storage(c10::Storage::use_byte_size_t(), storage.nbytes(), std::move(data),
                            c10::GetCPUAllocator(), /*resizable=*/true);
  return lent;
}

struct DeviceAllocator final : c10::Allocator {
  c10::DataPtr allocate(size_t bytes) override {
    auto allocation = std::make_unique<Allocation>(bytes, current_gpu);  // first: the host may have no room
    auto host = host_storage(bytes);
    poison(host);
    return Allocation::pointer(std::move(allocation), host);
  }

  void copy_data(void* to, const void* from, size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }
};

inline auto& device_allocator = *new DeviceAllocator;

class PinnedAllocator final : public c10::Allocator {
 public:
  c10::DataPtr allocate(size_t bytes) override {
    auto* host = new c10::Storage(host_storage(std::max<size_t>(bytes, 1)));
    poison(*host);
    Lock lock(state_mutex);
    sizes_[static_cast<const char*>(host->data())] = host->nbytes();
    return {host->mutable_data(), host, destroy, c10::kCPU};
  }

  void copy_data(void* to, const void* from, size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }

  static bool holds(const void* pointer) {
    Lock lock(state_mutex);
    auto after = sizes_.upper_bound(static_cast<const char*>(pointer));
    return after != sizes_.begin() && pointer < std::prev(after)->first + std::prev(after)->second;
  }

 private:
  static void destroy(void* context) {
    std::unique_ptr<c10::Storage> host(static_cast<c10::Storage*>(context));
    Lock lock(state_mutex);
    sizes_.erase(static_cast<const char*>(host->data()));
  }

  static inline auto& sizes_ = *new std::map<const char*, size_t>;
};

inline auto& pinned_allocator = *new PinnedAllocator;

}  // namespace simulated
