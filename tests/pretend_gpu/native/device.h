// The device itself: which kind it is, its generators, and what torch asks of any backend.
#pragma once
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/core/Tensor.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <atomic>
#include <map>

namespace {
using at::Tensor;
using c10::Device;

const bool IS_MPS = std::string(getenv("PRETEND")) == "mps";
const auto TYPE = IS_MPS ? c10::kMPS : c10::kCUDA;
const auto KEY = IS_MPS ? c10::DispatchKey::MPS : c10::DispatchKey::CUDA;
const int COUNT = atoi(getenv("PRETEND_GPUS"));

thread_local c10::DeviceIndex current = 0;  // As in CUDA, each thread begins at GPU 0.
std::atomic<bool> waits_are_forbidden{false};

Device indexed(Device device) { return Device(TYPE, device.has_index() ? device.index() : current); }

// Called wherever the host would wait for a real GPU.
void wait_for(const std::string& what) {
  TORCH_CHECK(!waits_are_forbidden, "called a synchronizing CUDA operation: ", what);
}

struct DeviceGenerator : at::CPUGeneratorImpl {
  DeviceGenerator(int index) {
    device_ = Device(TYPE, index < 0 ? current : index);
    key_set_ = c10::DispatchKeySet(KEY);
  }
};

const at::Generator& default_generator(int index) {
  static auto& generators = *new std::map<int, at::Generator>;
  index = index < 0 ? current : index;
  if (!generators.count(index)) {
    generators[index] = at::make_generator<DeviceGenerator>(index);
    generators[index].seed();  // by chance, as CUDA's is
  }
  return generators[index];
}

// While it lives, the CPU's generator has the state of a device's, so that a CPU kernel draws from that.
struct DrawingFrom {
  at::Generator device;
  at::Generator host = at::detail::getDefaultCPUGenerator();
  Tensor hosts_own_state = host.get_state();

  DrawingFrom(at::Generator generator) : device(generator) { host.set_state(device.get_state()); }
  ~DrawingFrom() {
    device.set_state(host.get_state());
    host.set_state(hosts_own_state);
  }
};

// There is one stream, and all its work is always done.
struct Guard : c10::impl::DeviceGuardImplInterface {
  c10::DeviceType type() const override { return TYPE; }
  c10::DeviceIndex deviceCount() const noexcept override { return COUNT; }
  Device getDevice() const override { return Device(TYPE, current); }
  void setDevice(Device device) const override { current = indexed(device).index(); }
  void uncheckedSetDevice(Device device) const noexcept override { setDevice(device); }
  Device exchangeDevice(Device device) const override {
    return Device(TYPE, std::exchange(current, indexed(device).index()));
  }

  c10::Stream getStream(Device device) const override { return c10::Stream(c10::Stream::DEFAULT, indexed(device)); }
  c10::Stream getDefaultStream(Device device) const override { return getStream(device); }
  c10::Stream getStreamFromGlobalPool(Device device, bool) const override { return getStream(device); }
  c10::Stream getNewStream(Device device, int) const override { return getStream(device); }
  c10::Stream exchangeStream(c10::Stream stream) const override { return stream; }

  void record(void**, const c10::Stream&, c10::DeviceIndex, c10::EventFlag) const override {}
  void block(void*, const c10::Stream&) const override {}
  bool queryEvent(void*) const override { return true; }
  bool queryStream(const c10::Stream&) const override { return true; }
  void synchronizeStream(const c10::Stream&) const override { wait_for("synchronize"); }
  void synchronizeEvent(void*) const override { wait_for("synchronize"); }
  void synchronizeDevice(c10::DeviceIndex) const override { wait_for("synchronize"); }
};
}  // namespace
