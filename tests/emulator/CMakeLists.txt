# Runs the files of cuda/ on the host. A program links `ddp_emulated_cuda` in the place of `ddp_cuda`.
# It shows logic, and nothing about speed. machine.h lists the switches.
add_compile_options(-O3 -DNDEBUG)  # in any build type; with its asserts, GCC finds fault with fmt
# No sanitizer's library is linked: accesses.cpp takes the calls that these flags insert.
set(checked -fsanitize=thread,alignment -fno-strict-aliasing -Wno-unknown-pragmas)

file(GLOB sources CONFIGURE_DEPENDS *.cpp)
file(GLOB host_code CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/cuda/*.cpp)
list(FILTER host_code EXCLUDE REGEX "/(libraries|matmul_plan|no_cuda|no_nccl)\\.cpp$")
if(DDP_CUDNN_INCLUDE_DIR)
  list(FILTER host_code EXCLUDE REGEX "/no_cudnn\\.cpp$")
else()
  list(FILTER host_code EXCLUDE REGEX "/cudnn[^/]*$")
  list(FILTER sources EXCLUDE REGEX "/cudnn\\.cpp$")
endif()
add_library(ddp_emulator STATIC ${sources})
target_include_directories(ddp_emulator PUBLIC ..)
target_include_directories(ddp_emulator PRIVATE ${PROJECT_SOURCE_DIR})
target_link_libraries(ddp_emulator PUBLIC ddp_cuda_headers MPI::MPI_CXX fmt::fmt ${CMAKE_DL_LIBS})
target_link_options(ddp_emulator INTERFACE LINKER:--wrap=gethostname)
# A fortified longjmp refuses to change stacks.
set_source_files_properties(fiber.cpp PROPERTIES COMPILE_OPTIONS -Wp,-U_FORTIFY_SOURCE)

file(GLOB kernels CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/cuda/*.cu)
list(FILTER kernels EXCLUDE REGEX "/minimal\\.cu$")
add_library(ddp_emulated_cuda OBJECT ${kernels} ${host_code} cuda/matmul_plan.cpp)
file(GLOB cudnn_code ${PROJECT_SOURCE_DIR}/cuda/*cudnn*.cpp)
set_source_files_properties(${cudnn_code} PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
# This folder comes first, so that its cuda/launch.cuh hides the real one.
target_include_directories(ddp_emulated_cuda PRIVATE . ${PROJECT_SOURCE_DIR} ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(ddp_emulated_cuda PUBLIC ddp_emulator)
set_target_properties(ddp_emulated_cuda PROPERTIES EXPORT_COMPILE_COMMANDS OFF)
target_compile_definitions(ddp_emulated_cuda PRIVATE DDP_EMULATED_CUDA)
set_source_files_properties(${kernels} PROPERTIES LANGUAGE CXX COMPILE_OPTIONS "${checked}")

add_library(ddp_emulated_engine INTERFACE)
target_link_libraries(ddp_emulated_engine INTERFACE
  $<TARGET_OBJECTS:ddp_emulated_cuda> ddp_emulated_cuda ddp_host)
add_library(ddp::emulated_engine ALIAS ddp_emulated_engine)

# What a file with kernels outside cuda/ is compiled with.
add_library(ddp_as_emulated_kernels INTERFACE)
target_include_directories(ddp_as_emulated_kernels INTERFACE . ${PROJECT_SOURCE_DIR} ${PROJECT_SOURCE_DIR}/src)
target_compile_definitions(ddp_as_emulated_kernels INTERFACE DDP_EMULATED_CUDA)
target_compile_options(ddp_as_emulated_kernels INTERFACE -DNDEBUG ${checked})
target_link_libraries(ddp_as_emulated_kernels INTERFACE ddp_emulator)

if(NOT PROJECT_IS_TOP_LEVEL)
  return()
endif()

# The one-file trainer, with each kernel<<<...>>> in words that a C++ compiler takes.
set(original ${PROJECT_SOURCE_DIR}/cuda/minimal.cu)
set(minimal ${CMAKE_CURRENT_BINARY_DIR}/minimal.cpp)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${original})
file(READ ${original} text)
string(REGEX REPLACE "([a-z_]+)<<<([^>]+)>>>" "ddp::cuda::chevrons(\\1, \\2)" text "${text}")
file(CONFIGURE OUTPUT ${minimal} CONTENT "#include \"cuda/launch.cuh\"\n#line 1 \"@original@\"\n@text@" @ONLY)
add_executable(ddp_minimal_emulated ${minimal})
target_include_directories(ddp_minimal_emulated PRIVATE .)
target_link_libraries(ddp_minimal_emulated PRIVATE ddp_emulator ZLIB::ZLIB)
target_compile_options(ddp_minimal_emulated PRIVATE ${checked})
set_target_properties(ddp_minimal_emulated PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
