#include "ops/ops.h"

#include <cxxabi.h>

#include <cstdlib>
#include <memory>
#include <typeinfo>
#include <vector>

#include "base/fields.h"

namespace onefit {
namespace {

std::string unqualified_name(const std::type_info& type) {
  constexpr std::string_view kNamespace = "onefit::";
  const std::unique_ptr<char, decltype(&std::free)> demangled(
      abi::__cxa_demangle(type.name(), nullptr, nullptr, nullptr), &std::free);
  std::string name = demangled.get();
  for (size_t at = 0; (at = name.find(kNamespace, at)) != std::string::npos;) name.erase(at, kNamespace.size());
  return name;
}

std::string format(const Tensor& t) {
  if (!t && t.count() == 0) return "none";
  return concat(name_of(t.dtype), "[", t.rows, ", ", t.cols, t.stride == t.cols ? "" : concat("; ", t.stride), "]@",
                t.data);
}

template <class T>
std::string format(const T& value) {
  std::vector<std::string> parts;
  if constexpr (std::is_enum_v<T> || std::is_integral_v<T>) {
    return std::to_string(static_cast<int64_t>(value));
  } else if constexpr (std::is_floating_point_v<T>) {
    return concat(value);
  } else if constexpr (requires { value.has_value(); }) {
    return value ? format(*value) : "none";
  } else if constexpr (requires { value.valueless_by_exception(); }) {
    return std::visit([](const auto& held) { return format(held); }, value);
  } else if constexpr (std::ranges::range<T>) {
    for (const auto& item : value) parts.push_back(format(item));
    return concat("[", join(parts), "]");
  } else {
    with_fields(value, [&parts](const auto&... fields) { (parts.push_back(format(fields)), ...); });
    return concat(unqualified_name(typeid(T)), "(", join(parts), ")");
  }
}

}  // namespace

OpInfo info_of(const Op& op, const Target& target) {
  return std::visit([&target](const auto& arguments) { return op_info(arguments, target); }, op);
}

std::string format_op(const Op& op) {
  return std::visit([](const auto& arguments) { return format(arguments); }, op);
}

}  // namespace onefit
