cmake_minimum_required(VERSION 3.26)
project(gradwire LANGUAGES C)

option(GRADWIRE_WERROR "Treat compiler warnings as errors" OFF)
find_package(Python REQUIRED COMPONENTS Interpreter Development.SABIModule)
if(NOT CMAKE_C_COMPILER_ID MATCHES "GNU|Clang")
  message(FATAL_ERROR "gradwire's kernels need GCC or Clang")
endif()

set(CMAKE_C_STANDARD 11)
set(CMAKE_C_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

# Contraction would change the bits of a result. The two -fno flags change none: they only say that
# nobody reads errno or traps, which lets loops with comparisons vectorize.
add_compile_options(-O3 -ffp-contract=off -fno-math-errno -fno-trapping-math -Wall -Wextra -Wshadow)
if(CMAKE_C_COMPILER_ID MATCHES "Clang")
  # UNROLL is a hint, and some of its loops have a constant length for only some callers.
  add_compile_options(-Wno-pass-failed)
endif()
if(GRADWIRE_WERROR)
  add_compile_options(-Werror)
endif()

set(SOURCE src/gradwire/_kernels/c)
set(SHARED ${SOURCE}/binding.c ${SOURCE}/dispatch.c ${SOURCE}/tables.c)
file(GLOB KERNELS CONFIGURE_DEPENDS RELATIVE ${CMAKE_SOURCE_DIR} ${SOURCE}/*.c)
list(REMOVE_ITEM KERNELS ${SHARED})
Python_add_library(_native MODULE USE_SABI 3.11 WITH_SOABI ${SHARED})

function(add_level level)
  add_library(${level} OBJECT ${KERNELS})
  target_compile_options(${level} PRIVATE -DGW_LEVEL=${level} ${ARGN})
  target_link_libraries(_native PRIVATE ${level})
endfunction()

add_level(portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64" AND NOT CMAKE_OSX_ARCHITECTURES MATCHES "arm64")
  set(AVX2 -DGW_AVX2 -mavx2 -mfma -mbmi -mbmi2 -mpopcnt)
  add_level(avx2 ${AVX2})
  add_level(avx512 ${AVX2} -DGW_AVX512 -mavx512f -mavx512bw -mavx512dq -mavx512vl -mavx512vbmi
            -mavx512vnni -mpclmul -mvpclmulqdq -mtune=icelake-server -mprefer-vector-width=512)
  target_compile_definitions(_native PRIVATE GW_HAS_X86_LEVELS)
endif()

install(TARGETS _native DESTINATION gradwire/_kernels)
