# Runs the files of cuda/ on the host. A program links `emulated_cuda` in the place of `ddp_cuda`.
# It shows logic, and nothing about speed. machine.h lists the switches.
add_compile_options(-O3)

file(GLOB sources CONFIGURE_DEPENDS *.cpp)
file(GLOB host_code CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/cuda/*.cpp)
list(FILTER host_code EXCLUDE REGEX "/(libraries|no_cuda|no_nccl)\\.cpp$")
if(DDP_CUDNN_INCLUDE_DIR)
  include_directories(SYSTEM ${DDP_CUDNN_INCLUDE_DIR})
  list(FILTER host_code EXCLUDE REGEX "/no_cudnn\\.cpp$")
else()
  list(FILTER host_code EXCLUDE REGEX "/cudnn\\.cpp$")
  list(FILTER sources EXCLUDE REGEX "/cudnn\\.cpp$")
endif()
add_library(emulator STATIC ${sources})
target_include_directories(emulator PUBLIC ..)
target_include_directories(emulator SYSTEM PUBLIC
  ${CUDAToolkit_INCLUDE_DIRS} ${DDP_CUBLAS_INCLUDE_DIR} ${DDP_NCCL_INCLUDE_DIR})
target_link_libraries(emulator PUBLIC MPI::MPI_CXX fmt::fmt ${CMAKE_DL_LIBS})
target_link_options(emulator INTERFACE LINKER:--wrap=gethostname)
# A fortified longjmp refuses to change stacks.
set_source_files_properties(fiber.cpp PROPERTIES COMPILE_OPTIONS -Wp,-U_FORTIFY_SOURCE)

file(GLOB kernels CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/cuda/*.cu)
add_library(emulated_cuda OBJECT ${kernels} ${host_code})
# This folder comes first, so that its cuda/launch.cuh hides the real one.
target_include_directories(emulated_cuda PRIVATE . ${PROJECT_SOURCE_DIR} ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(emulated_cuda PUBLIC emulator)
set_target_properties(emulated_cuda PROPERTIES EXPORT_COMPILE_COMMANDS OFF)
# No sanitizer's library is linked: accesses.cpp takes the calls that these flags insert.
set_source_files_properties(${kernels} PROPERTIES LANGUAGE CXX
  COMPILE_OPTIONS "-fsanitize=thread,alignment;-fno-strict-aliasing")

add_executable(ddp_mnist_emulated)
target_link_libraries(ddp_mnist_emulated PRIVATE ddp_main emulated_cuda)
set_target_properties(ddp_mnist_emulated PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
