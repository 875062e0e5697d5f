find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module OPTIONAL_COMPONENTS Development.SABIModule)
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
  OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(nanobind CONFIG REQUIRED)

nanobind_add_module(_core STABLE_ABI NOMINSIZE NB_SUPPRESS_WARNINGS
  binding/array.cpp
  binding/collectives.cpp
  binding/devices.cpp
  binding/dtype.cpp
  binding/experts.cpp
  binding/failures.cpp
  binding/geometry.cpp
  binding/halo.cpp
  binding/kernel_handle.cpp
  binding/layers.cpp
  binding/life.cpp
  binding/memory.cpp
  binding/messages.cpp
  binding/module.cpp
  binding/operations.cpp
  binding/pool.cpp
  binding/progress.cpp
  binding/shards.cpp
  binding/symmetric.cpp
  binding/gil_release.cpp
  binding/view.cpp)
target_include_directories(_core PRIVATE ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(_core PRIVATE peerheap-internal)
foreach(library nanobind-static nanobind-static-abi3)
  if(TARGET ${library})
    target_compile_options(${library} PRIVATE -w)  # our warnings are not for its code
  endif()
endforeach()

if(SKBUILD)
  set_target_properties(_core PROPERTIES INSTALL_RPATH "$ORIGIN/lib")
  set_target_properties(peerheap-tool PROPERTIES INSTALL_RPATH "$ORIGIN/../lib")
  install(TARGETS _core LIBRARY DESTINATION peerheap)
  install(TARGETS peerheap-internal LIBRARY DESTINATION peerheap/lib)
  install(TARGETS peerheap-tool DESTINATION peerheap/bin)
  # These are compiled later, for the PyTorch that the user has.
  install(DIRECTORY ${PROJECT_SOURCE_DIR}/adapters/torch DESTINATION peerheap/adapters)
  install(FILES ${PROJECT_SOURCE_DIR}/include/peerheap/peerheap.h DESTINATION peerheap/include/peerheap)
else()
  # The package as it would be installed, made of links, for PYTHONPATH=build/python/site.
  set(package ${CMAKE_CURRENT_BINARY_DIR}/site/peerheap)
  set_target_properties(_core PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${package})
  file(MAKE_DIRECTORY ${package}/bin ${package}/lib)
  file(CREATE_LINK ${CMAKE_LIBRARY_OUTPUT_DIRECTORY}/libpeerheap-internal.so ${package}/lib/libpeerheap-internal.so SYMBOLIC)
  foreach(folder adapters include)
    file(CREATE_LINK ${PROJECT_SOURCE_DIR}/${folder} ${package}/${folder} SYMBOLIC)
  endforeach()
  file(CREATE_LINK ${CMAKE_RUNTIME_OUTPUT_DIRECTORY}/peerheap ${package}/bin/peerheap SYMBOLIC)
  file(GLOB parts CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR}/peerheap peerheap/*)
  list(REMOVE_ITEM parts __pycache__)
  foreach(part ${parts})
    file(CREATE_LINK ${CMAKE_CURRENT_SOURCE_DIR}/peerheap/${part} ${package}/${part} SYMBOLIC)
  endforeach()
endif()
