# What the engine needs beyond a compiler comes from the Python packages that pyproject.toml lists for the build.
find_package(Threads REQUIRED)
find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)

# Sets `variable` to the place of one of an installed package's files.
function(locate_in_package variable package file)
  execute_process(
    COMMAND ${Python_EXECUTABLE} -c
            "from importlib.metadata import distribution; print(distribution('${package}').locate_file('${file}'))"
    OUTPUT_VARIABLE path OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
  set(${variable} ${path} PARENT_SCOPE)
endfunction()

locate_in_package(nanobind_ROOT nanobind nanobind/cmake)
find_package(nanobind CONFIG REQUIRED)

locate_in_package(json_headers nlohmann-json nlohmann_json/include)
add_library(onefit_json INTERFACE IMPORTED)
target_include_directories(onefit_json INTERFACE ${json_headers})

locate_in_package(blas scipy-openblas32 scipy_openblas32)
add_library(onefit_blas SHARED IMPORTED)
set_target_properties(onefit_blas PROPERTIES IMPORTED_LOCATION ${blas}/lib/libscipy_openblas.so)
target_include_directories(onefit_blas INTERFACE ${blas}/include)
