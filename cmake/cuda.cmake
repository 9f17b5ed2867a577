# Looks for the CUDA toolkit, cuBLAS, cuDNN and NCCL. Sets DDP_HAS_CUDA, and DDP_CUDNN_INCLUDE_DIR and
# DDP_NCCL_INCLUDE_DIR if those are there. gpu_backend names the library of cuda/ to link.
set(DDP_HAS_CUDA OFF)
set(gpu_backend ddp_no_cuda)
unset(DDP_ABSENT CACHE)
if(NOT DDP_CUDA)
  return()
endif()
find_program(DDP_NVCC NAMES ${CMAKE_CUDA_COMPILER} $ENV{CUDACXX} nvcc HINTS ENV CUDA_HOME ENV CUDA_PATH ENV CUDA_ROOT
  PATHS /usr/local/cuda PATH_SUFFIXES bin)
if(NOT DDP_NVCC)
  return()
endif()

# Machine code for the first architecture of each generation from Volta on, which the rest of that
# generation runs too; and PTX of the newest, from which the driver compiles for later GPUs.
execute_process(COMMAND ${DDP_NVCC} --list-gpu-code OUTPUT_VARIABLE offered)
string(REGEX MATCHALL "[0-9]+" offered "${offered}")
list(SORT offered COMPARE NATURAL)
set(architectures "")
set(next_generation 70)
foreach(architecture ${offered})
  if(architecture GREATER_EQUAL next_generation)
    list(APPEND architectures ${architecture}-real)
    set(newest ${architecture})
    math(EXPR next_generation "${architecture} / 10 * 10 + 10")
  endif()
endforeach()
list(APPEND architectures ${newest}-virtual)
if(NOT "$ENV{CUDAARCHS}" STREQUAL "")
  set(CMAKE_CUDA_ARCHITECTURES $ENV{CUDAARCHS})
elseif(PROJECT_IS_TOP_LEVEL OR NOT CMAKE_CUDA_ARCHITECTURES)  # a parent project may have chosen
  set(CMAKE_CUDA_ARCHITECTURES ${architectures})
endif()

set(CMAKE_CUDA_COMPILER ${DDP_NVCC})
set(CMAKE_CUDA_STANDARD 17)
enable_language(CUDA)
find_package(CUDAToolkit REQUIRED)

# find_nvidia(NAME HEADER FILE...) sets DDP_NAME_INCLUDE_DIR and DDP_NAME_LIBRARY. `module load` tells
# of a library by its own variable, by CMAKE_PREFIX_PATH, or by the compiler's. PyPI's packages have
# no file without a version, and must still win over a later folder's.
function(find_nvidia name header)
  set(own HINTS ENV ${name}_HOME ENV ${name}_ROOT ENV ${name}_PATH ENV ${name}_DIR NO_DEFAULT_PATH)
  set(others HINTS ENV CPATH ENV LIBRARY_PATH ENV LD_LIBRARY_PATH
    ${CUDAToolkit_INCLUDE_DIRS} ${CUDAToolkit_LIBRARY_DIR})
  foreach(places own others)  # CMAKE_PREFIX_PATH would come before any hint
    find_path(DDP_${name}_INCLUDE_DIR ${header} ${${places}} PATH_SUFFIXES include)
    find_library(DDP_${name}_LIBRARY NAMES ${ARGN} NAMES_PER_DIR ${${places}} PATH_SUFFIXES lib lib64)
  endforeach()
endfunction()
find_nvidia(CUBLAS cublas_v2.h cublas libcublas.so.${CUDAToolkit_VERSION_MAJOR})
find_nvidia(CUDNN cudnn.h cudnn libcudnn.so.9 libcudnn.so.8)
find_nvidia(NCCL nccl.h nccl libnccl.so.2)
find_path(DDP_NVTX_INCLUDE_DIR nvtx3/nvToolsExt.h HINTS ${CUDAToolkit_INCLUDE_DIRS} NO_DEFAULT_PATH)
if(NOT DDP_CUBLAS_INCLUDE_DIR)
  return()
endif()
set(DDP_HAS_CUDA ON)
set(gpu_backend ddp_cuda)

# The toolkit's own folder comes last, since it may hold other versions of the same headers.
set(folders ${DDP_NCCL_INCLUDE_DIR} ${DDP_CUDNN_INCLUDE_DIR} ${DDP_CUBLAS_INCLUDE_DIR})
list(FILTER folders EXCLUDE REGEX "-NOTFOUND$")
list(REMOVE_ITEM folders ${CUDAToolkit_INCLUDE_DIRS})
add_library(ddp_cuda_headers INTERFACE)
target_include_directories(ddp_cuda_headers SYSTEM INTERFACE ${folders} ${CUDAToolkit_INCLUDE_DIRS})
target_compile_definitions(ddp_cuda_headers INTERFACE $<$<BOOL:${DDP_NVTX_INCLUDE_DIR}>:DDP_NVTX>)

# What an older or partial toolkit leaves out, for the end of make's output.
set(absent "")
if(DDP_CUDNN_INCLUDE_DIR)
  file(STRINGS ${DDP_CUDNN_INCLUDE_DIR}/cudnn_version.h cudnn REGEX "^#define CUDNN_(MAJOR|MINOR) ")
  string(REGEX MATCHALL "[0-9]+" cudnn "${cudnn}")
  list(JOIN cudnn . cudnn)
  if(cudnn VERSION_LESS 9.8)
    list(APPEND absent "cuDNN ${cudnn} ranks no engines without a GPU, so that test is skipped.")
  endif()
endif()
if(NOT DDP_NVTX_INCLUDE_DIR)
  list(APPEND absent "NVTX was not found, so Nsight shows no named ranges.")
endif()
if(newest LESS 100)
  list(APPEND absent "CUDA ${CUDAToolkit_VERSION_MAJOR}.${CUDAToolkit_VERSION_MINOR} knows no Blackwell GPU, so there the driver compiles the kernels at start-up.")
endif()
list(JOIN absent " " absent)
set(DDP_ABSENT "${absent}" CACHE INTERNAL "")
