# The CUDA plug-in. It holds cudart, and finds NVIDIA's other libraries in their wheels or on the system.
set(CMAKE_CUDA_ARCHITECTURES ${ONEFIT_CUDA_ARCHS})
set(CMAKE_CUDA_STANDARD 20)
enable_language(CUDA)
# CMake knows these from 3.25.2 on.
set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)
set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20)
find_package(CUDAToolkit 13 REQUIRED)

locate_in_package(nvml_headers nvidia-nvml-dev nvidia/cu13/include/nvml.h)
file(COPY ${nvml_headers} DESTINATION nvml) # alone, since its folder may hold another CUDA's headers

file(GLOB_RECURSE kernel_sources CONFIGURE_DEPENDS src/backends/cuda/*.cu)
set(sm90a_sources ${kernel_sources})
list(FILTER sm90a_sources INCLUDE REGEX "_sm90a\\.cu$")
set(sm89_sources ${kernel_sources})
list(FILTER sm89_sources INCLUDE REGEX "_sm89\\.cu$")
list(REMOVE_ITEM kernel_sources ${sm90a_sources} ${sm89_sources})
file(GLOB_RECURSE host_sources CONFIGURE_DEPENDS src/backends/cuda/*.cpp)
list(FILTER host_sources EXCLUDE REGEX "/(loader|without_sm90a)\\.cpp$")

function(add_kernels target architectures)
  add_library(${target} OBJECT ${ARGN})
  target_include_directories(${target} PRIVATE src include)
  target_compile_options(${target} PRIVATE --expt-relaxed-constexpr --extended-lambda -lineinfo)
  set_target_properties(${target} PROPERTIES
    CUDA_ARCHITECTURES "${architectures}"
    CUDA_VISIBILITY_PRESET hidden
    POSITION_INDEPENDENT_CODE ON)
endfunction()

add_library(onefit_cuda MODULE ${host_sources})
add_kernels(onefit_kernels "${ONEFIT_CUDA_ARCHS}" ${kernel_sources})
target_link_libraries(onefit_cuda PRIVATE onefit_kernels)

# Ada runs the kernels of 8.0, but for those that use its FP8 tensor cores.
set(sm89_archs ${ONEFIT_CUDA_ARCHS})
if("80-real" IN_LIST sm89_archs AND NOT sm89_archs MATCHES "(^|;)89")
  list(APPEND sm89_archs 89-real)
endif()
add_kernels(onefit_kernels_sm89 "${sm89_archs}" ${sm89_sources})
target_link_libraries(onefit_cuda PRIVATE onefit_kernels_sm89)

# Hopper's own kernels are compiled for it alone.
set(sm90a_archs ${ONEFIT_CUDA_ARCHS})
list(FILTER sm90a_archs INCLUDE REGEX "^90a")
if(sm90a_archs)
  add_kernels(onefit_kernels_sm90a "${sm90a_archs}" ${sm90a_sources})
  target_link_libraries(onefit_cuda PRIVATE onefit_kernels_sm90a)
else()
  target_sources(onefit_cuda PRIVATE src/backends/cuda/runtime/without_sm90a.cpp)
  target_compile_definitions(onefit_cuda PRIVATE ONEFIT_WITHOUT_SM90A)
endif()

target_include_directories(onefit_cuda PRIVATE src)
target_include_directories(onefit_cuda SYSTEM PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/nvml)
target_link_libraries(onefit_cuda PRIVATE
  onefit CUDA::cudart_static CUDA::cuda_driver CUDA::cublasLt ${CMAKE_DL_LIBS})
target_link_options(onefit_cuda PRIVATE LINKER:--no-undefined)
set_target_properties(onefit_cuda PROPERTIES
  CXX_VISIBILITY_PRESET hidden
  BUILD_WITH_INSTALL_RPATH ON # never the folder of the driver's stub
  INSTALL_RPATH "$ORIGIN;$ORIGIN/../../nvidia/cu13/lib;$ORIGIN/../../nvidia/nccl/lib;${CUDAToolkit_LIBRARY_DIR}")
install(TARGETS onefit_cuda LIBRARY DESTINATION onefit/lib)
