cmake_minimum_required(VERSION 3.22)
project(ddp_mnist VERSION 0.4.0 LANGUAGES CXX)

option(DDP_CUDA "Build the CUDA backend if the toolkit is found" ON)
option(DDP_TESTS "Build the tests" OFF)
option(DDP_WERROR "Make warnings errors" OFF)
option(DDP_SANITIZE "Build with AddressSanitizer and UndefinedBehaviorSanitizer" OFF)
# The libraries' templates are most of the compiler's work, so files share it.
option(CMAKE_UNITY_BUILD "Compile the files of a folder as one" ON)
set(CMAKE_UNITY_BUILD_BATCH_SIZE 0)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;$<$<BOOL:${DDP_WERROR}>:-Werror>>")

include(cmake/dependencies.cmake)
include(cmake/cuda.cmake)
set(gpu_library ddp_no_cuda)
set(backends cpu)
if(DDP_HAS_CUDA)
  set(gpu_library ddp_cuda)
  set(backends "cpu, cuda")
  if(NOT DDP_NCCL_INCLUDE_DIR)
    string(APPEND backends " (one GPU: NCCL was not found; install it or set NCCL_HOME)")
  endif()
  if(NOT DDP_CUDNN_INCLUDE_DIR)
    string(APPEND backends " (no cnn or resnet18 on GPUs: cuDNN was not found; install it or set CUDNN_HOME)")
  endif()
elseif(DDP_CUDA AND DDP_NVCC)
  string(APPEND backends " (nvcc was found but not cuBLAS, so no GPUs: install it or set CUBLAS_HOME)")
endif()
set(DDP_BACKENDS "${backends}" CACHE INTERNAL "For the last line of make")

# Before the sanitizers, which would blame the probe for MPI's leaks.
add_executable(mpi_probe EXCLUDE_FROM_ALL cmake/mpi_probe.cpp)
target_link_libraries(mpi_probe PRIVATE MPI::MPI_CXX)

if(DDP_SANITIZE)
  # -Og compiles as soon as -O0 and runs faster, but GCC then sees unset values where there are none.
  add_compile_options(-Og -g1 -fsanitize=address,undefined -fno-sanitize-recover=all
    $<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized>)
  # Each test is a process, which would spend half its start on relocating the sanitizers' tables.
  add_link_options(-fsanitize=address,undefined $<$<STREQUAL:$<TARGET_PROPERTY:TYPE>,EXECUTABLE>:-no-pie>)
endif()

file(READ data/catalogue.json CATALOGUE_JSON)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS data/catalogue.json)
configure_file(cmake/build_info.h.in generated/build_info.h @ONLY)

add_library(all_but_mpi INTERFACE)
target_include_directories(all_but_mpi INTERFACE src ${PROJECT_BINARY_DIR}/generated)
target_link_libraries(all_but_mpi INTERFACE
  CLI11::CLI11 CURL::libcurl Iconv::Iconv JPEG::JPEG OpenMP::OpenMP_CXX OpenSSL::Crypto PNG::PNG
  Threads::Threads fmt::fmt hwy::hwy nlohmann_json::nlohmann_json tomlplusplus::tomlplusplus
  GIF::GIF LibArchive::LibArchive TIFF::TIFF ZLIB::ZLIB ${DEFLATE_LIBRARY} ${UTF8PROC_LIBRARY}
  ${WEBP_DEMUX_LIBRARY})
target_include_directories(all_but_mpi SYSTEM INTERFACE
  ${DEFLATE_INCLUDE_DIR} ${UTF8PROC_INCLUDE_DIR} ${WEBP_INCLUDE_DIR})

file(GLOB_RECURSE sources RELATIVE ${PROJECT_SOURCE_DIR} CONFIGURE_DEPENDS src/*.cpp)
list(FILTER sources EXCLUDE REGEX "/main\\.cpp$")
foreach(file ${sources})
  if(file MATCHES "^src/[^/]+/([^/]+)/")
    set_source_files_properties(${file} PROPERTIES UNITY_GROUP ${CMAKE_MATCH_1})
  endif()
endforeach()

# A model's file needs no entry anywhere, and may give its helpers any names.
file(GLOB models CONFIGURE_DEPENDS src/app/models/*.cpp)
set_source_files_properties(${models} PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
list(TRANSFORM models REPLACE ".*/(.*)\\.cpp" "\\1_models()")
list(JOIN models ", " MODEL_FAMILIES)
configure_file(cmake/models.cpp.in generated/models.cpp @ONLY)
list(APPEND sources ${PROJECT_BINARY_DIR}/generated/models.cpp)

# Highway includes these files once for each instruction set.
set_source_files_properties(src/engine/cpu/fast_backend.cpp src/engine/cpu/image_kernels.cpp src/engine/cpu/token_kernels.cpp
  PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
# Only these include mpi.h. The tests replace them, to link another MPI.
set(mpi_sources src/engine/launch/mpi_library.cpp src/engine/dist/world.cpp)
set_source_files_properties(${mpi_sources} PROPERTIES UNITY_GROUP mpi)

# No time is spent in these folders, and -O1 compiles them faster.
set(cold_sources ${sources})
list(FILTER cold_sources INCLUDE REGEX "^src/app/(check|commands|job|model_files|models|output|settings|tasks)/")
list(REMOVE_ITEM sources ${cold_sources})
add_library(ddp_cold OBJECT ${cold_sources})
target_link_libraries(ddp_cold PRIVATE all_but_mpi MPI::MPI_CXX)  # clang-tidy reads src/ with its flags

add_library(ddp STATIC ${sources} $<TARGET_OBJECTS:ddp_cold>)
target_link_libraries(ddp PUBLIC all_but_mpi MPI::MPI_CXX)
# These change no value. Without them, GCC vectorises no plain loop that is long or has a choice in it.
set_source_files_properties(src/engine/cpu/plain_backend.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON
  COMPILE_OPTIONS "$<$<CXX_COMPILER_ID:GNU>:-fno-trapping-math;--param=max-unswitch-insns=200>")
# Where the headers take longer than the optimiser, each library is one unit. A Quick build has no -O.
if(NOT DDP_SANITIZE AND NOT CMAKE_BUILD_TYPE STREQUAL "Quick")
  set_target_properties(ddp ddp_cold PROPERTIES UNITY_BUILD_MODE GROUP)
  target_compile_options(ddp_cold PRIVATE $<$<CONFIG:Release>:-O1>)
endif()

add_subdirectory(cuda)

add_library(ddp_main OBJECT src/app/main.cpp)
target_link_libraries(ddp_main PUBLIC ddp)
add_executable(ddp_mnist)
target_link_libraries(ddp_mnist PRIVATE ddp_main ${gpu_library})

# The same for scripts/bundle. It looks for libraries beside itself, and never in this checkout. The
# older kind of search path serves the libraries' own needs too.
add_executable(ddp_mnist_installed EXCLUDE_FROM_ALL)
target_link_libraries(ddp_mnist_installed PRIVATE ddp_main ${gpu_library})
target_link_options(ddp_mnist_installed PRIVATE LINKER:--disable-new-dtags)
set_target_properties(ddp_mnist_installed PROPERTIES BUILD_WITH_INSTALL_RPATH ON
  INSTALL_RPATH $ORIGIN/../lib/ddp_mnist INSTALL_RPATH_USE_LINK_PATH ON)

add_executable(fma_peak EXCLUDE_FROM_ALL bench/fma_peak.cpp)
target_include_directories(fma_peak PRIVATE . src)
target_link_libraries(fma_peak PRIVATE hwy::hwy)

if(DDP_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
