// Plans for dispatch and combine. Their arrays are row-major, and have exactly the shapes of the package's docs.
#include <nanobind/stl/vector.h>

#include <deque>

#include "operation.hpp"
#include "ops/experts/plan.hpp"

namespace peerheap::python {
namespace {

using namespace nb::literals;
using detail::ExpertPlan;

/// The arrays of one call.
class ExpertArrays {
 public:
  using Shape = std::vector<std::int64_t>;

  ExpertArrays(const Operation& call, const ExpertPlan& plan) : call_(call), plan_(plan) {}

  ArrayRef add(const char* name, nb::handle value, Use use, const Shape& shape) {
    const Array& array = arrays_.emplace_back(call_.array(name, value, use));
    return checked(array, shape);
  }

  std::optional<ArrayRef> add_unless_none(const char* name, nb::handle value, Use use, const Shape& shape) {
    return value.is_none() ? std::nullopt : std::optional(add(name, value, use, shape));
  }

  /// The array that says how many tokens there are.
  ArrayRef add_tokens(const char* name, nb::handle value, Use use) {
    const Array& array = arrays_.emplace_back(call_.array(name, value, use));
    if (array.tensor().ndim != 2)
      refuse(call_.name(), name, " has shape ", tuple_text(array.geometry().shape()), ", and must have (tokens, ",
             hidden(), ')');
    tokens_ = array.tensor().shape[0];
    return checked(array, {tokens_, hidden()});
  }

  [[nodiscard]] std::int64_t hidden() const { return static_cast<std::int64_t>(plan_.options().hidden); }
  [[nodiscard]] Shape choices() const { return {tokens_, plan_.options().top_k}; }
  [[nodiscard]] Shape parts() const { return {tokens_, plan_.options().top_k, hidden()}; }
  [[nodiscard]] Shape experts() const { return {static_cast<std::int64_t>(plan_.local_experts())}; }
  [[nodiscard]] Shape route() const { return {static_cast<std::int64_t>(plan_.route_size())}; }

  [[nodiscard]] Shape rows(std::int64_t width) const {
    Shape shape = plan_.options().layout == ExpertLayout::padded ? experts() : Shape{};
    shape.insert(shape.end(), {static_cast<std::int64_t>(plan_.capacity()), width});
    return shape;
  }

 private:
  static ArrayRef checked(const Array& array, const Shape& shape) {
    array.check_shape(shape);
    array.check_row_major();
    return array.elements();
  }

  const Operation& call_;
  const ExpertPlan& plan_;
  std::deque<Array> arrays_;
  std::int64_t tokens_ = 0;
};

ExpertPlan plan_experts(Rank& rank, nb::handle num_experts, nb::handle top_k, nb::handle hidden, nb::handle max_tokens,
                        std::string_view dtype, nb::handle layout, nb::handle capacity, nb::handle alignment, bool fp8,
                        nb::handle max_blocks) {
  const Operation call("experts", rank, std::nullopt);
  const ExpertOptions options = rank.check_for_all(call.name(), [&] {
    return ExpertOptions{call.integer("num_experts", num_experts),
                         call.integer("top_k", top_k),
                         call.integer<std::size_t>("hidden", hidden),
                         call.integer<std::size_t>("max_tokens", max_tokens),
                         data_type_for(dtype_named(call.name(), dtype)),
                         call.choice<ExpertLayout>("layout", layout),
                         call.integer<std::size_t>("capacity", capacity),
                         call.integer<std::size_t>("alignment", alignment),
                         fp8,
                         call.integer("max_blocks", max_blocks)};
  });
  std::optional<ExpertPlan> plan;
  rank.use(call.name(), [&](Communicator& comm) { plan.emplace(detail::context_of(comm), options); });
  return std::move(plan).value();  // NOLINT(bugprone-unchecked-optional-access)
}

void dispatch_tokens(ExpertPlan& plan, Rank& rank, int half, nb::handle x, nb::handle expert_ids, nb::handle weights,
                     nb::handle tokens, nb::handle offsets, nb::handle counts, nb::handle route, nb::handle scales,
                     Stream stream) {
  const Operation call("experts.dispatch", rank, stream);
  ExpertArrays given(call, plan);
  const std::int64_t groups = given.hidden() / std::int64_t{fp8_group};
  const DispatchArrays arrays{
      given.add_tokens("x", x, Use::read),
      given.add("expert_ids", expert_ids, Use::read, given.choices()),
      {given.add("tokens", tokens, Use::write, given.rows(given.hidden())),
       given.add("offsets", offsets, Use::write, given.experts()),
       given.add("counts", counts, Use::write, given.experts()), given.add("route", route, Use::write, given.route()),
       given.add_unless_none("scales", scales, Use::write, given.rows(groups)).value_or(ArrayRef())},
      given.add_unless_none("weights", weights, Use::read, given.choices())};
  call.run([&](Communicator& /*comm*/, StreamRef on) { plan.run(arrays, static_cast<ops::Half>(half), on); });
}

void combine_rows(ExpertPlan& plan, Rank& rank, int half, nb::handle route, nb::handle expert_out, nb::handle weights,
                  nb::handle out, nb::handle parts, Stream stream) {
  const Operation call("experts.combine", rank, stream);
  ExpertArrays given(call, plan);
  const ArrayRef output = given.add_tokens("out", out, Use::write);
  const CombineArrays arrays{given.add("route", route, Use::read, given.route()),
                             given.add("expert_out", expert_out, Use::read, given.rows(given.hidden())),
                             given.add_unless_none("weights", weights, Use::read, given.choices()), output,
                             given.add_unless_none("parts", parts, Use::write, given.parts())};
  call.run([&](Communicator& /*comm*/, StreamRef on) { plan.run(arrays, static_cast<ops::Half>(half), on); });
}

}  // namespace

void bind_experts(nb::module_& module, RankClass& rank) {
  nb::class_<ExpertPlan>(module, "ExpertPlan")
      .def("dispatch", &dispatch_tokens, "rank"_a, "half"_a, "x"_a.none(), "expert_ids"_a.none(), "weights"_a.none(),
           "tokens"_a.none(), "offsets"_a.none(), "counts"_a.none(), "route"_a.none(), "scales"_a.none(),
           "stream"_a.none())
      .def("combine", &combine_rows, "rank"_a, "half"_a, "route"_a.none(), "expert_out"_a.none(), "weights"_a.none(),
           "out"_a.none(), "parts"_a.none(), "stream"_a.none())
      .def_prop_ro("first_expert", &ExpertPlan::first_expert)
      .def_prop_ro("local_experts", &ExpertPlan::local_experts)
      .def_prop_ro("capacity", &ExpertPlan::capacity)
      .def_prop_ro("route_size", &ExpertPlan::route_size)
      .def_prop_ro("workspace_bytes", &ExpertPlan::workspace_bytes);
  rank.def("experts", &plan_experts, "num_experts"_a.none(), "top_k"_a.none(), "hidden"_a.none(), "max_tokens"_a.none(),
           "dtype"_a, "layout"_a.none(), "capacity"_a.none(), "alignment"_a.none(), "fp8"_a, "max_blocks"_a.none());
}

}  // namespace peerheap::python
