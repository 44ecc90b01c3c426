// The device's memory, which is the host's under another name, and pinned memory.
// Objects made with `new` are never freed, since tensors may outlive this library's static objects at exit.
#pragma once
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/alloc_cpu.h>

#include <mutex>

#include "device.h"

namespace {
std::atomic<int64_t> bytes_in_use{0}, peak_bytes{0};

// A pointer that keeps `host` alive, and counts as so many bytes of the device's memory while it lives.
c10::DataPtr pointer_to(c10::Storage host, Device device, int64_t counted) {
  struct Block {
    c10::Storage host;
    int64_t counted;
  };
  bytes_in_use += counted;
  peak_bytes = std::max<int64_t>(peak_bytes, bytes_in_use);
  auto release = [](void* block) {
    bytes_in_use -= static_cast<Block*>(block)->counted;
    delete static_cast<Block*>(block);
  };
  void* data = host.mutable_data();
  return {data, new Block{std::move(host), counted}, release, device};
}

struct DeviceAllocator : c10::Allocator {
  c10::DataPtr allocate(size_t bytes) override {
    c10::Storage host(c10::Storage::use_byte_size_t(), bytes, c10::GetCPUAllocator());
    if (bytes) memset(host.mutable_data(), 0xff, bytes);  // NaN, for whoever reads before writing
    return pointer_to(host, Device(TYPE, current), bytes);
  }
  void copy_data(void* to, const void* from, size_t bytes) const override { memcpy(to, from, bytes); }
} allocator;

std::mutex& pinned_lock = *new std::mutex;
auto& pinned_sizes = *new std::map<const char*, size_t>;  // by the start of each block

struct PinnedAllocator : c10::Allocator {
  c10::DataPtr allocate(size_t bytes) override {
    void* data = c10::alloc_cpu(bytes + 1);  // An empty block needs an address too.
    std::lock_guard<std::mutex> guard(pinned_lock);
    pinned_sizes[static_cast<char*>(data)] = bytes + 1;
    auto release = [](void* data) {
      std::lock_guard<std::mutex> guard(pinned_lock);
      pinned_sizes.erase(static_cast<char*>(data));
      c10::free_cpu(data);
    };
    return {data, data, release, c10::kCPU};
  }
  void copy_data(void* to, const void* from, size_t bytes) const override { memcpy(to, from, bytes); }
} pinned_allocator;

bool is_pinned(const void* data) {
  auto address = static_cast<const char*>(data);
  std::lock_guard<std::mutex> guard(pinned_lock);
  auto next_block = pinned_sizes.upper_bound(address);
  if (next_block == pinned_sizes.begin()) return false;
  auto [start, size] = *std::prev(next_block);
  return address < start + size;
}

// The same memory as a tensor of another device. On the GPU it counts as newly allocated.
Tensor alias(const Tensor& tensor, Device device) {
  int64_t bytes = tensor.storage().nbytes();
  auto pointer = pointer_to(tensor.storage(), device, device.is_cpu() ? 0 : bytes);
  c10::Allocator* resizer = device.is_cpu() ? c10::GetCPUAllocator() : &allocator;
  c10::Storage storage(c10::Storage::use_byte_size_t(), bytes, std::move(pointer), resizer, true);
  c10::DispatchKeySet keys(device.is_cpu() ? c10::DispatchKey::CPU : KEY);
  auto made = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), keys, tensor.dtype());
  made.unsafeGetTensorImpl()->set_sizes_and_strides(tensor.sizes(), tensor.strides(), tensor.storage_offset());
  made._set_conj(tensor.is_conj());
  made._set_neg(tensor.is_neg());
  return made;
}

Tensor on_host(const Tensor& tensor) { return tensor.is_cpu() ? tensor : alias(tensor, c10::kCPU); }
}  // namespace
