# An outside project that uses an installed peerheap.
cmake_minimum_required(VERSION 3.22)
project(consumer LANGUAGES CXX)

find_package(peerheap 0.1 REQUIRED)

add_executable(consumer ../../examples/custom_kernel.cpp)
target_link_libraries(consumer PRIVATE peerheap::peerheap)

# Each installed header compiles by itself, with no CUDA toolkit in sight.
get_target_property(include peerheap::peerheap INTERFACE_INCLUDE_DIRECTORIES)
file(GLOB headers RELATIVE ${include} ${include}/peerheap/*.hpp ${include}/peerheap/device/*.hpp)
foreach(header IN LISTS headers)
  string(MAKE_C_IDENTIFIER ${header} name)
  file(CONFIGURE OUTPUT ${name}.cpp CONTENT "#include <${header}>\n")
  target_sources(consumer PRIVATE ${PROJECT_BINARY_DIR}/${name}.cpp)
endforeach()
