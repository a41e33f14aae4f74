cmake_minimum_required(VERSION 3.25)
project(onefit VERSION 0.1.0 LANGUAGES CXX)

set(ONEFIT_CUDA AUTO CACHE STRING "Build the CUDA plug-in: ON, OFF, or AUTO to build it if the toolkit allows")
# Each serves the later cards of its generation too, as 80 does 8.6 and 8.9. The PTX serves other generations.
set(ONEFIT_CUDA_ARCHS "75-real;80-real;90a-real;100-real;120-real;80-virtual" CACHE STRING
  "As CMAKE_CUDA_ARCHITECTURES")
option(ONEFIT_TESTS "Build the C++ tests, examples and benchmarks" OFF)
option(ONEFIT_UNITY "Compile each folder of the engine as one unit" ON)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_BUILD_RPATH_USE_ORIGIN ON)
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-Wno-missing-field-initializers;-Wno-psabi>")

include(cmake/dependencies.cmake)

file(GLOB_RECURSE engine_sources CONFIGURE_DEPENDS src/*.cpp)
list(FILTER engine_sources EXCLUDE REGEX "src/backends/(cuda|gloo)/")
add_library(onefit SHARED ${engine_sources} src/backends/cuda/loader.cpp)
target_include_directories(onefit PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include> PRIVATE src)
target_compile_features(onefit PUBLIC cxx_std_20)
target_link_libraries(onefit PRIVATE onefit_json onefit_blas Threads::Threads ${CMAKE_DL_LIBS})
target_compile_options(onefit PRIVATE -fopenmp-simd -fno-math-errno -fno-trapping-math -fno-semantic-interposition)
set_target_properties(onefit PROPERTIES INSTALL_RPATH "$ORIGIN")
# Most of a file's time goes into headers that its neighbours share. The CPU's kernels have little in common.
set_target_properties(onefit PROPERTIES UNITY_BUILD ${ONEFIT_UNITY} UNITY_BUILD_MODE GROUP)
list(FILTER engine_sources EXCLUDE REGEX "src/backends/cpu/")
# The sanitizers' builds are not optimised, but for the code where their tests spend the time.
set(hot_options $<$<CONFIG:None>:-O1>)
file(GLOB cpu_sources src/backends/cpu/*.cpp)
set_source_files_properties(${cpu_sources} PROPERTIES COMPILE_OPTIONS ${hot_options})
foreach(source ${engine_sources})
  cmake_path(GET source PARENT_PATH folder)
  cmake_path(RELATIVE_PATH folder)
  string(MAKE_C_IDENTIFIER ${folder} group)
  set_source_files_properties(${source} PROPERTIES UNITY_GROUP ${group})
endforeach()
install(TARGETS onefit EXPORT onefit LIBRARY DESTINATION onefit/lib INCLUDES DESTINATION onefit/include)
install(IMPORTED_RUNTIME_ARTIFACTS onefit_blas LIBRARY DESTINATION onefit/lib)

# For find_package(onefit), with site-packages in CMAKE_PREFIX_PATH.
include(CMakePackageConfigHelpers)
write_basic_package_version_file(onefit-config-version.cmake COMPATIBILITY SameMajorVersion)
install(DIRECTORY include DESTINATION onefit)
install(EXPORT onefit NAMESPACE onefit:: FILE onefit-config.cmake DESTINATION onefit/lib/cmake/onefit)
install(FILES ${PROJECT_BINARY_DIR}/onefit-config-version.cmake DESTINATION onefit/lib/cmake/onefit)

set_source_files_properties(src/backends/remote/cluster.cpp src/backends/remote/worker.cpp PROPERTIES
  COMPILE_DEFINITIONS ONEFIT_VERSION="${PROJECT_VERSION}")
add_executable(onefit_worker programs/worker.cpp)
target_link_libraries(onefit_worker PRIVATE onefit)
set_target_properties(onefit_worker PROPERTIES INSTALL_RPATH "$ORIGIN")
install(TARGETS onefit_worker RUNTIME DESTINATION onefit/lib)

find_path(GLOO_HEADERS gloo/allreduce.h)
find_library(GLOO_LIBRARY gloo)
if(GLOO_HEADERS AND GLOO_LIBRARY)
  add_library(onefit_gloo MODULE src/backends/gloo/plugin.cpp)
  target_include_directories(onefit_gloo PRIVATE src include ${GLOO_HEADERS})
  target_link_libraries(onefit_gloo PRIVATE ${GLOO_LIBRARY})
  install(TARGETS onefit_gloo LIBRARY DESTINATION onefit/lib)
else()
  message(STATUS "onefit: building without Gloo, which only several CPU devices need")
endif()

file(GLOB binding_sources CONFIGURE_DEPENDS bindings/*.cpp)
nanobind_add_module(_core NB_SUPPRESS_WARNINGS ${binding_sources})
target_link_libraries(_core PRIVATE onefit)
set_target_properties(_core PROPERTIES INSTALL_RPATH "$ORIGIN/lib" UNITY_BUILD ${ONEFIT_UNITY} UNITY_BUILD_BATCH_SIZE 4)
nanobind_add_stub(core_stub MODULE _core OUTPUT _core.pyi PYTHON_PATH $<TARGET_FILE_DIR:_core> DEPENDS _core)
install(TARGETS _core LIBRARY DESTINATION onefit)
install(FILES ${CMAKE_CURRENT_BINARY_DIR}/_core.pyi DESTINATION onefit)

include(cmake/toolkit.cmake)
find_cuda_toolkit(without_cuda)
if(NOT without_cuda)
  include(cmake/cuda.cmake)
elseif(ONEFIT_CUDA AND NOT ONEFIT_CUDA STREQUAL "AUTO")
  message(FATAL_ERROR "ONEFIT_CUDA is ON, but ${without_cuda}.")
else()
  message(STATUS "onefit: building without CUDA, as ${without_cuda}")
endif()
# pip hides the line above, so the error on a machine with a GPU repeats the reason.
set_source_files_properties(src/backends/cuda/loader.cpp PROPERTIES
  COMPILE_DEFINITIONS "ONEFIT_WITHOUT_CUDA=\"${without_cuda}\"")

# All that `cmake --install` takes, without the tests.
add_custom_target(installed)
foreach(target IN ITEMS onefit_worker core_stub onefit_gloo onefit_cuda)
  if(TARGET ${target})
    add_dependencies(installed ${target})
  endif()
endforeach()

if(ONEFIT_TESTS)
  enable_testing()
  include(cmake/programs.cmake)
endif()
