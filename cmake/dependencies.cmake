# Debian installs MPI libraries side by side, each with a suffix, and plain mpicxx may be any of them.
# An mpicxx from elsewhere (module load, conda) is the user's choice and wins.
set(DDP_MPI mpich CACHE STRING "Which of the system's MPI libraries to use: mpich or openmpi")
find_program(DDP_PLAIN_MPICXX mpicxx)
if(NOT MPI_CXX_COMPILER AND NOT DEFINED ENV{MPI_HOME} AND EXISTS /usr/bin/mpicxx.${DDP_MPI}
   AND (NOT DDP_PLAIN_MPICXX OR DDP_PLAIN_MPICXX MATCHES "^(/usr)?/bin/"))
  set(MPI_CXX_COMPILER /usr/bin/mpicxx.${DDP_MPI} CACHE FILEPATH "")
  set(MPIEXEC_EXECUTABLE /usr/bin/mpiexec.${DDP_MPI} CACHE FILEPATH "")
endif()
set(MPI_CXX_SKIP_MPICXX ON)
find_package(MPI REQUIRED COMPONENTS CXX)
# Debian's wrapper passes on the flags that MPICH itself was built with.
set_property(TARGET MPI::MPI_CXX PROPERTY INTERFACE_COMPILE_OPTIONS "")

find_package(CLI11 2.1 REQUIRED)
find_package(CURL REQUIRED)
find_package(fmt REQUIRED)
find_package(nlohmann_json 3.9 REQUIRED)
find_package(OpenMP REQUIRED)
find_package(OpenSSL REQUIRED COMPONENTS Crypto)
find_package(Threads REQUIRED)
# oneDNN's own CMake package asks for OpenCL's headers, which its CPU code does not need.
find_library(DNNL_LIBRARY dnnl REQUIRED)
find_path(DNNL_INCLUDE_DIR dnnl.h REQUIRED)
find_package(PkgConfig REQUIRED)
pkg_check_modules(deflate REQUIRED IMPORTED_TARGET libdeflate)
pkg_check_modules(highway REQUIRED IMPORTED_TARGET libhwy>=1.0.3)
