# The engine's targets, and ddp_add_program(). docs/building.md says how another project uses them.

# Makes one unit of the target's files in each folder. Under the sanitizers the headers take longer
# than the optimiser, so there the whole target stays one unit.
function(ddp_group_by_folder target)
  get_target_property(sources ${target} SOURCES)
  foreach(file ${sources})
    if(file MATCHES "^src/[^/]+/([^/]+)/")
      set_source_files_properties(${file} PROPERTIES UNITY_GROUP ${CMAKE_MATCH_1})
    endif()
  endforeach()
  if(NOT DDP_SANITIZE)
    set_target_properties(${target} PROPERTIES UNITY_BUILD_MODE GROUP)
  endif()
endfunction()

# All that src/engine needs but MPI, since the tests link it to a second MPI too.
add_library(ddp_engine_libraries INTERFACE)
target_compile_features(ddp_engine_libraries INTERFACE cxx_std_20)
target_include_directories(ddp_engine_libraries INTERFACE src)
target_include_directories(ddp_engine_libraries SYSTEM INTERFACE ${DEFLATE_INCLUDE_DIR})
target_link_libraries(ddp_engine_libraries INTERFACE OpenMP::OpenMP_CXX OpenSSL::Crypto
  Threads::Threads fmt::fmt hwy::hwy nlohmann_json::nlohmann_json ${DEFLATE_LIBRARY})

# src/engine. A program also needs one of the GPU backends: real, emulated or none.
file(GLOB_RECURSE sources RELATIVE ${PROJECT_SOURCE_DIR} CONFIGURE_DEPENDS src/engine/*.cpp)
add_library(ddp_host STATIC ${sources})
target_link_libraries(ddp_host PUBLIC ddp_engine_libraries MPI::MPI_CXX)
ddp_group_by_folder(ddp_host)

# Highway includes these files once for each instruction set.
set_source_files_properties(
  src/engine/cpu/fast_backend.cpp src/engine/cpu/image_kernels.cpp src/engine/cpu/token_kernels.cpp
  PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
# These change no value. Without them, GCC vectorises no plain loop that is long or has a choice in it.
set(plain_loop_options "$<$<CXX_COMPILER_ID:GNU>:-fno-trapping-math;--param=max-unswitch-insns=200>")
set_source_files_properties(src/engine/cpu/plain_backend.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON
  COMPILE_OPTIONS "${plain_loop_options}")
# Whatever links this file starts with the stop signals blocked.
set_source_files_properties(src/engine/dist/prepare_process.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
# Only these include mpi.h. The tests replace them, to link another MPI.
set(mpi_sources src/engine/launch/mpi_library.cpp src/engine/dist/world.cpp)
set_source_files_properties(${mpi_sources} PROPERTIES UNITY_GROUP mpi)

add_subdirectory(cuda)
add_library(ddp_engine INTERFACE)
target_link_libraries(ddp_engine INTERFACE $<TARGET_OBJECTS:${gpu_backend}> ${gpu_backend} ddp_host)
add_library(ddp::engine ALIAS ddp_engine)

if(DDP_HAS_CUDA AND DDP_NCCL_INCLUDE_DIR AND NOT DDP_SANITIZE AND (DDP_TESTS OR NOT PROJECT_IS_TOP_LEVEL))
  add_subdirectory(tests/emulator EXCLUDE_FROM_ALL)
endif()

# ddp_add_program(NAME FILE [EMULATED]) makes a program of one .cpp file and the engine, such that
# the file's own operations get GPU forms. EMULATED needs the target ddp::emulated_engine.
function(ddp_add_program name file)
  cmake_parse_arguments(PARSE_ARGV 2 program EMULATED "" "")
  cmake_path(ABSOLUTE_PATH file)
  if(NOT CMAKE_RUNTIME_OUTPUT_DIRECTORY)
    set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})
  endif()
  add_subdirectory(${CMAKE_CURRENT_FUNCTION_LIST_DIR}/program ${name}.dir)
endfunction()
