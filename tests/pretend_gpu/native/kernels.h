// The device's kernels. Nearly all are the CPU's, behind the checks that a real GPU would make.
#pragma once
#include <ATen/EmptyTensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/native/ForeachUtils.h>

#include <set>

#include "memory.h"

namespace {
using torch::jit::Stack;
using Arguments = std::vector<c10::IValue>;

// The host needs these operators' values, or the size of their results.
const std::set<std::string> WAITING = {"aten::_local_scalar_dense", "aten::nonzero",  "aten::equal",
                                       "aten::masked_select",       "aten::_unique2", "aten::unique_dim",
                                       "aten::unique_consecutive",  "aten::bincount"};

void refuse_double_on_mps(c10::ScalarType type) {
  TORCH_CHECK_TYPE(!IS_MPS || (type != c10::kDouble && type != c10::kComplexDouble),
                   "Cannot convert a MPS Tensor to float64 dtype as the MPS framework doesn't support float64.");
}

Tensor empty(c10::IntArrayRef size, std::optional<c10::ScalarType> type, std::optional<c10::Layout>,
             std::optional<Device> device, std::optional<bool>, std::optional<c10::MemoryFormat> format) {
  refuse_double_on_mps(c10::dtype_or_default(type));
  c10::DeviceGuard guard(indexed(*device));
  return at::detail::empty_generic(size, &allocator, c10::DispatchKeySet(KEY), c10::dtype_or_default(type), format);
}

Tensor empty_strided(c10::IntArrayRef size, c10::IntArrayRef stride, std::optional<c10::ScalarType> type,
                     std::optional<c10::Layout>, std::optional<Device> device, std::optional<bool>) {
  refuse_double_on_mps(c10::dtype_or_default(type));
  c10::DeviceGuard guard(indexed(*device));
  return at::detail::empty_strided_generic(size, stride, &allocator, c10::DispatchKeySet(KEY),
                                           c10::dtype_or_default(type));
}

Tensor& copy(Tensor& to, const Tensor& from, bool non_blocking) {
  if (to.is_meta()) return to;
  TORCH_CHECK(!from.is_meta(), "Cannot copy out of meta tensor; no data!");
  TORCH_CHECK(!(IS_MPS && non_blocking && from.is_cpu()),
              "A non-blocking copy to MPS may read memory that has been freed (pytorch issue 189690).");
  bool is_in_background = non_blocking && (from.is_cpu() || to.is_pinned());
  if (to.numel() && to.is_cpu() != from.is_cpu() && !is_in_background)
    wait_for(to.is_cpu() ? "a copy to the host" : "a blocking copy to the device");
  on_host(to).copy_(on_host(from));
  return to;
}

// For views, which compute nothing.
void as_on_cpu(const c10::OperatorHandle& op, Stack* stack) {
  op.callBoxedForDispatchKey(c10::DispatchKey::CPU, *stack);
}

void do_nothing(const c10::OperatorHandle& op, Stack* stack) {
  torch::jit::drop(*stack, op.schema().arguments().size());
}

// What a real GPU's kernel checks, or gets wrong, and the CPU's does not.
void check_layouts(const std::string& name, const Arguments& given) {
  if (!IS_MPS && name.starts_with("aten::_fused_adam")) {
    bool are_alike = at::native::check_fast_path_restrictions(
        {given[0].toTensorVector(), given[1].toTensorVector(), given[2].toTensorVector(), given[3].toTensorVector()});
    TORCH_CHECK(are_alike, "params, grads, exp_avgs, and exp_avg_sqs must have same dtype, device, and layout");
  }
  if (IS_MPS && name == "aten::native_batch_norm_backward")
    TORCH_CHECK(given[1].toTensor().is_contiguous(),
                "BatchNorm's backward on MPS is wrong for input that is not contiguous (pytorch issue 175189).");
}

template <class Function>
c10::IValue map_tensors(const c10::IValue& value, Function&& function) {
  if (value.isTensor()) return value.toTensor().defined() ? c10::IValue(function(value.toTensor())) : value;
  if (!value.isList()) return value;
  auto list = value.toList().copy();
  for (size_t i = 0; i < list.size(); i++) list.set(i, map_tensors(list.get(i), function));
  return list;
}

// One call of an operator: its arguments go to the host, the CPU's kernel runs, and its results come back.
class Call {
 public:
  Call(const c10::OperatorHandle& op) : op(op), name(op.schema().name()) {}

