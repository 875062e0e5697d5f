if(PEERHEAP_SANITIZE)
  return()
endif()

add_executable(bench-heat heat.cpp)
target_link_libraries(bench-heat PRIVATE heat-solver peerheap-support peerheap-internal)

if(peerheap_has_cuda)
  add_executable(bench-overheads overheads.cu)
  target_link_libraries(bench-overheads PRIVATE peerheap-support peerheap-internal)

  add_executable(bench-to-one-device to_one_device.cpp ../tests/peer/real_gpus.cpp)
  target_include_directories(bench-to-one-device PRIVATE ../tests)
  target_link_libraries(bench-to-one-device PRIVATE peerheap-support peerheap-internal)

  if(PEERHEAP_FLASHINFER)
    add_subdirectory(flashinfer)
  endif()
endif()

if(MPI_FOUND)
  add_executable(bench-mpi-all-reduce mpi_all_reduce.cpp)
  target_link_libraries(bench-mpi-all-reduce PRIVATE peerheap-support peerheap-internal MPI::MPI_CXX)
endif()
