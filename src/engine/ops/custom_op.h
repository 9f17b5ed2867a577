#pragma once

#include <new>
#include <stdexcept>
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
// A fusion says `using IsFusion = void`, and needs no run(): only its own backend will meet it.
class CustomOp {
 public:
  template <class Own>
  explicit CustomOp(const Own& op) : methods_(&kMethods<Own>) {
    static_assert(std::is_trivially_copyable_v<Own> && sizeof op <= sizeof bytes_,
                  "an operation is a small struct of tensors and numbers");
    new (bytes_) Own(op);
  }

  const std::type_info& type() const { return methods_->type; }

  bool is_fusion() const { return methods_->is_fusion; }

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
    bool is_fusion;
    void (*declare)(void*, Signature&);
    void (*on_host)(const void*, HostLoops&);
    void (*on_gpu)(const void*, cuda::GpuLoops&);
  };

  template <class Own, class = void>
  struct PlainForm {
    static constexpr bool kIsFusion = false;
    static void on_host(const void* op, HostLoops& on) {
      run_on_host(*static_cast<const Own*>(op), on);
    }
    static void on_gpu(const void* op, cuda::GpuLoops& on) {
      run_on_gpu(*static_cast<const Own*>(op), on);
    }
  };
  template <class Own>
  struct PlainForm<Own, typename Own::IsFusion> {
    static constexpr bool kIsFusion = true;
    [[noreturn]] static void refuse() { throw std::logic_error("a fusion has no plain form"); }
    static void on_host(const void* /*op*/, HostLoops& /*on*/) { refuse(); }
    static void on_gpu(const void* /*op*/, cuda::GpuLoops& /*on*/) { refuse(); }
  };

  template <class Own>
  static void declare_as(void* own, Signature& op) {
    static_cast<Own*>(own)->declare(op);
  }

  template <class Own>
  static constexpr Methods kMethods{typeid(Own), PlainForm<Own>::kIsFusion, declare_as<Own>,
                                    PlainForm<Own>::on_host, PlainForm<Own>::on_gpu};

  const Methods* methods_;
  // A step copies each operation as it replays it, and must not allocate for that.
  alignas(8) unsigned char bytes_[2560];
};

}  // namespace ddp
