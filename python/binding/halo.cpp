// Halo plans, for arrays whose layouts are read from themselves.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <array>

#include "array.hpp"
#include "dtype.hpp"
#include "ops/halo/plan.hpp"
#include "rank.hpp"

namespace peerheap::python {
namespace {

using namespace nb::literals;
using detail::HaloPlan;
using Handles = std::vector<nb::handle>;
using Axes = std::vector<std::tuple<nb::handle, nb::handle, nb::handle>>;

constexpr std::array field_names{"field 0",  "field 1",  "field 2",  "field 3", "field 4",  "field 5",
                                 "field 6",  "field 7",  "field 8",  "field 9", "field 10", "field 11",
                                 "field 12", "field 13", "field 14", "field 15"};
static_assert(field_names.size() == halo_field_limit);

const char* name_of_field(std::size_t index, std::size_t count) { return count == 1 ? "field" : field_names.at(index); }

/// What a plan remembers of an array.
struct Form {
  dlpack::DType dtype;
  std::vector<std::int64_t> shape;
  std::vector<std::int64_t> strides;

  static Form of(const Array& array) {
    const auto shape = array.geometry().shape();
    return {array.tensor().dtype, {shape.begin(), shape.end()}, array.geometry().strides()};
  }

  [[nodiscard]] FieldLayout layout(const char* name) const {
    FieldLayout made{data_type_for(dtype), {shape.begin(), shape.end()}, {}, item_bytes(dtype)};
    for (std::size_t axis = 0; axis < shape.size(); ++axis) {
      if (strides[axis] < 0 && shape[axis] > 1)
        refuse("halo", name, " has strides ", tuple_text(strides), ", which run backwards");
      made.strides.push_back(shape[axis] > 1 ? static_cast<std::size_t>(strides[axis]) : 0);
    }
    return made;
  }

  void check(const char* operation, const char* name, const Array& array) {
    const dlpack::Tensor planned{.device = {},
                                 .ndim = static_cast<std::int32_t>(shape.size()),
                                 .dtype = dtype,
                                 .shape = shape.data(),
                                 .strides = strides.data()};
    check_alike(operation, name, array.tensor(), "its plan", planned);
  }
};

class Plan {
 public:
  Plan(HaloPlan plan, std::vector<Form> forms) : plan_(std::move(plan)), forms_(std::move(forms)) {}

  static Plan make(Rank& rank, const Handles& fields, const Axes& axes, bool corners, nb::handle algorithm,
                   nb::handle max_blocks) {
    std::vector<Form> forms;
    const ops::HaloRequest request = rank.check_for_all("halo", [&] {
      ops::HaloRequest made{{},
                            {},
                            {corners, to_choice<Algorithm>("halo", "algorithm", algorithm),
                             to_integer("halo", "max_blocks", max_blocks)}};
      if (fields.size() > halo_field_limit)
        refuse("halo", "a plan has 1 to ", halo_field_limit, " fields, not ", fields.size());
      for (const nb::handle field : fields) {
        const char* name = name_of_field(forms.size(), fields.size());
        made.fields.push_back(
            forms.emplace_back(Form::of(Array({"halo", rank.gpu()}, name, field, Use::address))).layout(name));
      }
      for (const auto& [ranks, width, boundary] : axes) {
        made.axes.push_back({to_integer("halo", "grid", ranks), to_integer<std::size_t>("halo", "width", width),
                             to_choice<Boundary>("halo", "boundary", boundary)});
      }
      return made;
    });
    std::optional<HaloPlan> plan;
    rank.use("halo", [&](Communicator& comm) { plan.emplace(detail::context_of(comm), request); });
    return {std::move(plan).value(), std::move(forms)};  // NOLINT(bugprone-unchecked-optional-access)
  }

  /// As HaloPlan::for_rows, for arrays that lack the first axis.
  [[nodiscard]] Plan for_rows(Rank& rank, const Handles& rows) const {
    Form row = forms_.front();
    row.shape.erase(row.shape.begin());
    std::vector<Form> forms;
    std::vector<ops::Lengths> strides;
    for (const nb::handle given : rows) {
      const Array array({"halo", rank.gpu()}, "a halo", given, Use::address);
      row.strides = array.geometry().strides();
      row.check("halo", "a halo", array);
      ops::Lengths& these = strides.emplace_back(forms.emplace_back(row).layout("a halo").strides);
      these.insert(these.begin(), 0);
    }
    std::optional<HaloPlan> plan;
    rank.use("halo", [&](Communicator& /*comm*/) { plan.emplace(plan_.for_rows(strides)); });
    return {std::move(plan).value(), std::move(forms)};  // NOLINT(bugprone-unchecked-optional-access)
  }

  template <HaloPlan::Call call>
  void run(Rank& rank, const Handles& fields, std::optional<std::uintptr_t> stream) {
    const char* operation = HaloPlan::name_of(call);
    if (fields.size() != forms_.size())
      refuse(operation, "the plan has ", forms_.size(), " fields, and the call ", fields.size());
    std::vector<Array> arrays;
    std::vector<ArrayRef> extents;
    for (std::size_t index = 0; index < fields.size(); ++index) {
      const char* name = name_of_field(index, fields.size());
      const Array& array =
          arrays.emplace_back(CallSite{operation, rank.gpu(), stream}, name, fields[index], Use::update);
      forms_[index].check(operation, name, array);
      if (call == HaloPlan::Call::reverse) array.check_basic();
      const DataType type = data_type_for(array.tensor().dtype);
      extents.emplace_back(array.data(), array.extent().size() / size_of(type), type);
    }
    const StreamRef on(reinterpret_cast<CUstream_st*>(stream.value_or(0)));
    rank.use(operation, [&](Communicator& /*comm*/) { plan_.run(call, extents, on); }, Interrupted::fails);
  }

  [[nodiscard]] const Form& first() const { return forms_.front(); }

 private:
  HaloPlan plan_;
  std::vector<Form> forms_;
};

}  // namespace

void bind_halo(nb::module_& module, RankClass& rank) {
  nb::class_<Plan> plan(module, "HaloPlan");
  const auto bind_call = [&](const char* name, auto call) {
    plan.def(name, call, "rank"_a, "fields"_a, "stream"_a.none());
  };
  bind_call("exchange", &Plan::run<HaloPlan::Call::exchange>);
  bind_call("begin", &Plan::run<HaloPlan::Call::begin>);
  bind_call("end", &Plan::run<HaloPlan::Call::end>);
  bind_call("reverse", &Plan::run<HaloPlan::Call::reverse>);
  plan.def("for_rows", &Plan::for_rows, "rank"_a, "rows"_a)
      .def_prop_ro("shape", [](const Plan& self) { return self.first().shape; })
      .def_prop_ro("strides", [](const Plan& self) { return self.first().strides; });
  rank.def("halo", &Plan::make, "fields"_a, "axes"_a, "corners"_a, "algorithm"_a.none(), "max_blocks"_a.none());
}

}  // namespace peerheap::python
