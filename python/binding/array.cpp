#include "array.hpp"

#include <nanobind/stl/optional.h>

#include <algorithm>

#include "arguments.hpp"
#include "base/sizes.hpp"
#include "dtype.hpp"
#include "gil_release.hpp"
#include "helpers.hpp"
#include "view.hpp"

namespace peerheap::python {
namespace {

template <class T>
T* open_capsule(nb::handle capsule) {
  if (PyCapsule_IsValid(capsule.ptr(), T::capsule) == 0) return nullptr;
  return static_cast<T*>(PyCapsule_GetPointer(capsule.ptr(), T::capsule));
}

/// A tensor whose storage has been freed, as FSDP does it, gives its offset from null as its address.
bool has_memory(nb::handle array, const void* data) {
  if (bytes_between(nullptr, data) > byte_limit) return true;
  return data != nullptr &&
         (!nb::hasattr(array, "untyped_storage") || nb::bool_(array.attr("untyped_storage")().attr("data_ptr")()));
}

std::string device_text(nb::dlpack::device device) {
  if (device.device_type == dlpack::cpu || device.device_type == dlpack::cuda_host) return "cpu";
  if (device.device_type == dlpack::cuda || device.device_type == dlpack::cuda_managed)
    return text("cuda:", device.device_id);
  return text("a device of DLPack's type ", device.device_type);
}

}  // namespace

Array::Array(const CallSite& site, const char* name, nb::handle array, Use use)
    : operation_(site.operation), name_(name) {
  if (!borrow_directly(array)) borrow_capsule(site, array);
  const bool on_gpu = tensor_->device.device_type != dlpack::cpu && tensor_->device.device_type != dlpack::cuda_host;
  const std::optional<int> own_gpu = on_gpu ? std::optional(tensor_->device.device_id) : std::nullopt;
  check_device(site.any_device ? own_gpu : site.gpu);
  if (tensor_->dtype.bits * tensor_->dtype.lanes % 8 != 0)
    refuse(operation_, name_, " has elements that are not whole bytes");
  if (!geometry().empty() && !has_memory(array, tensor_->data)) refuse(operation_, name_, " has no memory behind it");
  const bool written = use == Use::write || use == Use::update;
  if ((use == Use::read || use == Use::write) && !geometry().dense()) {
    refuse(operation_, name_, " has shape ", tuple_text(geometry().shape()), " and strides ",
           tuple_text(geometry().strides()), ", which leave gaps, overlap or run backwards; pass a contiguous copy");
  }
  if (written && (flags_ & dlpack::ManagedVersioned::read_only) != 0) refuse(operation_, name_, " is read-only");
  if (written && (flags_ & dlpack::ManagedVersioned::copied) != 0) {
    refuse(operation_, name_, " exports only a copy of itself, so the result would be lost");
  }
}

/// The ways that run no Python code: a Buffer, and a type with DLPack's table of C functions.
bool Array::borrow_directly(nb::handle array) {
  const nb::object way = helpers().shortcuts[array.type()];
  if (way.is_none()) return false;
  const auto* api = open_capsule<const dlpack::ExchangeApi>(way);
  if (api == nullptr) {
    holder_ = array.attr(way);
    tensor_ = &nb::cast<const View&>(holder_).tensor();
    return true;
  }

  while (api != nullptr && api->version.major != dlpack::Version{}.major) api = api->older;
  dlpack::ManagedVersioned* managed = nullptr;
  if (api == nullptr || api->export_array(array.ptr(), &managed) != 0) {
    PyErr_Clear();  // `__dlpack__` says better what is wrong
    return false;
  }
  managed_.reset(managed);
  tensor_ = &managed->tensor;
  flags_ = managed->flags;
  // The table does not tell of a tensor's values that are still to be conjugated or negated.
  return tensor_->dtype.code != static_cast<std::uint8_t>(dlpack::Code::Complex) &&
         !nb::bool_(array.attr(helpers().is_neg)());
}

void Array::borrow_capsule(const CallSite& site, nb::handle array) {
  // The capsule keeps its name, and so calls the deleter itself.
  holder_ = call_python(helpers().export_array, nb::make_tuple(operation_, name_, array, site.stream));
  if (const auto* old = open_capsule<dlpack::Managed>(holder_)) {
    tensor_ = &old->tensor;
    return;
  }
  const auto* managed = open_capsule<dlpack::ManagedVersioned>(holder_);
  if (managed == nullptr || managed->version.major != dlpack::Version{}.major) {
    refuse(operation_, name_, ".__dlpack__ gave no unused capsule of DLPack version 0 or 1");
  }
  tensor_ = &managed->tensor;
  flags_ = managed->flags;
}

void Array::check_device(std::optional<int> gpu) const {
  const auto [type, ordinal] = tensor_->device;
  const bool fits = gpu ? (type == dlpack::cuda && ordinal == *gpu) || type == dlpack::cuda_managed
                        : type == dlpack::cpu || type == dlpack::cuda_host;
  if (!fits) {
    refuse(operation_, name_, " is on ", device_text(tensor_->device), ", and the communicator runs on ",
           gpu ? text("cuda:", *gpu) : "cpu");
  }
}

ArrayRef Array::elements() const {
  const DataType type = data_type_for(tensor_->dtype);
  return {data(), geometry().count() * (item_bytes(tensor_->dtype) / size_of(type)), type};
}

std::span<std::byte> Array::extent() const {
  if (geometry().empty()) return {};
  const auto item = static_cast<std::int64_t>(item_bytes(tensor_->dtype));
  const auto [lowest, highest] = geometry().extent();
  return {data() + (lowest * item), static_cast<std::size_t>((highest - lowest + 1) * item)};
}

void Array::check_row_major() const {
  if (geometry().layout() != 0)
    refuse(operation_, name_, " has strides ", tuple_text(geometry().strides()), ", and must be row-major");
}

void Array::check_shape(const std::vector<std::int64_t>& wanted) const {
  if (!std::ranges::equal(geometry().shape(), wanted))
    refuse(operation_, name_, " has shape ", tuple_text(geometry().shape()), ", and must have ", tuple_text(wanted));
}

void Array::check_basic() const {
  if (!is_basic_type(data_type_for(tensor_->dtype)))
    refuse(operation_, name_, " has dtype ", name_of(tensor_->dtype), ", and must have ", basic_type_names());
}

void Array::check_reducible() const {
  if (data_type_for(tensor_->dtype) == DataType::byte) {
    refuse(operation_, name_, " has dtype ", name_of(tensor_->dtype), ", and must have ", reducible_type_names());
  }
}

void Array::check_like(const Array& other) const {
  check_alike(operation_, name_, *tensor_, other.name_, *other.tensor_);
}

void check_alike(const char* operation, const char* name, const dlpack::Tensor& tensor, const char* other_name,
                 const dlpack::Tensor& other) {
  const auto differ = [&](const char* what, const std::string& mine, const std::string& theirs) {
    refuse(operation, name, " has ", what, ' ', mine, ", and ", other_name, " has ", theirs);
  };
  const Geometry mine(tensor);
  const Geometry theirs(other);
  if (tensor.dtype != other.dtype) differ("dtype", name_of(tensor.dtype), name_of(other.dtype));
  if (!std::ranges::equal(mine.shape(), theirs.shape()))
    differ("shape", tuple_text(mine.shape()), tuple_text(theirs.shape()));
  if (!mine.same_order(theirs)) differ("strides", tuple_text(mine.strides()), tuple_text(theirs.strides()));
}

}  // namespace peerheap::python
