# The body of ddp_add_program(). It has a directory's scope, in which it can enable CUDA and choose
# the file's language without changing either for the caller.
add_executable(${name} ${file})
set_target_properties(${name} PROPERTIES UNITY_BUILD OFF)
cmake_path(SET checkout NORMALIZE ${CMAKE_CURRENT_SOURCE_DIR}/../..)
get_directory_property(nvcc_version DIRECTORY ${checkout} DEFINITION CMAKE_CUDA_COMPILER_VERSION)

if(program_EMULATED)
  target_link_libraries(${name} PRIVATE ddp_as_emulated_kernels ddp::emulated_engine)
  target_compile_options(${name} PRIVATE -O1)  # compiles faster, and the time goes into the engine
  return()
endif()

target_link_libraries(${name} PRIVATE ddp::engine)
if(TARGET ddp_cuda AND nvcc_version VERSION_GREATER_EQUAL 12)
  get_target_property(CMAKE_CUDA_ARCHITECTURES ddp_cuda CUDA_ARCHITECTURES)
  enable_language(CUDA)
  # CMake knows these only from 3.25.2 on.
  set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)
  set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20)
  set_source_files_properties(${file} PROPERTIES LANGUAGE CUDA)
  set_target_properties(${name} PROPERTIES CUDA_STANDARD 20 CUDA_STANDARD_REQUIRED ON
    CUDA_ARCHITECTURES "${CMAKE_CUDA_ARCHITECTURES}" LINKER_LANGUAGE CXX)
  target_link_libraries(${name} PRIVATE ddp_as_kernels)
  # The file's operations have host forms too, and OpenMP's target gives its flag only to C++.
  target_compile_options(${name} PRIVATE $<$<COMPILE_LANGUAGE:CUDA>:-Xcompiler=-fopenmp>)
  # fmt 9 turns constexpr off under nvcc, but needs it in C++20.
  target_compile_definitions(${name} PRIVATE FMT_USE_CONSTEXPR=1)
endif()
