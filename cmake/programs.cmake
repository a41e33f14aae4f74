# The C++ examples, benchmarks and tests.
file(GLOB example_sources CONFIGURE_DEPENDS examples/cpp/*.cpp tests/fuzz/*.cpp)
foreach(source ${example_sources})
  get_filename_component(name ${source} NAME_WE)
  add_executable(${name} ${source})
  target_link_libraries(${name} PRIVATE onefit)
endforeach()

# They need a GPU, so only `--target op_benchmarks` builds them.
add_custom_target(op_benchmarks)
file(GLOB benchmark_sources CONFIGURE_DEPENDS bench/ops/*.cpp)
foreach(source ${benchmark_sources})
  get_filename_component(name ${source} NAME_WE)
  add_executable(bench_${name} EXCLUDE_FROM_ALL ${source})
  target_include_directories(bench_${name} PRIVATE src)
  target_link_libraries(bench_${name} PRIVATE onefit)
  add_dependencies(op_benchmarks bench_${name})
endforeach()

include(FetchContent)
set(INSTALL_GTEST OFF)
FetchContent_Declare(googletest
  URL https://github.com/google/googletest/archive/refs/tags/v1.15.2.tar.gz
  DOWNLOAD_EXTRACT_TIMESTAMP ON
  FIND_PACKAGE_ARGS NAMES GTest)
FetchContent_MakeAvailable(googletest)

file(GLOB_RECURSE test_sources CONFIGURE_DEPENDS tests/cpp/*.cpp)
add_executable(op_tests ${test_sources})
target_include_directories(op_tests PRIVATE src tests/cpp)
target_link_libraries(op_tests PRIVATE onefit onefit_json GTest::gtest_main)
set_target_properties(op_tests PROPERTIES UNITY_BUILD ${ONEFIT_UNITY} UNITY_BUILD_BATCH_SIZE 6)
target_compile_options(op_tests PRIVATE ${hot_options})
add_dependencies(op_tests onefit_worker)
if(TARGET onefit_gloo)
  add_dependencies(op_tests onefit_gloo)
endif()
add_test(NAME ops COMMAND op_tests)
