# Looks for the CUDA toolkit, cuBLAS, cuDNN and NCCL. Sets DDP_HAS_CUDA, and DDP_CUDNN_INCLUDE_DIR and
# DDP_NCCL_INCLUDE_DIR if those are there.
set(DDP_HAS_CUDA OFF)
if(NOT DDP_CUDA)
  return()
endif()
find_program(DDP_NVCC NAMES $ENV{CUDACXX} nvcc HINTS ENV CUDA_HOME ENV CUDA_PATH ENV CUDA_ROOT
  PATHS /usr/local/cuda PATH_SUFFIXES bin)
if(NOT DDP_NVCC)
  return()
endif()

# Machine code for the first architecture of each generation from Volta on, which the rest of that
# generation runs too; and PTX of the newest, from which the driver compiles for later GPUs.
execute_process(COMMAND ${DDP_NVCC} --list-gpu-code OUTPUT_VARIABLE offered)
string(REGEX MATCHALL "[0-9]+" offered "${offered}")
list(SORT offered COMPARE NATURAL)
set(CMAKE_CUDA_ARCHITECTURES "")
set(next_generation 70)
foreach(architecture ${offered})
  if(architecture GREATER_EQUAL next_generation)
    list(APPEND CMAKE_CUDA_ARCHITECTURES ${architecture}-real)
    set(newest ${architecture})
    math(EXPR next_generation "${architecture} / 10 * 10 + 10")
  endif()
endforeach()
list(APPEND CMAKE_CUDA_ARCHITECTURES ${newest}-virtual)
if(NOT "$ENV{CUDAARCHS}" STREQUAL "")
  set(CMAKE_CUDA_ARCHITECTURES $ENV{CUDAARCHS})
endif()

set(CMAKE_CUDA_COMPILER ${DDP_NVCC})
set(CMAKE_CUDA_STANDARD 17)
enable_language(CUDA)
find_package(CUDAToolkit REQUIRED)

# `module load` tells of a library by its own variable, by CMAKE_PREFIX_PATH, or by the compiler's.
set(toolkit ENV CPATH ENV LIBRARY_PATH ENV LD_LIBRARY_PATH
  ${CUDAToolkit_INCLUDE_DIRS} ${CUDAToolkit_LIBRARY_DIR})
find_path(DDP_CUBLAS_INCLUDE_DIR cublas_v2.h HINTS ${toolkit} ENV CUBLAS_HOME PATH_SUFFIXES include)
find_library(DDP_CUBLAS_LIBRARY NAMES cublas libcublas.so.${CUDAToolkit_VERSION_MAJOR}
  HINTS ${toolkit} ENV CUBLAS_HOME PATH_SUFFIXES lib lib64)
if(DDP_CUBLAS_INCLUDE_DIR)
  set(DDP_HAS_CUDA ON)
endif()

set(cudnn_homes ENV CUDNN_HOME ENV CUDNN_ROOT ENV CUDNN_PATH ENV CUDNN_DIR ${toolkit})
find_path(DDP_CUDNN_INCLUDE_DIR cudnn.h HINTS ${cudnn_homes} PATH_SUFFIXES include)
find_library(DDP_CUDNN_LIBRARY NAMES cudnn libcudnn.so.9 libcudnn.so.8 HINTS ${cudnn_homes}
  PATH_SUFFIXES lib lib64)

set(nccl_homes ENV NCCL_HOME ENV NCCL_ROOT ENV NCCL_DIR ${toolkit})
find_path(DDP_NCCL_INCLUDE_DIR nccl.h HINTS ${nccl_homes} PATH_SUFFIXES include)
find_library(DDP_NCCL_LIBRARY NAMES nccl libnccl.so.2 HINTS ${nccl_homes} PATH_SUFFIXES lib lib64)
