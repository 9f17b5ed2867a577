#pragma once

#include "engine/cpu/thread_pool.h"
#include "engine/ops/backend.h"

namespace ddp {

// Every operation in its plain form. --reference trains with it on one thread, the fast backend
// falls back on it, and the tests hold all tuned forms equal to it.
class PlainBackend : public Backend {
 public:
  explicit PlainBackend(int threads = 1) : pool_(threads) {}

  std::string device() const override { return "cpu"; }
  std::string details() const override { return "plain loops"; }
  Form run(const Op& op) override;
  virtual void multiply(const Products& op);  // for the plain forms

  std::shared_ptr<void> allocate(std::size_t bytes) override;
  std::shared_ptr<const void> place(std::shared_ptr<const void> host, std::size_t bytes) override;
  void upload(void* to, const void* host, std::size_t bytes) override;
  void download(void* host, const void* from, std::size_t bytes) override;

 protected:
  ThreadPool pool_;
};

}  // namespace ddp
