#include "engine/ops/op.h"

#include <cxxabi.h>

#include <cstdlib>
#include <memory>

namespace ddp {

std::string name_of_type(const std::type_info& type) {
  const std::unique_ptr<char, decltype(&std::free)> demangled(
      abi::__cxa_demangle(type.name(), nullptr, nullptr, nullptr), std::free);
  std::string name = demangled.get();
  for (size_t end = 0; (end = name.rfind("::")) != std::string::npos;) {
    const size_t start = name.find_last_of("<, ", end) + 1;
    name.erase(start, end + 2 - start);
  }
  std::erase(name, ' ');
  return name;
}

Signature Op::signature() & {
  Signature signature;
  std::visit([&](auto& own) { own.declare(signature); }, own_);
  return signature;
}

std::string name_of(const Op& op) {
  Op copy = op;
  const Signature signature = copy.signature();
  std::string name = op.visit([]<class Own>(const Own& own) {
    if constexpr (std::is_same_v<Own, Collective>) return std::string(own.name);
    if constexpr (std::is_same_v<Own, CustomOp>) return name_of_type(own.type());
    return name_of_type(typeid(Own));
  });
  for (const char* stage : signature.fused_stages) {
    if (stage != nullptr) name += std::string("+") + stage;
  }
  return name;
}

}  // namespace ddp