  void run(Stack* stack) {
    const auto& declared = op.schema().arguments();
    Arguments given(stack->end() - declared.size(), stack->end());
    torch::jit::drop(*stack, declared.size());
    if (WAITING.count(name)) wait_for(name);
    check_layouts(name, given);
    for (size_t i = 0; i < declared.size(); i++) stack->push_back(to_host(given[i], declared[i]));
    if (!device) device = Device(TYPE, current);
    TORCH_CHECK(!has_host_tensor, "Expected all tensors to be on the same device, but found at least two devices, ",
                *device, " and cpu! (in ", name, ")");
    run_kernel(stack);
    for (auto& [tensor, host] : written) follow_resize(tensor, host);
    for (auto result = stack->end() - op.schema().returns().size(); result != stack->end(); ++result)
      *result = map_tensors(*result, [&](const Tensor& host) { return to_device(host); });
  }

 private:
  const c10::OperatorHandle& op;
  const std::string& name;
  std::optional<Device> device;
  std::optional<at::Generator> generator;
  std::vector<std::pair<Tensor, Tensor>> written;  // each argument that is changed in place, with its alias on the host
  bool has_host_tensor = false;

  c10::IValue to_host(const c10::IValue& value, const c10::Argument& argument) {
    if (value.isDevice()) {
      device = indexed(value.toDevice());
      return Device(c10::kCPU);
    }
    if (value.isGenerator()) {
      generator = value.toGenerator();
      TORCH_CHECK(generator->device().type() == TYPE, "Expected a '", TYPE,
                  "' device type for generator but found 'cpu'");
      return {};
    }
    bool is_index = argument.name() == "indices" && value.isList();
    return map_tensors(value, [&](const Tensor& tensor) { return tensor_to_host(tensor, argument, is_index); });
  }

  Tensor tensor_to_host(const Tensor& tensor, const c10::Argument& argument, bool is_index) {
    bool is_written = argument.alias_info() && argument.alias_info()->isWrite();
    if (tensor.is_cpu()) {  // A GPU takes numbers, indices and a packed sequence's sizes from the host.
      if (is_index) wait_for("a blocking copy to the device");
      has_host_tensor |= !is_index && (is_written || tensor.dim() > 0) && argument.name() != "batch_sizes";
      return tensor;
    }
    TORCH_CHECK(!device || *device == tensor.device(), "Expected all tensors to be on the same device, but found ",
                *device, " and ", tensor.device(), " in ", name);
    if (is_index && tensor.scalar_type() == c10::kBool) wait_for("indexing by a mask");
    device = tensor.device();
    Tensor host = on_host(tensor);
    if (is_written) written.emplace_back(tensor, host);
    return host;
  }

  void run_kernel(Stack* stack) {
    std::optional<DrawingFrom> drawing;
    if (op.hasTag(at::Tag::nondeterministic_seeded))
      drawing.emplace(generator ? *generator : default_generator(device->index()));
    op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), stack);
  }

  // The kernel may have resized an `out=` argument.
  void follow_resize(const Tensor& tensor, const Tensor& host) {
    bool has_moved = host.storage().data() != tensor.storage().data();
    if (has_moved) tensor.unsafeGetTensorImpl()->set_storage_keep_dtype(alias(host, *device).storage());
    if (has_moved || host.sizes() != tensor.sizes() || host.strides() != tensor.strides())
      tensor.unsafeGetTensorImpl()->set_sizes_and_strides(host.sizes(), host.strides(), host.storage_offset());
  }

  Tensor to_device(const Tensor& result) {
    for (auto& [tensor, host] : written)
      if (result.is_same(host)) return tensor;
    refuse_double_on_mps(result.scalar_type());
    return alias(result, *device);
  }
};

void run_on_cpu(const c10::OperatorHandle& op, Stack* stack) { Call(op).run(stack); }
}  // namespace
