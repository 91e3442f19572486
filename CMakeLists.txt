cmake_minimum_required(VERSION 3.18)
project(holdall LANGUAGES NONE)

set(how_to_install "`apt install g++` (Debian, Ubuntu) or `dnf install gcc-c++` (Fedora)")
include(CheckLanguage)
check_language(CXX)
if(NOT CMAKE_CXX_COMPILER)
  message(FATAL_ERROR "Holdall needs a C++ compiler to build its kernels. Install one with ${how_to_install}.")
endif()
enable_language(CXX)

option(HOLDALL_WERROR "Treat warnings as errors" OFF)
option(HOLDALL_PYTHON "Build the Python module, beside libholdall.so" ON)
option(HOLDALL_ONE_ISA "Build the kernels for the oldest instruction set alone, which is quicker" OFF)
set(HOLDALL_SANITIZE "" CACHE STRING "A sanitizer to build with: address, which also finds leaks, or thread")

if(NOT CMAKE_CXX_COMPILER_ID MATCHES "GNU|Clang" OR NOT cxx_std_20 IN_LIST CMAKE_CXX_COMPILE_FEATURES)
  message(FATAL_ERROR "Holdall's kernels need a GCC or Clang that knows C++20. Install one with ${how_to_install}.")
endif()

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)

if(HOLDALL_PYTHON)
  find_package(Python 3.11 REQUIRED COMPONENTS Interpreter OPTIONAL_COMPONENTS Development.Module)
  if(NOT Python_Development.Module_FOUND)
    message(FATAL_ERROR "Holdall needs Python's headers: `apt install python3-dev` or `dnf install python3-devel`.")
  endif()
  find_package(nanobind CONFIG REQUIRED)
endif()
find_package(Threads REQUIRED)

# Contraction would let the compiler round one expression differently in two places.
set(common_flags -Wall -Wextra -ffp-contract=off -fno-math-errno -fwrapv)
if(HOLDALL_WERROR)
  list(APPEND common_flags -Werror)
endif()
if(HOLDALL_SANITIZE)
  add_compile_options(-fsanitize=${HOLDALL_SANITIZE} -fno-omit-frame-pointer)
  list(APPEND common_flags -O1 -g1)
  add_link_options(-fsanitize=${HOLDALL_SANITIZE})
endif()

if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(isas baseline avx2 avx512 avx512_vnni)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  set(isas neon neon_dot)
else()
  set(isas baseline)
endif()
if(HOLDALL_ONE_ISA)
  list(GET isas 0 isas)
  set_source_files_properties(native/runtime/isa.cpp PROPERTIES
    COMPILE_DEFINITIONS "HOLDALL_ONLY_ISA=${isas};HOLDALL_ONLY_ISA_NAME=\"${isas}\"")
endif()
set(avx2_flags -mavx2 -mfma -mf16c -mprfchw)
set(avx512_flags -mavx512f -mavx512dq -mavx512bw -mavx512vl -mfma -mprfchw -mprefer-vector-width=512)
set(avx512_vnni_flags ${avx512_flags} -mavx512vnni)
set(neon_dot_flags -march=armv8.2-a+dotprod)

