cmake_minimum_required(VERSION 3.20)
project(moejax LANGUAGES CXX)

option(MOEJAX_WERROR "Treat warnings as errors" OFF)
set(MOEJAX_INSTRUCTION_SETS ".*" CACHE STRING "Matches those to build besides portable")
set(MOEJAX_PORTABLE_OPTIONS "" CACHE STRING "Compiler options for the portable kernels alone")
option(MOEJAX_NATIVE_TESTS "Build the C++ tests instead of the library" OFF)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
# Products are fused only where the source says so: a token's result must not depend on which
# copy of a loop computed it.
add_compile_options(-Wall -Wextra -ffp-contract=off -fno-math-errno
                    $<$<BOOL:${MOEJAX_WERROR}>:-Werror>)

find_package(Threads REQUIRED)
set(SOURCE ${CMAKE_CURRENT_SOURCE_DIR}/host_ffi/csrc)

# The operations, with no dependence on XLA.
add_library(operations STATIC
  ${SOURCE}/attention.cc ${SOURCE}/dense.cc ${SOURCE}/experts.cc ${SOURCE}/isa.cc
  ${SOURCE}/mapping.cc ${SOURCE}/neurons.cc ${SOURCE}/numa.cc ${SOURCE}/products.cc
  ${SOURCE}/recurrence.cc ${SOURCE}/stack.cc ${SOURCE}/stages.cc ${SOURCE}/thread_pool.cc
  ${SOURCE}/indexer.cc ${SOURCE}/pages.cc ${SOURCE}/streams.cc ${SOURCE}/table.cc
  ${SOURCE}/calibration.cc ${SOURCE}/workspace.cc)
target_link_libraries(operations PUBLIC Threads::Threads)

# Only these objects get instruction-set flags; isa.cc chooses among them at run time.
function(add_instruction_set name)
  if(NOT name MATCHES "^(portable|${MOEJAX_INSTRUCTION_SETS})$")
    return()
  endif()
  string(TOUPPER ${name} upper)
  target_compile_definitions(operations PRIVATE MOEJAX_HAS_${upper})
  add_library(kernels_${name} OBJECT ${SOURCE}/simd/kernels.cc)
  target_compile_definitions(kernels_${name} PRIVATE MOEJAX_ISA=${name})
  target_compile_options(kernels_${name} PRIVATE ${ARGN})
  target_sources(operations PRIVATE $<TARGET_OBJECTS:kernels_${name}>)
endfunction()

add_instruction_set(portable ${MOEJAX_PORTABLE_OPTIONS})
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(AVX2 -mavx2 -mfma -mf16c)
  add_instruction_set(avx2 ${AVX2})
  set(AVX512 ${AVX2} -mavx512f -mavx512bw -mavx512dq -mavx512vl -mavx512vnni)
  add_instruction_set(avx512_vnni ${AVX512})
  add_instruction_set(avx512_vbmi ${AVX512} -mavx512vbmi)
  include(CheckCXXCompilerFlag)
  check_cxx_compiler_flag(-mavxvnni HAS_AVX_VNNI)
  if(HAS_AVX_VNNI)
    add_instruction_set(avx_vnni ${AVX2} -mavxvnni)
  endif()
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  add_instruction_set(neon_dotprod -march=armv8.2-a+dotprod)
endif()

if(MOEJAX_NATIVE_TESTS)
  add_executable(native_tests tests/native/operations_test.cc tests/native/mixers_test.cc)
  target_include_directories(native_tests PRIVATE ${SOURCE})
  target_link_libraries(native_tests PRIVATE operations)
endif()

find_package(Python REQUIRED COMPONENTS Interpreter)
execute_process(
  COMMAND ${Python_EXECUTABLE} -c "import jaxlib; print(jaxlib.__path__[0])"
  OUTPUT_VARIABLE JAXLIB OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)

# The hybrid backend's exchange with a device. It opens libcuda at run time.
add_library(hybrid OBJECT
  ${SOURCE}/hybrid/cpu_transport.cc ${SOURCE}/hybrid/cuda_driver.cc
  ${SOURCE}/hybrid/cuda_transport.cc ${SOURCE}/hybrid/fetch.cc ${SOURCE}/hybrid/handlers.cc
  ${SOURCE}/hybrid/job.cc ${SOURCE}/hybrid/lane.cc)
target_include_directories(hybrid SYSTEM PUBLIC ${JAXLIB}/include)
target_link_libraries(hybrid PUBLIC operations ${CMAKE_DL_LIBS})

if(MOEJAX_NATIVE_TESTS)
  # It has libcuda's name, so the transport finds it already loaded.
  add_library(cuda SHARED tests/native/driver_double.cc tests/native/ptx.cc)
  set_target_properties(cuda PROPERTIES SOVERSION 1 CXX_VISIBILITY_PRESET default)
  target_compile_options(cuda PRIVATE -O2)
  add_executable(exchange_tests tests/native/exchange_test.cc)
  target_include_directories(exchange_tests PRIVATE ${SOURCE})
  target_link_libraries(exchange_tests PRIVATE hybrid cuda)
  return()
endif()

add_library(moejax_host MODULE
  ${SOURCE}/exports.cc ${SOURCE}/handlers.cc ${SOURCE}/mixer_handlers.cc)
set_target_properties(moejax_host PROPERTIES SUFFIX .so)
target_link_libraries(moejax_host PRIVATE hybrid)
install(TARGETS moejax_host LIBRARY DESTINATION host_ffi)
