add_library(peerheap-support STATIC
  support/cpu_processor.cpp
  support/expert_reference.cpp
  support/fixture.cpp
  support/halo_reference.cpp
  support/nccl.cpp
  support/random_op.cpp
  support/reference.cpp
  support/stopwatch.cpp)
if(peerheap_has_cuda)
  target_sources(peerheap-support PRIVATE support/gpu_processor.cpp support/pack.cu)
endif()
target_include_directories(peerheap-support PUBLIC ${CMAKE_CURRENT_SOURCE_DIR})
target_link_libraries(peerheap-support PUBLIC peerheap-headers)

add_library(peerheap-commands OBJECT
  bench/bench.cpp
  bench/collectives.cpp
  bench/experts.cpp
  bench/halo.cpp
  bench/measure.cpp
  bench/messages.cpp
  bench/report.cpp
  bench/tune.cpp
  check/check.cpp
  check/checker.cpp
  check/findings.cpp
  check/html.cpp
  check/journal.cpp
  check/loss.cpp
  check/operations.cpp
  check/pairs.cpp
  command_line.cpp
  drop_in.cpp
  info.cpp
  launch.cpp
  main.cpp
  ranks.cpp
  status.cpp)
target_link_libraries(peerheap-commands PUBLIC peerheap-support)
target_compile_options(peerheap-commands PRIVATE $<$<CONFIG:Release>:-O1>)  # builds in two thirds of the time

add_executable(peerheap-tool)
target_link_libraries(peerheap-tool PRIVATE peerheap-commands)
add_dependencies(peerheap-tool peerheap-nccl)
# It uses more than the installed library exports.
if(SKBUILD)
  target_link_libraries(peerheap-tool PRIVATE peerheap-internal)
else()
  target_link_libraries(peerheap-tool PRIVATE peerheap-objects)
endif()
set_target_properties(peerheap-tool PROPERTIES OUTPUT_NAME peerheap)
