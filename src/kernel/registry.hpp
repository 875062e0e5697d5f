// How a feature lists its kernels. The build compiles each list once for the CPU and once for the GPU, so a new kernel
// needs no change in a back end.
#pragma once

#include <array>
#include <type_traits>

#include "kernel/accumulator.hpp"
#include "kernel/kernel_id.hpp"

// An executor's compile.hpp defines it first, in the sources that the build generates.
#ifndef PEERHEAP_REGISTER_KERNELS
#define PEERHEAP_REGISTER_KERNELS(List)
#endif

namespace peerheap::kernel {

template <class... Listed>
struct KernelList {
  template <class Kernel>
  static constexpr bool has = (std::is_same_v<Kernel, Listed> || ...);

  template <class... More>
  KernelList<Listed..., More...> operator+(KernelList<More...> more) const;

  template <class Kernel>
  static constexpr KernelId id() {
    static_assert(has<Kernel>, "add the kernel to the list");
    return &compiled<Kernel>;
  }

  /// The fastest form that is listed. The type must be listed in the general one.
  template <template <class> class Kernel>
  static KernelId reducing_id(DataType type, ReduceOp op, int ranks) {
    if (!is_basic_type(real_type(type))) return id_or_null<Kernel<AnyReduction>>();
    return visit_basic(real_type(type), [&]<class T>() {
      KernelId special = nullptr;
      if (ranks <= 8) special = id_or_null<Kernel<Reduction<T, Specialization::sum_of_8>>>();
      if (ranks <= 4) special = id_or_null<Kernel<Reduction<T, Specialization::sum_of_4>>>();
      if (ranks <= 2) special = id_or_null<Kernel<Reduction<T, Specialization::sum_of_2>>>();
      return op == ReduceOp::sum && special != nullptr ? special
                                                       : id_or_null<Kernel<Reduction<T, Specialization::any>>>();
    });
  }

  template <class Kernel>
  static constexpr KernelId id_or_null() {
    if constexpr (has<Kernel>) {
      return id<Kernel>();
    } else {
      return nullptr;
    }
  }
};

template <class... Lists>
using Join = decltype((KernelList<>{} + ... + Lists{}));

/// Joins `List<T>` for the C++ type of each basic DataType.
template <template <class> class List, class Rows = detail::BasicTypes>
struct ForEachType;

template <template <class> class List, class... Rows>
struct ForEachType<List, detail::DataTypeList<Rows...>> {
  using Kernels = Join<List<typename Rows::Type>...>;
};

template <template <class> class... Kernel>
struct Specializations {
  template <class T>
  using General = KernelList<Kernel<Reduction<T, Specialization::any>>...>;

  template <class T>
  using All = Join<
      KernelList<Kernel<Reduction<T, Specialization::sum_of_2>>..., Kernel<Reduction<T, Specialization::sum_of_4>>...,
                 Kernel<Reduction<T, Specialization::sum_of_8>>...>,
      General<T>>;

  template <class T>
  using AllForModels = std::conditional_t<is_model_type(data_type_of<T>), All<T>, KernelList<>>;

  template <class T>
  using Usual = std::conditional_t<is_model_type(data_type_of<T>), All<T>, General<T>>;
};

/// In the one form that takes any operation and any number of ranks.
template <template <class> class... Kernel>
using ForBasicTypes = typename ForEachType<Specializations<Kernel...>::template General>::Kernels;

/// The same for every type.
template <template <class> class... Kernel>
using Unspecialized = Join<ForBasicTypes<Kernel...>, KernelList<Kernel<AnyReduction>...>>;

/// The same, and for the types of models also in the forms for sums of few ranks. Each form adds to the build's time.
template <template <class> class... Kernel>
using ForAllTypes = Join<typename ForEachType<Specializations<Kernel...>::template Usual>::Kernels,
                         KernelList<Kernel<AnyReduction>...>>;

template <template <class> class... Kernel>
using ForModelTypes = typename ForEachType<Specializations<Kernel...>::template AllForModels>::Kernels;

}  // namespace peerheap::kernel
