#include "dalle2/kernels/traffic.h"

#include <algorithm>
#include <set>
#include <vector>

#include "ATen/core/Tensor.h"
#include "ATen/core/function_schema.h"
#include "ATen/record_function.h"

namespace dalle2 {
namespace {

// A weak pointer frees the memory on time, and keeps a later storage from having the same address.
using Storage = c10::weak_intrusive_ptr<c10::StorageImpl>;
using Names = std::initializer_list<std::string_view>;

TrafficCounter* counter = nullptr;

bool IsOneOf(std::string_view name, Names names) { return std::ranges::find(names, name) != names.end(); }

bool IsProduct(std::string_view name) {
  return name.find("convolution") != name.npos || name.find("attention") != name.npos ||
         IsOneOf(name, {"mm", "bmm", "addmm", "addmm_", "baddbmm", "baddbmm_", "mv", "addmv", "addmv_", "dot"});
}

bool MovesNothing(std::string_view name) {
  return name.starts_with("empty") || name.starts_with("new_empty") ||
         IsOneOf(name, {"resize_", "resize_as_", "set_", "as_strided_", "squeeze_", "unsqueeze_", "t_", "transpose_",
                        "detach_", "record_stream", "requires_grad_", "set_data"});
}

bool OverwritesSelf(std::string_view name) {
  return IsOneOf(name, {"copy_", "fill_", "zero_", "normal_", "uniform_", "random_", "bernoulli_", "_foreach_copy_",
                        "_foreach_zero_"});
}

// These read only as much of their first input as they return.
bool Gathers(std::string_view name) { return IsOneOf(name, {"index", "index_select", "gather"}); }

// An element that is broadcast counts once.
int64_t BytesOf(const at::Tensor& tensor) {
  int64_t bytes = tensor.numel() == 0 ? 0 : tensor.element_size();
  for (int64_t dim = 0; dim < tensor.dim(); ++dim) bytes *= tensor.stride(dim) == 0 ? 1 : tensor.size(dim);
  return bytes;
}

std::vector<at::Tensor> TensorsIn(const c10::IValue& value, c10::DeviceType device) {
  std::vector<at::Tensor> tensors;
  for (const c10::IValue& item : value.isList() ? value.toListRef() : c10::ArrayRef(value)) {
    if (item.isTensor() && item.toTensor().has_storage() && item.toTensor().device().type() == device)
      tensors.push_back(item.toTensor());
  }
  return tensors;
}

}  // namespace

// Operators call one another. The one that counts is the innermost that writes a result.
struct TrafficCounter::Call : at::ObserverContext {
  static std::unique_ptr<at::ObserverContext> Begin(const at::RecordFunction& function) {
    const std::string_view name = function.name();
    if (name.starts_with("dalle2")) {
      Count(name, function.inputs().empty() ? 0 : function.inputs()[0].toInt());
      return nullptr;
    }
    const std::optional<c10::FunctionSchema> schema = function.operator_schema();
    if (!schema || !name.starts_with("aten::")) return nullptr;
    auto call = std::make_unique<Call>();
    call->name = name.substr(std::size("aten::") - 1);
    for (size_t i = 0; i < function.inputs().size(); ++i) call->AddInput(schema->arguments()[i], function.inputs()[i]);
    call->caller = std::exchange(innermost, call.get());
    return call;
  }

  static void End(const at::RecordFunction& function, at::ObserverContext* context) {
    if (context == nullptr) return;
    Call& call = *static_cast<Call*>(context);
    innermost = call.caller;
    for (const c10::IValue& output : function.outputs()) call.AddOutput(output);
    if (!MovesNothing(call.name) && call.written_bytes > 0) {
      const int64_t read = Gathers(call.name) ? call.written_bytes : call.read_bytes;
      const bool delegated = call.written_by_callees.contains(call.results.front());
      if (!delegated) Count(function.name(), IsProduct(call.name) ? 0 : read + call.written_bytes);
      call.written_by_callees.insert(call.results.begin(), call.results.end());
    }
    if (call.caller != nullptr) call.caller->written_by_callees.merge(call.written_by_callees);
  }

  static void Count(std::string_view name, int64_t bytes) {
    for (Traffic* traffic : {&counter->total_, &counter->by_operator_[std::string(name)]}) {
      traffic->operations += 1;
      traffic->bytes += bytes;
    }
  }

  void AddInput(const c10::Argument& argument, const c10::IValue& value) {
    const bool writes = argument.alias_info() != nullptr && argument.alias_info()->isWrite();
    const bool reads = !argument.is_out() && !(writes && OverwritesSelf(name));
    for (const at::Tensor& tensor : TensorsIn(value, counter->device_)) {
      arguments.insert(tensor.storage().getWeakStorageImpl());
      if (reads) read_bytes += BytesOf(tensor);
      if (writes) AddResult(tensor);
    }
  }

  // One that shares an argument's memory is a view, or was counted as that argument.
  void AddOutput(const c10::IValue& value) {
    for (const at::Tensor& tensor : TensorsIn(value, counter->device_)) {
      if (!arguments.contains(tensor.storage().getWeakStorageImpl())) AddResult(tensor);
    }
  }

  void AddResult(const at::Tensor& tensor) {
    results.push_back(tensor.storage().getWeakStorageImpl());
    written_bytes += BytesOf(tensor);
  }

  static inline thread_local Call* innermost = nullptr;

  std::string name;
  Call* caller = nullptr;
  std::set<Storage> arguments;
  std::vector<Storage> results;
  std::set<Storage> written_by_callees;
  int64_t read_bytes = 0;
  int64_t written_bytes = 0;
};

TrafficCounter::TrafficCounter(c10::DeviceType device) : device_(device) {
  TORCH_CHECK(counter == nullptr, "There is already a TrafficCounter.");
  counter = this;
  callback_ = at::addThreadLocalCallback(at::RecordFunctionCallback(Call::Begin, Call::End)
                                             .needsInputs(true)
                                             .needsOutputs(true)
                                             .scopes({at::RecordScope::FUNCTION}));
}

TrafficCounter::~TrafficCounter() {
  at::removeCallback(callback_);
  counter = nullptr;
}

}  // namespace dalle2
