cmake_minimum_required(VERSION 3.22)
project(unmask LANGUAGES CXX)

if(CMAKE_CXX_COMPILER_ID STREQUAL "MSVC")
  message(FATAL_ERROR "unmask's kernels use vector extensions that cl.exe lacks. "
                      "Add Visual Studio's \"C++ Clang tools for Windows\" component and build with -T ClangCL.")
elseif(CMAKE_CXX_COMPILER_ID STREQUAL "GNU" AND CMAKE_CXX_COMPILER_VERSION VERSION_LESS 12)
  message(FATAL_ERROR "unmask needs GCC 12 or newer, or Clang 16 or newer. Point CXX at one of them.")
endif()

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)

# clang-cl takes GCC-style options behind a prefix.
if(MSVC)
  set(gcc "/clang:")
endif()

add_library(core STATIC
  csrc/kernels/dispatch.cpp csrc/kernels/portable.cpp
  csrc/attender.cpp csrc/experts.cpp csrc/matrix.cpp csrc/pool.cpp csrc/recurrence.cpp csrc/refiner.cpp
  csrc/sampler.cpp csrc/transformer.cpp)
target_include_directories(core PUBLIC csrc)
# No contraction: a row must round the same way on every path through the code.
target_compile_options(core PRIVATE ${gcc}-O3 ${gcc}-ffp-contract=off ${gcc}-fno-math-errno)
find_package(Threads REQUIRED)
target_link_libraries(core PUBLIC Threads::Threads)

# Only a kernel file is compiled for its instruction set, so one binary runs everywhere.
function(add_kernels source)
  list(TRANSFORM ARGN PREPEND "${gcc}")
  target_sources(core PRIVATE ${source})
  set_source_files_properties(${source} PROPERTIES COMPILE_OPTIONS "${ARGN}")
endfunction()

include(CheckCXXSymbolExists)
check_cxx_symbol_exists(__x86_64__ "" X86_64)
check_cxx_symbol_exists(__aarch64__ "" AARCH64)
if(X86_64)
  add_kernels(csrc/kernels/avx2.cpp -mavx2 -mfma -mf16c)
  set(avx512 -mavx512f -mavx512bw -mavx512dq -mavx512vl -mfma -mf16c)
  add_kernels(csrc/kernels/avx512_bw.cpp ${avx512})
  add_kernels(csrc/kernels/avx512_vnni.cpp ${avx512} -mavx512vnni)
elseif(AARCH64)
  add_kernels(csrc/kernels/neon.cpp -march=armv8.2-a+dotprod)
endif()

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)
nanobind_add_module(_core NB_STATIC NOMINSIZE NOSTRIP
  csrc/bindings/module.cpp csrc/bindings/refiner.cpp csrc/bindings/transformer.cpp)
target_link_libraries(_core PRIVATE core)
install(TARGETS _core LIBRARY DESTINATION unmask)
