// Registers the device with torch as this library is loaded, and gives backend.py its functions.
#include <ATen/detail/CUDAHooksInterface.h>
#include <ATen/detail/MPSHooksInterface.h>
#include <torch/library.h>

#include "kernels.h"

namespace {
template <void (*Kernel)(const c10::OperatorHandle&, Stack*)>
torch::CppFunction boxed() {
  return torch::CppFunction::makeFromBoxedFunction<Kernel>();
}

auto& aten = *new torch::Library(torch::Library::IMPL, "aten", KEY, __FILE__, __LINE__);
auto& any_operator = *new torch::Library(torch::Library::IMPL, "_", KEY, __FILE__, __LINE__);

const bool is_registered = [] {
  c10::impl::DeviceGuardImplRegistrar(TYPE, new Guard);
  c10::SetAllocator(TYPE, &allocator);
  aten.impl("empty.memory_format", empty);
  aten.impl("empty_strided", empty_strided);
  aten.impl("copy_", copy);
  aten.impl("record_stream", boxed<do_nothing>());
  for (auto view :
       {"as_strided", "view", "_reshape_alias", "unfold", "view_as_real", "view_as_complex", "resize_", "is_set_to",
        "set_", "set_.source_Storage", "set_.source_Tensor", "set_.source_Storage_storage_offset"})
    aten.impl(view, boxed<as_on_cpu>());
  any_operator.fallback(boxed<run_on_cpu>());
  return true;
}();

template <class Interface, bool FOR_MPS>
struct Hooks : Interface {
  void init() const override {}
  bool isBuilt() const override { return IS_MPS == FOR_MPS; }
  bool isAvailable() const override { return IS_MPS == FOR_MPS; }
  bool hasPrimaryContext(c10::DeviceIndex index) const override { return bytes_in_use > 0 && index == current; }
  c10::DeviceIndex deviceCount() const override { return COUNT; }
  c10::DeviceIndex getCurrentDevice() const override { return current; }
  bool isPinnedPtr(const void* data) const override { return is_pinned(data); }
  c10::Allocator* getPinnedMemoryAllocator() const override { return &pinned_allocator; }
  const at::Generator& getDefaultGenerator(c10::DeviceIndex index) const override { return default_generator(index); }
  at::Generator getNewGenerator(c10::DeviceIndex index) const override {
    return at::make_generator<DeviceGenerator>(index);
  }
};

}  // namespace

TORCH_LIBRARY(pretend, library) {
  library.def("on_host", [](const Tensor& tensor) { return on_host(tensor); });
  library.def("on_device", [](const Tensor& tensor) { return alias(tensor, Device(TYPE, current)); });
  library.def("synchronize", [] { wait_for("synchronize"); });
}

extern "C" {
void pretend_run_on_cpu(const char* name) { aten.impl(name, boxed<run_on_cpu>()); }
void pretend_forbid_waits(bool forbid) { waits_are_forbidden = forbid; }

int pretend_device() { return current; }
void pretend_set_device(int index) { current = index; }

int64_t pretend_memory() { return bytes_in_use; }
int64_t pretend_peak_memory() { return peak_bytes; }
void pretend_reset_peak_memory() { peak_bytes = bytes_in_use.load(); }

void pretend_resize(c10::StorageImpl* storage, size_t bytes) {
  c10::DeviceGuard guard(storage->device());
  auto fresh = allocator.allocate(bytes);
  if (storage->nbytes() && bytes) memcpy(fresh.get(), storage->data(), std::min(bytes, storage->nbytes()));
  storage->set_data_ptr_noswap(std::move(fresh));
  storage->set_nbytes(bytes);
}

void pretend_seed(int index, uint64_t seed) { at::Generator(default_generator(index)).set_current_seed(seed); }

void pretend_get_state(int index, void* bytes) {
  Tensor state = default_generator(index).get_state();
  memcpy(bytes, state.data_ptr(), state.nbytes());
}

void pretend_set_state(int index, const void* bytes) {
  at::Generator generator = default_generator(index);
  Tensor state = generator.get_state();
  memcpy(state.data_ptr(), bytes, state.nbytes());
  generator.set_state(state);
}
}

namespace at {
struct PretendCuda : Hooks<CUDAHooksInterface, false> {
  PretendCuda(CUDAHooksArgs) {}
  bool hasCUDA() const override { return !IS_MPS; }
  int getNumGPUs() const override { return IS_MPS ? 0 : COUNT; }
};

struct PretendMps : Hooks<MPSHooksInterface, true> {
  bool hasMPS() const override { return IS_MPS; }
  bool isOnMacOSorNewer(unsigned, unsigned) const override { return true; }
  void deviceSynchronize() const override { wait_for("synchronize"); }
};

C10_REGISTER_CLASS(CUDAHooksRegistry, CUDAHooks, PretendCuda);
C10_REGISTER_CLASS(MPSHooksRegistry, MPSHooks, PretendMps);
}  // namespace at
