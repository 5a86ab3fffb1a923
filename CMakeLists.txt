# setup.py drives this file and finds the tools that it needs.
cmake_minimum_required(VERSION 3.26)

set(SLOTMAP_ARCHITECTURES "" CACHE STRING "Compute capabilities, such as 80;90;100f")
set(SLOTMAP_DLPACK_INCLUDE "" CACHE PATH "The folder that holds dlpack/dlpack.h")

# Machine code only: the driver would compile PTX at run time. setmaxnreg needs sm_90a.
list(TRANSFORM SLOTMAP_ARCHITECTURES REPLACE "^90$" "90a" OUTPUT_VARIABLE codes)
list(TRANSFORM codes APPEND "-real" OUTPUT_VARIABLE CMAKE_CUDA_ARCHITECTURES)

project(slotmap LANGUAGES CXX CUDA)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CUDA_STANDARD 20)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CUDA_RUNTIME_LIBRARY Static)
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_SKIP_RPATH ON)

find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)

# Kernels and their launchers know nothing of Python.
file(GLOB_RECURSE kernel_sources CONFIGURE_DEPENDS csrc/*.cu)
add_library(kernels OBJECT ${kernel_sources})
target_include_directories(kernels PUBLIC csrc)
# --fmad=false: kernels that must agree bit for bit cannot leave contraction to the compiler.
# --threads: or the last file to start would leave a core idle for a minute.
target_compile_options(kernels PRIVATE
  --fmad=false --expt-relaxed-constexpr -Xptxas=-warn-spills --threads=2)

# Runs in every build, since a source that was deleted counts too.
add_custom_target(fingerprints BYPRODUCTS fingerprints.cpp VERBATIM
  COMMAND Python::Interpreter -I ${PROJECT_SOURCE_DIR}/slotmap/_fingerprints.py fingerprints.cpp)
set_source_files_properties(${PROJECT_BINARY_DIR}/fingerprints.cpp PROPERTIES
  SKIP_UNITY_BUILD_INCLUSION ON)

file(GLOB_RECURSE host_sources CONFIGURE_DEPENDS csrc/*.cpp)
list(JOIN codes [[","]] listed)
set_source_files_properties(csrc/runtime/support.cpp PROPERTIES
  COMPILE_DEFINITIONS "SLOTMAP_ARCHITECTURES=\"${listed}\"")
file(CONFIGURE OUTPUT exports.map CONTENT "{ global: PyInit__C; local: *; };")

function(add_extension name)
  pybind11_add_module(${name} ${ARGN} NO_EXTRAS
    ${host_sources} ${PROJECT_BINARY_DIR}/fingerprints.cpp)
  target_link_libraries(${name} PRIVATE kernels)
  # As one unit, since pybind11's templates take ten seconds in each.
  set_target_properties(${name} PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
  target_include_directories(${name} SYSTEM PRIVATE
    ${SLOTMAP_DLPACK_INCLUDE} ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
  target_compile_options(${name} PRIVATE -Wall -Wextra -Wno-missing-field-initializers)
  # Keep our CUDA and C++ runtimes private, since torch brings its own.
  target_link_options(${name} PRIVATE LINKER:--version-script=${PROJECT_BINARY_DIR}/exports.map)
endfunction()

add_extension(_C)
target_link_options(_C PRIVATE LINKER:--strip-all LINKER:--gc-sections)
# A process has one shared libstdc++, often older than this compiler's, as under conda.
include(CheckLinkerFlag)
check_linker_flag(CXX -static-libstdc++ HAS_STATIC_LIBSTDCXX)
if(HAS_STATIC_LIBSTDCXX)
  target_link_options(_C PRIVATE -static-libstdc++)
  # Or pybind11 would hand our exceptions to other modules, and so to the other C++ runtime.
  target_compile_definitions(_C PRIVATE [[PYBIND11_STDLIB="_slotmap_libstdcpp"]])
else()
  message(WARNING "libstdc++.a is missing, so the extension needs this system's libstdc++")
endif()

# For `make test-asan`: the host code under ASan and UBSan, around the same kernels.
add_extension(_C_asan EXCLUDE_FROM_ALL)
set_target_properties(_C_asan PROPERTIES OUTPUT_NAME _C LIBRARY_OUTPUT_DIRECTORY asan)
set(sanitize -fsanitize=address,undefined -fno-sanitize-recover=all)
target_compile_options(_C_asan PRIVATE ${sanitize} -O1 -g1 -D_GLIBCXX_ASSERTIONS)
target_link_options(_C_asan PRIVATE ${sanitize})
