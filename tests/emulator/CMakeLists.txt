# Builds the mHC kernels and their host path as plain C++, into the module `emulated`.
cmake_minimum_required(VERSION 3.26)
project(emulated LANGUAGES CXX)

option(SANITIZE "Check every access of a kernel with ASan and UBSan" ON)
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
set(CMAKE_PREFIX_PATH ${Python_SITELIB})
find_package(pybind11 CONFIG REQUIRED)
find_path(CUDA_INCLUDE cuda_bf16.h HINTS ${Python_SITELIB}/nvidia/cu13/include
  PATHS /usr/local/cuda/include REQUIRED)

set(csrc ${CMAKE_CURRENT_SOURCE_DIR}/../../csrc)
file(GLOB_RECURSE kernels CONFIGURE_DEPENDS ${csrc}/mhc/*.cu)
file(GLOB_RECURSE host CONFIGURE_DEPENDS *.cpp ${csrc}/mhc/*.cpp ${csrc}/runtime/*.cpp)
set_source_files_properties(${kernels} PROPERTIES
  LANGUAGE CXX COMPILE_OPTIONS "-include;${CMAKE_CURRENT_SOURCE_DIR}/language.h")
set_source_files_properties(${host} PROPERTIES COMPILE_OPTIONS -fno-sanitize=all)

pybind11_add_module(emulated NO_EXTRAS ${kernels} ${host})
# This folder comes first, so that its runtime/ptx*.cuh stand in for the real ones.
target_include_directories(emulated PRIVATE . ${csrc})
target_include_directories(emulated SYSTEM PRIVATE
  ${CUDA_INCLUDE} ${CUDA_INCLUDE}/cccl ${Python_SITELIB}/tvm_ffi/include)
target_compile_definitions(emulated PRIVATE [[SLOTMAP_ARCHITECTURES="80","90a"]])
target_compile_options(emulated PRIVATE
  -O1 -g1 -march=native -ffp-contract=off -fno-strict-aliasing -fcf-protection=none -Wno-psabi)
target_link_options(emulated PRIVATE LINKER:-Bsymbolic)

if(SANITIZE)
  set(sanitize -fsanitize=address,alignment,bounds -fno-sanitize-recover=all)
  # ASan cannot follow a switch of stacks.
  target_compile_options(emulated PRIVATE ${sanitize} --param=asan-stack=0)
  target_link_options(emulated PRIVATE ${sanitize})
endif()
