# The drop-in libnccl.so.2. It has a folder of its own, so that it hides NVIDIA's only from programs that ask for it.
add_library(peerheap-nccl SHARED
  calls.cpp comm.cpp errors.cpp group.cpp joining.cpp life.cpp memory.cpp operations.cpp passed_on.cpp real.cpp set_up.cpp types.cpp)
target_link_libraries(peerheap-nccl PRIVATE Threads::Threads $<IF:$<BOOL:${SKBUILD}>,peerheap-internal,peerheap>)
target_link_options(peerheap-nccl PRIVATE
  LINKER:-Bsymbolic-functions LINKER:-z,nodelete LINKER:--version-script,${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
set_target_properties(peerheap-nccl PROPERTIES
  OUTPUT_NAME nccl SUFFIX .so.2 LIBRARY_OUTPUT_DIRECTORY ${CMAKE_LIBRARY_OUTPUT_DIRECTORY}/peerheap-nccl)

# `peerheap nccl` finds it from its own place.
if(SKBUILD)
  set_target_properties(peerheap-nccl PROPERTIES INSTALL_RPATH "$ORIGIN/..")
  install(TARGETS peerheap-nccl LIBRARY DESTINATION peerheap/lib/peerheap-nccl)
else()
  file(RELATIVE_PATH to_libraries ${CMAKE_INSTALL_PREFIX}/lib/peerheap-nccl ${CMAKE_INSTALL_FULL_LIBDIR})
  set_target_properties(peerheap-nccl PROPERTIES INSTALL_RPATH "$ORIGIN/${to_libraries}")
  install(TARGETS peerheap-nccl LIBRARY DESTINATION lib/peerheap-nccl)
endif()
