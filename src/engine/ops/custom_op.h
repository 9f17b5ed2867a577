#pragma once

#include <new>
#include <type_traits>
#include <typeinfo>

#include "engine/ops/signature.h"

namespace ddp {
namespace cuda {
struct GpuLoops;
}

// An operation's plain form. cpu/host_loops.h defines the first and gpu_form.h the second, and some
// file of the program must instantiate both.
template <class Own>
void run_on_host(const Own& op, HostLoops& on);
template <class Own>
void run_on_gpu(const Own& op, cuda::GpuLoops& on);

// Holds any operation that the engine does not list: a program's own, or a backend's fusion.
// A fusion has no run(), since only the backend that made it will meet it.
class CustomOp {
 public:
  template <class Own>
  explicit CustomOp(const Own& op) : methods_(&kMethods<Own>) {
    static_assert(std::is_trivially_copyable_v<Own> && sizeof op <= sizeof bytes_,
                  "an operation is a small struct of tensors and numbers");
    new (bytes_) Own(op);
  }

  const std::type_info& type() const { return methods_->type; }

  // Null if it holds another.
  template <class Own>
  const Own* get_if() const {
    return methods_ == &kMethods<Own> ? reinterpret_cast<const Own*>(bytes_) : nullptr;
  }

  void declare(Signature& op) { methods_->declare(bytes_, op); }
  void run(HostLoops& on) const { methods_->on_host(bytes_, on); }
  void run(cuda::GpuLoops& on) const { methods_->on_gpu(bytes_, on); }

 private:
  struct Methods {
    const std::type_info& type;
    void (*declare)(void*, Signature&);
    void (*on_host)(const void*, HostLoops&);
    void (*on_gpu)(const void*, cuda::GpuLoops&);
  };

  template <class Own, class = void>
  struct HasPlainForm : std::false_type {};
  template <class Own>
  struct HasPlainForm<Own, decltype(std::declval<Own>().run(std::declval<HostLoops&>()))>
      : std::true_type {};

  template <class Own>
  static constexpr Methods kMethods{
      typeid(Own), [](void* own, Signature& op) { static_cast<Own*>(own)->declare(op); },
      []([[maybe_unused]] const void* own, [[maybe_unused]] HostLoops& on) {
        if constexpr (HasPlainForm<Own>::value) run_on_host(*static_cast<const Own*>(own), on);
      },
      []([[maybe_unused]] const void* own, [[maybe_unused]] cuda::GpuLoops& on) {
        if constexpr (HasPlainForm<Own>::value) run_on_gpu(*static_cast<const Own*>(own), on);
      }};

  const Methods* methods_;
  // A step copies each operation as it replays it, and must not allocate for that.
  alignas(8) unsigned char bytes_[1344];
};

}  // namespace ddp
