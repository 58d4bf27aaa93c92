cmake_minimum_required(VERSION 3.18)
project(partition NONE)

option(PARTITION_SANITIZE "Build with AddressSanitizer and UndefinedBehaviorSanitizer" OFF)
option(PARTITION_KERNEL "Build the native kernel" ON)
if(NOT PARTITION_KERNEL)
  return()
endif()

include(CheckLanguage)
check_language(CXX)
if(CMAKE_CXX_COMPILER)
  enable_language(CXX)
endif()
if(NOT CMAKE_CXX_COMPILER_ID MATCHES "GNU|Clang" OR WIN32)
  message(WARNING "No GCC or Clang found: partition will run on its slower portable kernel.")
  return()
endif()

find_package(Python REQUIRED COMPONENTS Interpreter)
execute_process(
  COMMAND "${Python_EXECUTABLE}" -c "import jaxlib; print(jaxlib.__path__[0], end='')"
  OUTPUT_VARIABLE JAXLIB RESULT_VARIABLE JAXLIB_FAILED)
if(JAXLIB_FAILED)
  message(FATAL_ERROR "The kernel needs jaxlib's headers, but ${Python_EXECUTABLE} has no jaxlib.")
endif()

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
add_compile_options(-Wall -Wextra -Wno-psabi -ffp-contract=fast -fno-trapping-math)
if(PARTITION_SANITIZE)
  add_compile_options(-O0 -g1 -fsanitize=address,undefined -fno-sanitize-recover=all)
  add_link_options(-fsanitize=address,undefined)
endif()

set(SOURCES partition/kernels/cpu)
add_library(partition_cpu MODULE
  ${SOURCES}/product_handlers.cc ${SOURCES}/move_handlers.cc ${SOURCES}/pages.cc
  ${SOURCES}/graph_handlers.cc ${SOURCES}/instruction_sets.cc)
target_include_directories(partition_cpu SYSTEM PRIVATE "${JAXLIB}/include")
set_target_properties(partition_cpu PROPERTIES PREFIX "lib" SUFFIX ".so")
find_package(Threads REQUIRED)
target_link_libraries(partition_cpu PRIVATE Threads::Threads)

# One source, compiled once for each instruction set. Further arguments are compiler flags.
function(add_instruction_set name lanes registers)
  add_library(${name} OBJECT ${SOURCES}/product.cc)
  target_compile_definitions(${name} PRIVATE PRODUCT=${name} LANES=${lanes} REGISTERS=${registers})
  target_compile_options(${name} PRIVATE ${ARGN})
  target_link_libraries(partition_cpu PRIVATE ${name})
  target_compile_definitions(partition_cpu PRIVATE HAVE_${name})
endfunction()

add_instruction_set(generic 4 16)
include(CheckCXXSymbolExists)
check_cxx_symbol_exists(__x86_64__ "" TARGETS_X86)
if(TARGETS_X86)
  add_instruction_set(avx2 8 16 -mavx2 -mfma)
  add_instruction_set(avx512 16 32 -mavx512f -mavx512vl -mfma)
endif()
if(PARTITION_SANITIZE)
  # AVX-512's tile shapes on baseline instructions, so that every machine can check them.
  add_instruction_set(wide 16 32)
endif()

install(TARGETS partition_cpu DESTINATION partition/kernels)

# It finds CUDA's driver only when it is used, so building it needs nothing of CUDA.
add_library(partition_cuda MODULE partition/kernels/cuda/launcher.cc)
target_include_directories(partition_cuda SYSTEM PRIVATE "${JAXLIB}/include")
set_target_properties(partition_cuda PROPERTIES PREFIX "lib" SUFFIX ".so")
target_link_libraries(partition_cuda PRIVATE Threads::Threads ${CMAKE_DL_LIBS})
install(TARGETS partition_cuda DESTINATION partition/kernels)
