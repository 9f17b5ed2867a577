#include "cpu/large_gemm.h"

#include <dnnl.h>
#include <omp.h>

#include <new>

#include "util/error.h"

namespace ddp {

void large_gemm(Matrix x, Matrix weight, Matrix y, int threads) {
  omp_set_num_threads(threads);
  const dnnl_status_t status =
      dnnl_sgemm('N', 'T', y.rows, y.cols, x.cols, /*alpha=*/1, x.data, x.stride(), weight.data,
                 weight.stride(), /*beta=*/0, y.data, y.stride());
  if (status == dnnl_out_of_memory) throw std::bad_alloc();
  if (status != dnnl_success) {
    throw failure("oneDNN's sgemm failed with status {}. --reference does without it.",
                  static_cast<int>(status));
  }
}

}  // namespace ddp
