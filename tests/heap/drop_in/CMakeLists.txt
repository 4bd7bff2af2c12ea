# A C++ program whose kernels are in a static library. `with-cmake` builds it.
cmake_minimum_required(VERSION 3.22)
project(unchanged LANGUAGES CXX CUDA)

find_package(cuda_allocator QUIET)
if(NOT cuda_allocator_FOUND)
  add_subdirectory(../../.. cuda_allocator)
endif()

add_library(kernels STATIC library.cu)
target_link_libraries(kernels PUBLIC cuda_allocator::drop_in)
target_include_directories(kernels PUBLIC ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})

add_executable(unchanged main.cpp limits.cu)
target_link_libraries(unchanged PRIVATE kernels)
