# Builds the engine. Unless another project has added this folder, it also builds the application.
cmake_minimum_required(VERSION 3.22)
project(ddp_mnist VERSION 0.5.0 LANGUAGES CXX)

option(DDP_CUDA "Build the CUDA backend if the toolkit is found" ON)
option(DDP_WERROR "Make warnings errors" OFF)
if(PROJECT_IS_TOP_LEVEL)
  option(DDP_TESTS "Build the tests" OFF)
  option(DDP_SANITIZE "Build with AddressSanitizer and UndefinedBehaviorSanitizer" OFF)
  set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
  if(NOT CMAKE_BUILD_TYPE)
    set(CMAKE_BUILD_TYPE Release)
  endif()
endif()

# What is set from here on does not reach a parent project.
# The libraries' templates are most of the compiler's work, so the files of a folder share it.
if(NOT DEFINED CMAKE_UNITY_BUILD)
  set(CMAKE_UNITY_BUILD ON)
endif()
set(CMAKE_UNITY_BUILD_BATCH_SIZE 0)
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;$<$<BOOL:${DDP_WERROR}>:-Werror>>")
# A parent that names no build type still gets an optimised engine.
add_compile_options("$<$<CONFIG:>:-O3;-DNDEBUG>")

include(cmake/dependencies.cmake)
include(cmake/cuda.cmake)

if(PROJECT_IS_TOP_LEVEL)
  # Before the sanitizers, which would blame the probe for MPI's leaks.
  add_executable(mpi_probe EXCLUDE_FROM_ALL cmake/mpi_probe.cpp)
  target_link_libraries(mpi_probe PRIVATE MPI::MPI_CXX)
endif()

if(DDP_SANITIZE)
  # -Og compiles as soon as -O0 and runs faster, but GCC then sees unset values where there are none.
  add_compile_options(-Og -g1 -fsanitize=address,undefined -fno-sanitize-recover=all
    $<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized>)
  # Each test is a process, which would spend half its start on relocating the sanitizers' tables.
  add_link_options(-fsanitize=address,undefined $<$<STREQUAL:$<TARGET_PROPERTY:TYPE>,EXECUTABLE>:-no-pie>)
  # No test could run the kernels for AVX-512 on a processor without it.
  file(STRINGS /proc/cpuinfo has_avx512 REGEX avx512f)
  if(NOT has_avx512)
    add_compile_definitions(HWY_BROKEN_TARGETS=HWY_AVX3)
  endif()
endif()

include(cmake/engine.cmake)
if(PROJECT_IS_TOP_LEVEL)
  include(cmake/application.cmake)
  include(cmake/examples.cmake)
endif()
if(DDP_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
