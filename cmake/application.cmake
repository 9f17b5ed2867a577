# The library `ddp`, which is src/app on top of the engine, and the program ddp_mnist.
file(READ data/catalogue.json CATALOGUE_JSON)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS data/catalogue.json)
configure_file(cmake/build_info.h.in generated/build_info.h @ONLY)

add_library(all_but_mpi INTERFACE)
target_include_directories(all_but_mpi INTERFACE ${PROJECT_BINARY_DIR}/generated)
target_include_directories(all_but_mpi SYSTEM INTERFACE ${UTF8PROC_INCLUDE_DIR} ${WEBP_INCLUDE_DIR})
target_link_libraries(all_but_mpi INTERFACE ddp_engine_libraries
  CLI11::CLI11 CURL::libcurl GIF::GIF Iconv::Iconv JPEG::JPEG LibArchive::LibArchive PNG::PNG
  TIFF::TIFF tomlplusplus::tomlplusplus ZLIB::ZLIB ${UTF8PROC_LIBRARY} ${WEBP_DEMUX_LIBRARY})

file(GLOB_RECURSE sources RELATIVE ${PROJECT_SOURCE_DIR} CONFIGURE_DEPENDS src/app/*.cpp)
list(REMOVE_ITEM sources src/app/main.cpp)

# A model's file needs no entry anywhere.
file(GLOB models CONFIGURE_DEPENDS src/app/models/*.cpp)
list(TRANSFORM models REPLACE ".*/(.*)\\.cpp" "\\1_models()")
list(JOIN models ", " MODEL_FAMILIES)
configure_file(cmake/models.cpp.in generated/models.cpp @ONLY)
list(APPEND sources ${PROJECT_BINARY_DIR}/generated/models.cpp)

# Outside these folders no time is spent, and -O1 compiles faster. The sanitizers get one unit of
# all of src/app, as clang-tidy does.
if(NOT DDP_SANITIZE)
  set(cold_sources ${sources})
  list(FILTER cold_sources EXCLUDE REGEX "^src/app/(data|ops|util)/")
  list(REMOVE_ITEM sources ${cold_sources})
  add_library(ddp_cold OBJECT ${cold_sources})
  target_link_libraries(ddp_cold PRIVATE all_but_mpi MPI::MPI_CXX)  # clang-tidy reads src/ with its flags
  target_compile_options(ddp_cold PRIVATE $<$<CONFIG:Release>:-O1>)
  ddp_group_by_folder(ddp_cold)
  list(APPEND sources $<TARGET_OBJECTS:ddp_cold>)
endif()

# Compiled as C++, the GPU forms only refuse to run. The linker takes them from the archive where a
# program brings no others. A file has one language in a directory, so they come through another.
set(kernels_as_cpp ${PROJECT_BINARY_DIR}/generated/gpu_forms.cpp)
file(CONFIGURE OUTPUT ${kernels_as_cpp} CONTENT "#include \"app/ops/gpu_forms.cu\"\n")
set_source_files_properties(${kernels_as_cpp} PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)

add_library(ddp STATIC ${sources} ${kernels_as_cpp})
target_link_libraries(ddp PUBLIC ddp_host all_but_mpi)
ddp_group_by_folder(ddp)
set_source_files_properties(src/app/ops/host_forms.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON
  COMPILE_OPTIONS "${plain_loop_options}")

# A program with `ddp` links one of these lists: a GPU backend, and the GPU forms of src/app's own
# operations.
set(gpu_libraries ${gpu_backend})
if(DDP_HAS_CUDA)
  add_library(ddp_app_cuda OBJECT src/app/ops/gpu_forms.cu)
  target_link_libraries(ddp_app_cuda PRIVATE ddp_as_kernels)
  set_target_properties(ddp_app_cuda PROPERTIES UNITY_BUILD OFF)
  list(APPEND gpu_libraries ddp_app_cuda)
endif()
if(TARGET ddp::emulated_engine)
  add_library(ddp_app_emulated_cuda OBJECT ${kernels_as_cpp})
  target_link_libraries(ddp_app_emulated_cuda PRIVATE ddp_as_emulated_kernels)
  set_target_properties(ddp_app_emulated_cuda PROPERTIES UNITY_BUILD OFF EXPORT_COMPILE_COMMANDS OFF)
  set(emulated_gpu_libraries ddp_emulated_cuda ddp_app_emulated_cuda)
endif()

add_library(ddp_main OBJECT src/app/main.cpp)
target_link_libraries(ddp_main PUBLIC ddp)
add_executable(ddp_mnist)
target_link_libraries(ddp_mnist PRIVATE ddp_main ${gpu_libraries})

# The same for scripts/bundle. It looks for libraries beside itself, and never in this checkout. The
# older kind of search path serves the libraries' own needs too.
add_executable(ddp_mnist_installed EXCLUDE_FROM_ALL)
target_link_libraries(ddp_mnist_installed PRIVATE ddp_main ${gpu_libraries})
target_link_options(ddp_mnist_installed PRIVATE LINKER:--disable-new-dtags)
set_target_properties(ddp_mnist_installed PROPERTIES BUILD_WITH_INSTALL_RPATH ON
  INSTALL_RPATH $ORIGIN/../lib/ddp_mnist INSTALL_RPATH_USE_LINK_PATH ON)

if(TARGET ddp::emulated_engine)
  add_executable(ddp_mnist_emulated)
  target_link_libraries(ddp_mnist_emulated PRIVATE ddp_main ${emulated_gpu_libraries})
endif()

# The container's recipes copy no bench/.
if(EXISTS ${PROJECT_SOURCE_DIR}/bench)
  add_executable(fma_peak EXCLUDE_FROM_ALL bench/fma_peak.cpp)
  target_include_directories(fma_peak PRIVATE . src)
  target_link_libraries(fma_peak PRIVATE hwy::hwy)
endif()

set(backends cpu)
if(DDP_HAS_CUDA)
  set(backends "cpu, cuda")
  if(NOT DDP_NCCL_INCLUDE_DIR)
    string(APPEND backends " (one GPU: NCCL was not found; install it or set NCCL_HOME)")
  endif()
  if(NOT DDP_CUDNN_INCLUDE_DIR)
    string(APPEND backends " (no ResNets on GPUs: cuDNN was not found; install it or set CUDNN_HOME)")
  endif()
elseif(DDP_CUDA AND DDP_NVCC)
  string(APPEND backends " (nvcc was found but not cuBLAS, so no GPUs: install it or set CUBLAS_HOME)")
endif()
set(DDP_BACKENDS "${backends}" CACHE INTERNAL "For the last line of make")
