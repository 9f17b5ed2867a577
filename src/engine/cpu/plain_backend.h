#pragma once

#include "engine/cpu/row_stride.h"
#include "engine/cpu/thread_pool.h"
#include "engine/ops/backend.h"

namespace ddp {

// Every operation in its plain form. A reference run trains with it on one thread, the fast backend
// falls back on it, and the tests hold all tuned forms equal to it.
class PlainBackend : public Backend {
 public:
  explicit PlainBackend(int threads = 1) : pool_(threads) {}

  std::string device() const override { return "cpu"; }
  std::string details() const override { return "plain loops"; }
  int row_stride(int cols) const override { return ddp::row_stride(cols); }
  Form form_of(const Op& /*op*/) const override { return Form::plain; }
  void run(const Op& op) override;
  virtual void multiply(const BatchedMatmul& op);  // for the plain forms

  std::shared_ptr<void> allocate(std::size_t bytes) override;
  std::shared_ptr<const void> place(std::shared_ptr<const void> host, std::size_t bytes) override;
  void upload(void* to, const void* host, std::size_t bytes) override;
  void download(void* host, const void* from, std::size_t bytes) override;

 protected:
  ThreadPool pool_;
};

}  // namespace ddp