file(GLOB runtime_sources CONFIGURE_DEPENDS native/runtime/*.cpp native/plan/verify.cpp)
file(GLOB module_sources CONFIGURE_DEPENDS native/python/*.cpp native/python/eager/*.cpp native/plan/pack*.cpp
  native/plan/room.cpp native/quantize/*.cpp)
file(GLOB library_sources CONFIGURE_DEPENDS native/library/*.cpp)
file(GLOB kernel_sources CONFIGURE_DEPENDS native/kernels/*.cpp)

# Dot products of bytes serve only these. The other kernels are those of the instruction set before.
set(avx512_vnni_sources native/kernels/integer_matmul.cpp native/kernels/quantized_matmul.cpp)
set(neon_dot_sources ${avx512_vnni_sources})

# On x86, GCC weaves independent chains of arithmetic together only if asked. It takes a quarter off tanh.
set_source_files_properties(native/kernels/map_routines.cpp PROPERTIES
  COMPILE_OPTIONS "$<$<CXX_COMPILER_ID:GNU>:-fschedule-insns>;$<$<CXX_COMPILER_ID:GNU>:-fsched-pressure>")

# It unrolls by hand what matters, and takes several times as long to compile at -O3.
set_source_files_properties(native/kernels/conv_depthwise.cpp PROPERTIES COMPILE_OPTIONS "$<$<CONFIG:Release>:-O2>")

# An exported plan means something only to the kernels and the step loop that it was made for.
file(GLOB meaning CONFIGURE_DEPENDS native/kernels/* native/runtime/*)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${meaning})
foreach(source IN LISTS meaning)
  file(SHA256 ${source} hash)
  string(SHA256 build_id "${build_id}${hash}")
endforeach()
set_source_files_properties(native/runtime/checksum.cpp PROPERTIES COMPILE_DEFINITIONS HOLDALL_BUILD_ID="${build_id}")

add_library(runtime OBJECT ${runtime_sources})
target_include_directories(runtime PRIVATE native)
target_compile_options(runtime PRIVATE ${common_flags})

# What runs a plan, with no Python in it. It is compiled once, for all that link it.
add_library(core INTERFACE)
target_include_directories(core INTERFACE native)
target_compile_options(core INTERFACE ${common_flags})
target_link_libraries(core INTERFACE Threads::Threads $<TARGET_OBJECTS:runtime>)
add_dependencies(core runtime)

# The linker keeps the first copy of a shared inline function, so the oldest instruction set goes first.
foreach(isa IN LISTS isas)
  if(NOT DEFINED ${isa}_sources)
    set(${isa}_sources ${kernel_sources})
  endif()
  add_library(kernels_${isa} OBJECT ${${isa}_sources})
  target_include_directories(kernels_${isa} PRIVATE native)
  target_compile_definitions(kernels_${isa} PRIVATE HOLDALL_ISA=${isa})
  target_compile_options(kernels_${isa} PRIVATE ${common_flags} ${${isa}_flags})
  # Parsing the standard headers is most of a small file's time. A compiler cache saves more, but not with this.
  if(NOT CMAKE_CXX_COMPILER_LAUNCHER)
    target_precompile_headers(kernels_${isa} PRIVATE native/kernels/loops.h)
  endif()
  # The precompiled header is listed among the objects, but cannot be linked.
  target_link_libraries(core INTERFACE "$<FILTER:$<TARGET_OBJECTS:kernels_${isa}>,EXCLUDE,[.][gp]ch$>")
  add_dependencies(core kernels_${isa})
endforeach()

if(HOLDALL_PYTHON)
  nanobind_add_module(_native NOMINSIZE ${module_sources})
  target_include_directories(_native SYSTEM PRIVATE ${NB_DIR}/include)
  target_link_libraries(_native PRIVATE core)
  install(TARGETS _native LIBRARY DESTINATION holdall)
endif()

# What `holdall export` copies. Where the compiler has a static C++ library, it needs only the system's C library.
if(CMAKE_SYSTEM_NAME STREQUAL Linux)
  add_library(holdall SHARED ${library_sources})
  target_include_directories(holdall PUBLIC native/include)
  target_link_libraries(holdall PRIVATE core)
  target_link_options(holdall PRIVATE LINKER:--version-script=${PROJECT_SOURCE_DIR}/native/library/symbols.map
    $<$<CONFIG:Release>:-s>)
  include(CheckLinkerFlag)
  check_linker_flag(CXX "-static-libstdc++;-static-libgcc" has_static_cxx)
  if(has_static_cxx AND NOT HOLDALL_SANITIZE)
    target_link_options(holdall PRIVATE -static-libstdc++ -static-libgcc LINKER:--gc-sections)
  endif()
  install(TARGETS holdall LIBRARY DESTINATION holdall/_runtime/lib)
  install(DIRECTORY native/include DESTINATION holdall/_runtime)
endif()
