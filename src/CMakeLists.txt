file(GLOB_RECURSE sources CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} *.cpp)
if(peerheap_has_cuda)
  list(FILTER sources EXCLUDE REGEX "no_gpu")
else()
  list(FILTER sources EXCLUDE REGEX "cuda|pinned")
endif()
add_library(peerheap-objects OBJECT)

# The lists of kernels are compiled for each executor: a long list by itself, and the short ones together. They take
# longest, so they come first.
file(GLOB_RECURSE kernel_lists CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} kernels.hpp)
function(compile_kernels executor extension)
  foreach(list ${kernel_lists})
    set(unit other_kernels)
    if(list MATCHES "all_reduce|reduce_scatter|rms_norm|halo|experts")
      set(unit ${CMAKE_MATCH_0}_kernels)
    endif()
    list(APPEND units ${unit})
    string(APPEND ${unit} "#include \"${list}\"\n")
  endforeach()
  list(REMOVE_DUPLICATES units)
  foreach(unit ${units})
    set(source ${CMAKE_CURRENT_BINARY_DIR}/${unit}.${extension})
    file(CONFIGURE OUTPUT ${source} CONTENT "#include \"exec/${executor}/compile.hpp\"\n\n${${unit}}")
    set_source_files_properties(${source} PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON
      COMPILE_OPTIONS "$<$<CONFIG:Release>:-O3>;$<$<COMPILE_LANGUAGE:CXX>:-ffp-contract=off>")  # a CPU rounds as a GPU does
    target_sources(peerheap-objects PRIVATE ${source})
  endforeach()
endfunction()
if(peerheap_has_cuda)
  compile_kernels(cuda cu)
endif()
compile_kernels(host cpp)

target_sources(peerheap-objects PRIVATE ${sources})
set_target_properties(peerheap-objects PROPERTIES UNITY_BUILD_MODE GROUP)
foreach(source ${sources})
  if(source MATCHES "^(base|bootstrap|nccl|tuning)/")
    set(group setup)
  elseif(source MATCHES "^(exec|memory|peer)/")
    set(group devices)
  elseif(source MATCHES "^(ops/halo|ops/p2p|ops/experts|capi)/")
    set(group halo_p2p_and_c)
  else()
    set(group operations)
  endif()
  set_source_files_properties(${source} PROPERTIES UNITY_GROUP ${group})
endforeach()

# GCC lets a class hold a private type only in the main file.
set_source_files_properties(exec/cuda/blas.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
set_target_properties(peerheap-objects PROPERTIES POSITION_INDEPENDENT_CODE ON)
target_compile_options(peerheap-objects PRIVATE $<$<COMPILE_LANGUAGE:CXX>:-fno-semantic-interposition>)
target_compile_definitions(peerheap-objects PRIVATE PEERHEAP_VERSION="${PROJECT_VERSION}")

# For the project's own code, which may use the headers in src/.
add_library(peerheap-headers INTERFACE)
target_include_directories(peerheap-headers INTERFACE ${PROJECT_SOURCE_DIR}/include ${CMAKE_CURRENT_SOURCE_DIR})
target_compile_features(peerheap-headers INTERFACE cxx_std_20)
target_link_libraries(peerheap-headers INTERFACE Threads::Threads ${CMAKE_DL_LIBS})
if(peerheap_has_cuda)
  target_compile_definitions(peerheap-headers INTERFACE PEERHEAP_HAS_CUDA)
  target_link_libraries(peerheap-headers INTERFACE CUDA::cudart_static)
endif()
target_link_libraries(peerheap-objects PUBLIC peerheap-headers)

function(add_shared_library name exports)
  add_library(${name} SHARED $<TARGET_OBJECTS:peerheap-objects>)
  target_link_libraries(${name} PRIVATE $<BUILD_INTERFACE:peerheap-headers>)
  target_include_directories(${name}
    PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include> $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
  target_compile_features(${name} PUBLIC cxx_std_20)
  # The CUDA runtime inside stays hidden, so that a program may have another. Background threads forbid unloading.
  target_link_options(${name} PRIVATE LINKER:--exclude-libs,ALL LINKER:-Bsymbolic-functions LINKER:-z,nodelete)
  target_link_options(${name} PRIVATE LINKER:--version-script,${CMAKE_CURRENT_SOURCE_DIR}/${exports})
  set_target_properties(${name} PROPERTIES LINK_DEPENDS ${CMAKE_CURRENT_SOURCE_DIR}/${exports})
endfunction()

# The Python package's own copy, whose extension and command use more than the public API. The tests use it too.
add_shared_library(peerheap-internal internal.map)

if(NOT SKBUILD)
  add_shared_library(peerheap exports.map)
  add_library(peerheap::peerheap ALIAS peerheap)
  # Inline code in the headers knows the layout of shared words, so a program is rebuilt for each minor release.
  set_target_properties(peerheap PROPERTIES SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR})
endif()
