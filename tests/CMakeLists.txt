# Labels: `quick` tests need only the build, and `unit` is their part that runs in one process.
# The tests in system/ need root, SLURM, real data or PyTorch.
find_package(GTest REQUIRED)
include(GoogleTest)

file(GLOB support CONFIGURE_DEPENDS support/*.cpp)
add_library(test_support STATIC ${support})
target_include_directories(test_support PUBLIC .)
target_link_libraries(test_support PUBLIC ddp GTest::gmock_main)
if(NOT DDP_SANITIZE)
  target_compile_options(test_support PUBLIC -O0)  # optimising the tests takes longer than it saves
endif()
target_compile_definitions(test_support PUBLIC
  DDP_PROGRAM="$<TARGET_FILE:ddp_mnist>" DDP_MPIEXEC="${MPIEXEC_EXECUTABLE}"
  DDP_TESTS_DIR="${CMAKE_CURRENT_SOURCE_DIR}")

# One table of tests for every backend. A program that links it says which backends it has.
file(GLOB backend_sources CONFIGURE_DEPENDS backend/*.cpp)
add_library(backend_tests OBJECT ${backend_sources})
target_link_libraries(backend_tests PUBLIC test_support)
target_include_directories(backend_tests PRIVATE ..)

# add_test_program(NAME LABEL [SOURCES pattern] [PREFIX text] [COST number] [LINK library...])
# Its tests are listed as PREFIX<suite>.<test>. ctest starts those of the highest cost first.
function(add_test_program name label)
  cmake_parse_arguments(the "" "SOURCES;PREFIX;COST" LINK ${ARGN})
  set(sources "")
  if(the_SOURCES)
    file(GLOB sources CONFIGURE_DEPENDS ${the_SOURCES})
  endif()
  if(the_COST)
    set(cost COST ${the_COST})
  endif()
  add_executable(${name} ${sources})
  target_link_libraries(${name} PRIVATE test_support ${the_LINK})
  gtest_discover_tests(${name} DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60 NO_PRETTY_VALUES
    TEST_PREFIX "${the_PREFIX}" PROPERTIES LABELS ${label} TIMEOUT 900 ${cost})
endfunction()

# The tests of cuda/, for a real GPU and for the emulator.
file(GLOB gpu_sources CONFIGURE_DEPENDS gpu/*.cpp)
add_library(gpu_backend_tests OBJECT ${gpu_sources})
target_link_libraries(gpu_backend_tests PUBLIC test_support)
target_include_directories(gpu_backend_tests PRIVATE ..)

add_test_program(unit_tests quick-unit SOURCES unit/*.cpp LINK backend_tests ddp_no_cuda)
target_sources(unit_tests PRIVATE fuzz/parsers.cpp)
add_library(fuzzer OBJECT fuzz/fuzzer.cpp)  # every build compiles it, but only clang can link it
target_link_libraries(fuzzer PUBLIC test_support)
add_executable(fuzz_parsers EXCLUDE_FROM_ALL fuzz/parsers.cpp)
target_link_libraries(fuzz_parsers PRIVATE fuzzer ddp_no_cuda -fsanitize=fuzzer)
set_target_properties(fuzz_parsers PROPERTIES EXPORT_COMPILE_COMMANDS OFF)  # linted once
add_test_program(gpu_tests quick LINK gpu_backend_tests backend_tests ${gpu_libraries})
add_test_program(allocation_tests quick SOURCES allocation_test.cpp LINK ddp_no_cuda)
add_test_program(program_tests quick SOURCES program/*.cpp LINK ddp_no_cuda)
add_test_program(system_tests system SOURCES system/*.cpp COST 50 LINK ddp_no_cuda)
# The first two take all cores, and would make another's time-outs fire. The others time links and steps,
# and beside other tests their ranks would starve.
file(WRITE ${CMAKE_CURRENT_BINARY_DIR}/serial.cmake
  "set_tests_properties(LaunchCommand.SixtyFourRanksStartAndFinish
    Scale.RanksStartWithFewRequestsAndNoneIsLost
    Bench.EachFlagBetweenRanksGetsItsCost BenchOnSlurm.TheJobTimesBothTrainersAcrossTheNodes
    BadNode.CheckPassesAHealthyClusterAndNamesASlowRankOrLink PROPERTIES RUN_SERIAL ON)")
set_property(DIRECTORY APPEND PROPERTY TEST_INCLUDE_FILES ${CMAKE_CURRENT_BINARY_DIR}/serial.cmake)
add_library(faulty_mpi MODULE faulty_mpi.cpp)
target_link_libraries(faulty_mpi PRIVATE MPI::MPI_CXX)
target_compile_definitions(program_tests PRIVATE DDP_FAULTY_MPI="$<TARGET_FILE:faulty_mpi>")
add_library(slow_files MODULE slow_files.cpp)
target_compile_definitions(program_tests PRIVATE DDP_SLOW_FILES="$<TARGET_FILE:slow_files>")
add_library(faulty_math MODULE faulty_math.cpp)
target_compile_definitions(program_tests PRIVATE DDP_FAULTY_MATH="$<TARGET_FILE:faulty_math>")
target_compile_definitions(program_tests PRIVATE DDP_OWN_MODEL="$<TARGET_FILE:ddp_own_model>")
add_dependencies(program_tests ddp_mnist ddp_own_model faulty_math faulty_mpi slow_files)
target_compile_definitions(system_tests PRIVATE DDP_FAULTY_MATH="$<TARGET_FILE:faulty_math>")
add_dependencies(system_tests ddp_gpt2 ddp_mnist ddp_mnist_installed faulty_math fma_peak)

# The product once more, on Debian's Open MPI. The linker takes these copies of the files that
# include mpi.h before the archive's. The glob notices when Open MPI is installed later.
set(open_mpi /usr/lib/${CMAKE_LIBRARY_ARCHITECTURE}/openmpi)
file(GLOB open_mpi_library CONFIGURE_DEPENDS ${open_mpi}/lib/libmpi.so)
if(open_mpi_library AND MPI_CXX_COMPILER STREQUAL /usr/bin/mpicxx.mpich AND NOT DDP_SANITIZE)
  list(TRANSFORM mpi_sources PREPEND ../)
  add_executable(ddp_mnist_open_mpi ${mpi_sources} $<TARGET_OBJECTS:ddp_main>)
  target_include_directories(ddp_mnist_open_mpi SYSTEM PRIVATE ${open_mpi}/include)
  target_compile_options(ddp_mnist_open_mpi PRIVATE -O0 -DOMPI_SKIP_MPICXX)
  target_link_libraries(ddp_mnist_open_mpi PRIVATE
    ddp_no_cuda $<TARGET_FILE:ddp> $<TARGET_FILE:ddp_host> all_but_mpi ${open_mpi_library})
  set_target_properties(ddp_mnist_open_mpi PROPERTIES EXPORT_COMPILE_COMMANDS OFF)  # linted once
  add_dependencies(system_tests ddp_mnist_open_mpi)
endif()
target_compile_definitions(system_tests PRIVATE DDP_FMA_PEAK="$<TARGET_FILE:fma_peak>"
  DDP_OPEN_MPI_PROGRAM="${CMAKE_CURRENT_BINARY_DIR}/ddp_mnist_open_mpi")

if(TARGET ddp::emulated_engine)
  target_compile_definitions(program_tests PRIVATE
    DDP_OWN_MODEL_EMULATED="$<TARGET_FILE:ddp_own_model_emulated>")
  add_dependencies(program_tests ddp_own_model_emulated)
  add_test_program(nvidia_tests quick SOURCES nvidia/*.cpp LINK ${gpu_libraries})
  add_library(old_nccl MODULE old_nccl.cpp)
  set(old_folder ${CMAKE_CURRENT_BINARY_DIR}/old)
  set_target_properties(old_nccl PROPERTIES OUTPUT_NAME nccl SUFFIX .so.2 LIBRARY_OUTPUT_DIRECTORY ${old_folder})
  set_target_properties(nvidia_tests PROPERTIES BUILD_RPATH ${old_folder})
  target_include_directories(nvidia_tests PRIVATE ..)
  target_compile_definitions(nvidia_tests PRIVATE DDP_OLD_NCCL="$<TARGET_FILE:old_nccl>")
  add_dependencies(nvidia_tests ddp_mnist old_nccl)
  add_library(stubs OBJECT ../cuda/no_cudnn.cpp ../cuda/no_nccl.cpp)  # which this build leaves out
  target_include_directories(stubs PRIVATE ..)
  target_link_libraries(stubs PRIVATE all_but_mpi CUDA::toolkit)
  add_test_program(emulated_operations quick PREFIX Emulated.
    LINK gpu_backend_tests backend_tests ${emulated_gpu_libraries})
  add_test_program(emulated_tests quick SOURCES emulated/*.cpp PREFIX Emulated. LINK ddp_no_cuda)
  target_compile_definitions(emulated_tests PRIVATE
    DDP_EMULATED_PROGRAM="$<TARGET_FILE:ddp_mnist_emulated>" DDP_SLOW_FILES="$<TARGET_FILE:slow_files>"
    DDP_EMULATED_MINIMAL="$<TARGET_FILE:ddp_minimal_emulated>")
  add_dependencies(emulated_tests slow_files)
  target_compile_definitions(system_tests PRIVATE DDP_EMULATED_PROGRAM="$<TARGET_FILE:ddp_mnist_emulated>"
    DDP_EMULATED_MINIMAL="$<TARGET_FILE:ddp_minimal_emulated>" DDP_NVCC="${DDP_NVCC}"
    DDP_MPICXX="${MPI_CXX_COMPILER}")
  add_dependencies(system_tests ddp_gpt2_emulated ddp_minimal_emulated ddp_mnist_emulated emulated_operations)
  add_executable(faulty_kernels faulty_kernels.cpp)
  target_link_libraries(faulty_kernels PRIVATE ddp_as_emulated_kernels)
  target_compile_definitions(emulated_tests PRIVATE DDP_FAULTY_KERNELS="$<TARGET_FILE:faulty_kernels>")
  add_dependencies(emulated_tests faulty_kernels)
  add_test(NAME Kernels.KeepTheirRegisters COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/gpu/registers ${DDP_NVCC})
  set_tests_properties(Kernels.KeepTheirRegisters PROPERTIES LABELS system SKIP_RETURN_CODE 77)
  if(DDP_NVTX_INCLUDE_DIR)
    add_library(nvtx_tool MODULE nvtx_tool.cpp)
    target_link_libraries(nvtx_tool PRIVATE ddp_cuda_headers)
    target_compile_definitions(emulated_tests PRIVATE DDP_NVTX_TOOL="$<TARGET_FILE:nvtx_tool>")
    add_dependencies(emulated_tests nvtx_tool)
  endif()
  if(DDP_CUDNN_INCLUDE_DIR)
    target_compile_definitions(emulated_tests PRIVATE DDP_CUDNN_DIR)
  endif()
  add_dependencies(emulated_tests ddp_mnist ddp_mnist_emulated ddp_minimal_emulated)
else()
  add_test(NAME Emulated.NothingInCudaIsTestedWithoutTheToolkitAndNccl COMMAND sh -c "exit 77")
  set_tests_properties(Emulated.NothingInCudaIsTestedWithoutTheToolkitAndNccl
    PROPERTIES LABELS quick SKIP_RETURN_CODE 77)
endif()

add_test(NAME Make.ScriptsDecideRightly COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/make/run)
add_test(NAME Source.IncludesPointOneWay COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/includes_point_down)
add_test(NAME Source.EngineNamesNoFlag COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/engine_names_no_flag)
add_test(NAME Manual.LinksResolve COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/links_resolve)
set_tests_properties(Make.ScriptsDecideRightly Source.IncludesPointOneWay Source.EngineNamesNoFlag
  Manual.LinksResolve PROPERTIES LABELS quick TIMEOUT 600)

add_test(NAME Ci.AnUnexpectedSkipFails COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/make/skips)
set_tests_properties(Ci.AnUnexpectedSkipFails PROPERTIES LABELS system)  # it needs Python

foreach(way for_every_gpu from_a_clone from_another_project in_a_bare_root with_the_oldest_cuda)
  add_test(NAME Install.${way} COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/install/${way} ${PROJECT_BINARY_DIR})
  # The cost starts these long tests first.
  set_tests_properties(Install.${way} PROPERTIES LABELS system SKIP_RETURN_CODE 77 TIMEOUT 900 COST 100)
endforeach()
