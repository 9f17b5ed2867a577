#include "app/settings/command_line.h"

#include <curl/curl.h>
#include <fmt/format.h>
#include <libdeflate.h>
#include <openssl/crypto.h>
#include <png.h>

#include <jconfig.h>

#include "build_info.h"
#include "engine/cpu/fast_backend.h"
#include "engine/launch/mpi_library.h"
#include "engine/ops/gpu.h"

namespace ddp {

std::string version_text() {
  const GpuReport gpus = inspect_gpus(/*local_rank=*/0, /*ranks=*/1);
  const std::string cuda = gpu_build();
  constexpr int kJpeg = LIBJPEG_TURBO_VERSION_NUMBER;
  return fmt::format(
      "ddp_mnist {}\nbackends: cpu ({}){}\nGPUs: {}\nlibraries: {}, Highway {}, libdeflate {}, "
      "libcurl {}, OpenSSL {}, libpng {}, libjpeg-turbo {}.{}.{}",
      kVersion, make_fast_backend(1)->details(),
      cuda.empty() ? "" : ", cuda (built with " + cuda + ")",
      gpus.problem.empty() ? std::to_string(gpus.uuids.size()) : "0, because " + gpus.problem,
      mpi_version(), kHighwayVersion, LIBDEFLATE_VERSION_STRING,
      curl_version_info(CURLVERSION_NOW)->version, OPENSSL_VERSION_STR, png_get_libpng_ver(nullptr),
      kJpeg / 1000000, kJpeg / 1000 % 1000, kJpeg % 1000);
}

}  // namespace ddp
