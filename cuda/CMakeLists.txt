# A program links one of two libraries: ddp_no_cuda, or ddp_cuda where the toolkit is found.
# Clusters run old toolkits, so this folder is C++17.
set(CMAKE_CXX_STANDARD 17)
include_directories(${PROJECT_SOURCE_DIR} ${PROJECT_SOURCE_DIR}/src)
link_libraries(fmt::fmt)

add_library(ddp_no_cuda OBJECT EXCLUDE_FROM_ALL no_cuda.cpp)
if(NOT DDP_HAS_CUDA)
  return()
endif()

file(GLOB kernels CONFIGURE_DEPENDS *.cu)
list(FILTER kernels EXCLUDE REGEX "/minimal\\.cu$")
file(GLOB host_code CONFIGURE_DEPENDS *.cpp)
file(GLOB cudnn_code CONFIGURE_DEPENDS cudnn*.cpp)
file(GLOB optional CONFIGURE_DEPENDS cudnn*.cpp nccl_communicator.cpp no_*.cpp)  # chosen below
list(REMOVE_ITEM host_code ${optional})
set_source_files_properties(${kernels} minimal.cu ${optional} PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
add_library(ddp_cuda OBJECT ${kernels} ${host_code})
target_link_libraries(ddp_cuda PUBLIC ddp_cuda_headers CUDA::cudart_static ${CMAKE_DL_LIBS})
# Tuned kernels are at their limit of registers, and may spill a few. tests/gpu/registers counts them.
set(for_nvcc -Xcompiler=-Wall,-Wextra)
if(DDP_WERROR)
  list(APPEND for_nvcc --Werror=all-warnings -Xcompiler=-Werror -Xptxas=--warning-as-error)
endif()

# What any file with kernels is compiled with, also outside this folder.
add_library(ddp_as_kernels INTERFACE)
target_include_directories(ddp_as_kernels INTERFACE ${PROJECT_SOURCE_DIR} ${PROJECT_SOURCE_DIR}/src)
target_compile_options(ddp_as_kernels INTERFACE "$<$<COMPILE_LANGUAGE:CUDA>:${for_nvcc}>")
target_link_libraries(ddp_as_kernels INTERFACE ddp_cuda_headers fmt::fmt)
target_link_libraries(ddp_cuda PRIVATE ddp_as_kernels)

# libraries.cpp looks in these folders.
foreach(library CUBLAS CUDNN NCCL)
  if(DDP_${library}_INCLUDE_DIR)
    cmake_path(GET DDP_${library}_LIBRARY PARENT_PATH folder)
    target_compile_definitions(ddp_cuda PUBLIC DDP_${library}_DIR="${folder}")
  endif()
endforeach()
if(DDP_CUDNN_INCLUDE_DIR)
  target_sources(ddp_cuda PRIVATE ${cudnn_code})
else()
  target_sources(ddp_cuda PRIVATE no_cudnn.cpp)
endif()
if(DDP_NCCL_INCLUDE_DIR)
  target_sources(ddp_cuda PRIVATE nccl_communicator.cpp)
else()
  target_sources(ddp_cuda PRIVATE no_nccl.cpp)
endif()

# The one-file trainer links NVIDIA's libraries itself.
if(PROJECT_IS_TOP_LEVEL AND DDP_NCCL_LIBRARY AND DDP_NCCL_INCLUDE_DIR)
  add_executable(ddp_minimal EXCLUDE_FROM_ALL minimal.cu)
  set_target_properties(ddp_minimal PROPERTIES LINK_LIBRARIES "" INCLUDE_DIRECTORIES ""
    RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR} EXPORT_COMPILE_COMMANDS OFF)
  target_link_libraries(ddp_minimal PRIVATE
    ddp_cuda_headers ${DDP_CUBLAS_LIBRARY} ${DDP_NCCL_LIBRARY} MPI::MPI_CXX ZLIB::ZLIB)
  target_compile_options(ddp_minimal PRIVATE ${for_nvcc})
endif()
