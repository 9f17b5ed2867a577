#pragma once

#include "engine/ops/backend.h"

namespace ddp {

// Makes another backend's lists, but takes no memory and runs nothing. A model, an optimizer and a
// step take all their memory when they are made, so making them on this one counts it.
class CountingBackend final : public Backend {
 public:
  explicit CountingBackend(Backend& real) : real_(real) {}

  std::string device() const override { return real_.device(); }
  std::string details() const override { return real_.details(); }
  int row_stride(int cols) const override { return real_.row_stride(cols); }
  int row_multiple() const override { return real_.row_multiple(); }
  size_t evaluation_bytes() const override { return real_.evaluation_bytes(); }
  bool has_chains() const override { return real_.has_chains(); }
  AttentionForm attention_form(const Tensor& y, int heads) const override {
    return real_.attention_form(y, heads);
  }
  void rewrite(OpList& list) override { real_.rewrite(list); }
  void rewrite_step(OpList& step) override { real_.rewrite_step(step); }
  void prepare_step(const OpList& step) override { real_.prepare_step(step); }
  std::optional<KernelFault> prove_kernels(Backend& host) override {
    return real_.prove_kernels(host);
  }
  void avoid_kernel(const std::string& kernel) override { real_.avoid_kernel(kernel); }
  Form form_of(const Op& op) const override { return real_.form_of(op); }
  void run(const Op& /*op*/) override {}

  std::shared_ptr<void> allocate(size_t bytes) override {
    total_bytes += static_cast<double>(bytes);
    return nullptr;
  }
  std::shared_ptr<const void> place(std::shared_ptr<const void> /*host*/, size_t bytes) override {
    return allocate(bytes);
  }
  void upload(void* /*to*/, const void* /*host*/, size_t /*bytes*/) override {}
  void download(void* /*host*/, const void* /*from*/, size_t /*bytes*/) override {}

  double total_bytes = 0;

 private:
  Backend& real_;
};

}  // namespace ddp
