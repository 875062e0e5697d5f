add_library(peerheap-support STATIC
  support/cpu_processor.cpp support/halo_reference.cpp support/nccl.cpp support/reference.cpp support/stopwatch.cpp)
if(peerheap_has_cuda)
  target_sources(peerheap-support PRIVATE support/gpu_processor.cpp support/pack.cu)
endif()
target_include_directories(peerheap-support PUBLIC ${CMAKE_CURRENT_SOURCE_DIR})
target_link_libraries(peerheap-support PUBLIC peerheap-headers)

add_executable(peerheap-tool
  bench/bench.cpp
  bench/collectives.cpp
  bench/halo.cpp
  bench/measure.cpp
  bench/messages.cpp
  bench/report.cpp
  bench/tune.cpp
  command_line.cpp
  info.cpp
  launch.cpp
  main.cpp
  status.cpp)
target_link_libraries(peerheap-tool PRIVATE peerheap-support)
# It uses more than the installed library exports.
if(SKBUILD)
  target_link_libraries(peerheap-tool PRIVATE peerheap-internal)
else()
  target_link_libraries(peerheap-tool PRIVATE peerheap-objects)
endif()
target_compile_options(peerheap-tool PRIVATE $<$<CONFIG:Release>:-O1>)  # builds in two thirds of the time
set_target_properties(peerheap-tool PROPERTIES OUTPUT_NAME peerheap)
