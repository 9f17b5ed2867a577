# A program links one of two libraries: ddp_no_cuda, or ddp_cuda where the toolkit is found.
# Clusters run old toolkits, so this folder is C++17.
set(CMAKE_CXX_STANDARD 17)
include_directories(${PROJECT_SOURCE_DIR} ${PROJECT_SOURCE_DIR}/src)
link_libraries(fmt::fmt)

add_library(ddp_no_cuda OBJECT no_cuda.cpp)
if(NOT DDP_HAS_CUDA)
  return()
endif()

add_library(ddp_cuda OBJECT
  backend.cpp blas.cpp elementwise.cu inspect.cpp libraries.cpp reductions.cu runtime.cpp)
target_link_libraries(ddp_cuda PUBLIC CUDA::cudart_static ${CMAKE_DL_LIBS})
set(for_nvcc -Xcompiler=-Wall,-Wextra -Xptxas=--warn-on-spills)
if(DDP_WERROR)
  list(APPEND for_nvcc --Werror=all-warnings -Xcompiler=-Werror -Xptxas=--warning-as-error)
endif()
target_compile_options(ddp_cuda PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:${for_nvcc}>")

cmake_path(GET DDP_CUBLAS_LIBRARY PARENT_PATH cublas_dir)
target_include_directories(ddp_cuda SYSTEM PUBLIC ${DDP_CUBLAS_INCLUDE_DIR})
target_compile_definitions(ddp_cuda PRIVATE DDP_CUBLAS_DIR="${cublas_dir}")
if(DDP_NCCL_INCLUDE_DIR)
  cmake_path(GET DDP_NCCL_LIBRARY PARENT_PATH nccl_dir)
  target_sources(ddp_cuda PRIVATE nccl_communicator.cpp)
  target_include_directories(ddp_cuda SYSTEM PRIVATE ${DDP_NCCL_INCLUDE_DIR})
  target_compile_definitions(ddp_cuda PRIVATE DDP_NCCL_DIR="${nccl_dir}")
else()
  target_sources(ddp_cuda PRIVATE no_nccl.cpp)
endif()
