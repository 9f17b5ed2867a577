# Runs the files of cuda/ on the host. A program links `emulated_cuda` in the place of `ddp_cuda`.
# It shows logic, and nothing about speed. machine.h lists the switches.
add_compile_options(-O3 -DNDEBUG)  # in any build type; with its asserts, GCC finds fault with fmt

file(GLOB sources CONFIGURE_DEPENDS *.cpp)
file(GLOB host_code CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/cuda/*.cpp)
list(FILTER host_code EXCLUDE REGEX "/(libraries|no_cuda|no_nccl)\\.cpp$")
if(DDP_CUDNN_INCLUDE_DIR)
  list(FILTER host_code EXCLUDE REGEX "/no_cudnn\\.cpp$")
else()
  list(FILTER host_code EXCLUDE REGEX "/cudnn[^/]*$")
  list(FILTER sources EXCLUDE REGEX "/cudnn\\.cpp$")
endif()
add_library(emulator STATIC ${sources})
target_include_directories(emulator PUBLIC ..)
target_include_directories(emulator PRIVATE ${PROJECT_SOURCE_DIR})
target_link_libraries(emulator PUBLIC cuda_headers MPI::MPI_CXX fmt::fmt ${CMAKE_DL_LIBS})
target_link_options(emulator INTERFACE LINKER:--wrap=gethostname)
# A fortified longjmp refuses to change stacks.
set_source_files_properties(fiber.cpp PROPERTIES COMPILE_OPTIONS -Wp,-U_FORTIFY_SOURCE)

file(GLOB kernels CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/cuda/*.cu)
list(FILTER kernels EXCLUDE REGEX "/minimal\\.cu$")
add_library(emulated_cuda OBJECT ${kernels} ${host_code})
file(GLOB cudnn_code ${PROJECT_SOURCE_DIR}/cuda/*cudnn*.cpp)
set_source_files_properties(${cudnn_code} PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
# This folder comes first, so that its cuda/launch.cuh hides the real one.
target_include_directories(emulated_cuda PRIVATE . ${PROJECT_SOURCE_DIR} ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(emulated_cuda PUBLIC emulator)
set_target_properties(emulated_cuda PROPERTIES EXPORT_COMPILE_COMMANDS OFF)

# The one-file trainer, with each kernel<<<...>>> in words that a C++ compiler takes.
set(original ${PROJECT_SOURCE_DIR}/cuda/minimal.cu)
set(minimal ${CMAKE_CURRENT_BINARY_DIR}/minimal.cpp)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${original})
file(READ ${original} text)
string(REGEX REPLACE "([a-z_]+)<<<([^>]+)>>>" "ddp::cuda::chevrons(\\1, \\2)" text "${text}")
file(CONFIGURE OUTPUT ${minimal} CONTENT "#include \"cuda/launch.cuh\"\n#line 1 \"@original@\"\n@text@" @ONLY)
add_executable(ddp_minimal_emulated ${minimal})
target_include_directories(ddp_minimal_emulated PRIVATE .)
target_link_libraries(ddp_minimal_emulated PRIVATE emulator ZLIB::ZLIB)

# No sanitizer's library is linked: accesses.cpp takes the calls that these flags insert.
set_source_files_properties(${kernels} ${minimal} PROPERTIES LANGUAGE CXX
  COMPILE_OPTIONS "-fsanitize=thread,alignment;-fno-strict-aliasing")

add_executable(ddp_mnist_emulated)
target_link_libraries(ddp_mnist_emulated PRIVATE ddp_main emulated_cuda)
set_target_properties(ddp_mnist_emulated ddp_minimal_emulated PROPERTIES
  RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
