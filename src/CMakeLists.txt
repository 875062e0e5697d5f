file(GLOB_RECURSE sources CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} *.cpp)
if(peerheap_has_cuda)
  list(FILTER sources EXCLUDE REGEX "absent")
else()
  list(FILTER sources EXCLUDE REGEX "cuda|pinned")
  list(APPEND sources exec/cuda/absent.cpp)
endif()
add_library(peerheap SHARED)
add_library(peerheap::peerheap ALIAS peerheap)

# Each list of kernels gets a source for each executor. They take longest, so they come first.
file(GLOB kernel_lists CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} protocol/catalog/*.hpp)
function(compile_kernels executor extension)
  foreach(list ${kernel_lists})
    get_filename_component(feature ${list} NAME_WE)
    set(source ${CMAKE_CURRENT_BINARY_DIR}/kernels/${feature}.${extension})
    file(CONFIGURE OUTPUT ${source} CONTENT "#include \"exec/${executor}/compile.hpp\"\n\n#include \"${list}\"\n")
    set_source_files_properties(${source} PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON COMPILE_OPTIONS $<$<CONFIG:Release>:-O3>)
    target_sources(peerheap PRIVATE ${source})
  endforeach()
endfunction()
if(peerheap_has_cuda)
  compile_kernels(cuda cu)
endif()
compile_kernels(host cpp)

target_sources(peerheap PRIVATE ${sources})
set_target_properties(peerheap PROPERTIES UNITY_BUILD_MODE GROUP)
foreach(source ${sources})
  string(REGEX MATCH "^(ops/(halo|message|cluster)|[a-z]+)" group ${source})
  string(REPLACE / _ group ${group})
  set_source_files_properties(${source} PROPERTIES UNITY_GROUP ${group})
endforeach()

if(peerheap_has_cuda)
  # GCC lets a class hold a private type only in the main file.
  set_source_files_properties(exec/cuda/blas.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
  target_link_libraries(peerheap PRIVATE CUDA::cudart_static)
  target_compile_definitions(peerheap PRIVATE PEERHEAP_HAS_NVTX)
endif()

target_include_directories(peerheap
  PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include> $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>
  PRIVATE ${CMAKE_CURRENT_SOURCE_DIR})
target_compile_features(peerheap PUBLIC cxx_std_20)
target_compile_options(peerheap PRIVATE $<$<COMPILE_LANGUAGE:CXX>:-fno-semantic-interposition>)
target_link_libraries(peerheap PRIVATE Threads::Threads ${CMAKE_DL_LIBS})
# The CUDA runtime inside stays hidden, so that a program may have another. Background threads forbid unloading.
target_link_options(peerheap PRIVATE LINKER:--exclude-libs,ALL LINKER:-Bsymbolic-functions LINKER:-z,nodelete)
set_source_files_properties(ops/names.cpp PROPERTIES COMPILE_DEFINITIONS PEERHEAP_VERSION="${PROJECT_VERSION}")
# Inline code in the headers knows the layout of shared words, so a program is rebuilt for each minor release.
set_target_properties(peerheap PROPERTIES SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR})

# For the project's own programs, which may use the headers in src/.
add_library(peerheap-internal INTERFACE)
target_include_directories(peerheap-internal INTERFACE ${CMAKE_CURRENT_SOURCE_DIR})
target_link_libraries(peerheap-internal INTERFACE peerheap Threads::Threads)
if(peerheap_has_cuda)
  target_compile_definitions(peerheap-internal INTERFACE PEERHEAP_HAS_CUDA)
  target_link_libraries(peerheap-internal INTERFACE CUDA::cudart_static)
endif()
