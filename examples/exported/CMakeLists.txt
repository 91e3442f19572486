# cmake -S examples/exported -B build/example -DHOLDALL=/path/to/exported && cmake --build build/example
cmake_minimum_required(VERSION 3.18)
project(exported LANGUAGES C CXX)

set(HOLDALL "" CACHE PATH "A folder that `holdall export` has written")
if(NOT EXISTS ${HOLDALL}/include/holdall.h)
  message(FATAL_ERROR "Give -DHOLDALL=FOLDER, with a folder that `holdall export` has written.")
endif()

add_library(holdall SHARED IMPORTED)
set_target_properties(holdall PROPERTIES
  IMPORTED_LOCATION ${HOLDALL}/lib/libholdall.so INTERFACE_INCLUDE_DIRECTORIES ${HOLDALL}/include)

add_executable(run_once run_once.c)
target_link_libraries(run_once PRIVATE holdall)

add_executable(shared_weights shared_weights.cpp)
target_compile_features(shared_weights PRIVATE cxx_std_14)
target_link_libraries(shared_weights PRIVATE holdall)
