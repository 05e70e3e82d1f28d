cmake_minimum_required(VERSION 3.26)
project(gradwire LANGUAGES C)

option(GRADWIRE_WERROR "Treat compiler warnings as errors" OFF)
if(NOT CMAKE_C_COMPILER_ID MATCHES "GNU|Clang")
  message(FATAL_ERROR "gradwire's kernels need GCC or Clang")
endif()

# Only the compiler knows its target: on macOS, CMAKE_SYSTEM_PROCESSOR is the host's, and a
# universal2 build has two targets.
function(check_every_target result condition)
  set(CMAKE_TRY_COMPILE_TARGET_TYPE STATIC_LIBRARY)
  try_compile(holds SOURCE_FROM_CONTENT target.c "#if !(${condition})\n#error\n#endif\nint holds;\n"
              NO_CACHE)
  set(${result} ${holds} PARENT_SCOPE)
endfunction()

check_every_target(SUPPORTED "__SIZEOF_INT128__ && __BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__")
if(NOT SUPPORTED)
  message(FATAL_ERROR "gradwire needs a 64-bit little-endian target, such as x86-64 or aarch64. "
                      "On 32-bit Arm or x86, use a 64-bit system and Python.")
endif()
check_every_target(ALL_X86 "defined(__x86_64__)")
check_every_target(NO_X86 "!defined(__x86_64__)")

# scikit-build-core names the component only where Python has the limited API. A free-threaded one
# does not.
if(SKBUILD_SABI_COMPONENT)
  find_package(Python REQUIRED COMPONENTS Interpreter ${SKBUILD_SABI_COMPONENT})
  set(LIMITED_API USE_SABI ${SKBUILD_SABI_VERSION})
else()
  find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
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

set(SOURCE gradwire/_kernels/c)
set(SHARED ${SOURCE}/binding.c ${SOURCE}/dispatch.c ${SOURCE}/tables.c)
file(GLOB KERNELS CONFIGURE_DEPENDS RELATIVE ${CMAKE_SOURCE_DIR} ${SOURCE}/*.c)
list(REMOVE_ITEM KERNELS ${SHARED})

# The prototypes in api/ give the table through which every kernel is called. This runs at every
# build, and rewrites only what has changed.
set(GENERATED ${CMAKE_BINARY_DIR}/generated)
add_custom_target(
  generated
  COMMAND ${Python_EXECUTABLE} ${CMAKE_SOURCE_DIR}/tools/bind_kernels.py --c ${GENERATED}
  BYPRODUCTS ${GENERATED}/kernel_api.h ${GENERATED}/kernel_table.c ${GENERATED}/source_checksum.h
  VERBATIM)
list(APPEND KERNELS ${GENERATED}/kernel_table.c)
include_directories(${SOURCE} ${GENERATED})

Python_add_library(_gradwire_native MODULE ${LIMITED_API} WITH_SOABI ${SHARED})
add_dependencies(_gradwire_native generated)

# In a universal2 build, the Arm half must not see these.
function(add_x86_options target)
  set(options ${ARGN})
  if(NOT ALL_X86)
    list(TRANSFORM options PREPEND "SHELL:-Xarch_x86_64 ")
    list(APPEND options -Wno-unused-command-line-argument)
  endif()
  target_compile_options(${target} PRIVATE ${options})
endfunction()

function(add_level level)
  add_library(${level} OBJECT ${KERNELS})
  add_dependencies(${level} generated)
  target_compile_definitions(${level} PRIVATE GW_LEVEL=${level})
  # Points at a kernel that lacks its prototype, which would otherwise fail obscurely in the linker.
  target_compile_options(${level} PRIVATE -Wmissing-prototypes)
  target_link_libraries(_gradwire_native PRIVATE ${level})
endfunction()

add_level(portable)
if(NOT NO_X86)
  set(AVX2 -DGW_AVX2 -mavx2 -mfma -mbmi -mbmi2 -mpopcnt)
  add_level(avx2)
  add_x86_options(avx2 ${AVX2})
  add_level(avx512)
  add_x86_options(avx512 ${AVX2} -DGW_AVX512 -mavx512f -mavx512bw -mavx512dq -mavx512vl -mavx512vbmi
                  -mavx512vnni -mpclmul -mvpclmulqdq -mtune=icelake-server -mprefer-vector-width=512)
  add_x86_options(_gradwire_native -DGW_HAS_X86_LEVELS)
endif()

# Outside the package, so that a clone's own gradwire/ finds the installed build.
install(TARGETS _gradwire_native DESTINATION .)
