# The headers as targets, for add_subdirectory, FetchContent and find_package.
cmake_minimum_required(VERSION 3.22)
project(cuda_allocator LANGUAGES NONE)

add_library(cuda_allocator INTERFACE)
add_library(cuda_allocator::cuda_allocator ALIAS cuda_allocator)
target_include_directories(cuda_allocator INTERFACE
  $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include>
  $<INSTALL_INTERFACE:include>)
target_compile_features(cuda_allocator INTERFACE cxx_std_17 cuda_std_17)

# Gives unchanged kernels the heap. C and C++ units get the header too, since they can launch kernels and set limits.
add_library(cuda_allocator_drop_in INTERFACE)
add_library(cuda_allocator::drop_in ALIAS cuda_allocator_drop_in)
set_target_properties(cuda_allocator_drop_in PROPERTIES EXPORT_NAME drop_in)
target_link_libraries(cuda_allocator_drop_in INTERFACE cuda_allocator)
target_compile_options(cuda_allocator_drop_in INTERFACE
  "$<$<COMPILE_LANGUAGE:C,CXX,CUDA>:SHELL:-include cuda_allocator/drop_in.cuh>")

install(DIRECTORY include/ DESTINATION include)
install(TARGETS cuda_allocator cuda_allocator_drop_in EXPORT cuda_allocator)
install(EXPORT cuda_allocator NAMESPACE cuda_allocator:: FILE cuda_allocatorConfig.cmake
  DESTINATION share/cmake/cuda_allocator)
