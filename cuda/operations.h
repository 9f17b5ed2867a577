#pragma once

#include <set>

#include "cuda/blas.h"
#include "cuda/conv_fusion.h"
#include "cuda/convolver.h"

namespace ddp::cuda {

// Beside those that an operation's signature names, these kernels must prove themselves.
constexpr const char* kMatmulKernel = "cuBLASLt";
constexpr const char* kCrossEntropyKernel = "CrossEntropy";
constexpr const char* kEmbeddingKernel = "Embedding";
constexpr const char* kUpdateKernel = "Update";

// Queues operations: by cuBLAS, cuDNN or a tuned kernel where there is one, and else in plain form.
class Operations {
 public:
  Operations(Stream& stream, Precision precision, GpuSize gpu, Backend& memory)
      : stream_(stream),
        precision_(precision),
        gpu_(gpu),
        memory_(memory),
        scratch_(memory.make<Scratch>()),
        blas_(stream, precision, scratch_.get(), memory) {}

  // Throws, with the fix, if a library that they need is missing.
  void prepare(const Ops& ops);

  Blas& blas() { return blas_; }

  void avoid(const std::string& kernel);
  bool uses(std::string_view kernel) const { return avoided_.count(kernel) == 0; }

  // The one that must prove itself for the operation, if any.
  const char* kernel_of(Op op) const;

  Form form_of(const Op& op) const;
  void run(const Op& op);

 private:
  struct Forms;

  void run_on_second_stream(const OnSecondStream& work);

  Stream& stream_;
  Precision precision_;
  GpuSize gpu_;
  Backend& memory_;
  std::shared_ptr<Scratch> scratch_;
  Blas blas_;
  std::unique_ptr<Convolver> convolver_;
  std::set<std::string, std::less<>> avoided_;
  std::optional<Stream> second_stream_;
  std::unique_ptr<Operations> second_;
};

}  // namespace ddp::cuda
