add_library(peerheap SHARED
  bootstrap/census.cpp
  bootstrap/environment.cpp
  bootstrap/failure.cpp
  bootstrap/job.cpp
  bootstrap/join.cpp
  bootstrap/mailbox.cpp
  bootstrap/root.cpp
  bootstrap/shrink.cpp
  bootstrap/socket_transport.cpp
  bootstrap/status.cpp
  bootstrap/survey.cpp
  bootstrap/team.cpp
  bootstrap/thread_transport.cpp
  bootstrap/waits.cpp
  exec/host/chains.cpp
  exec/host/cpu_queue.cpp
  exec/host/crew.cpp
  exec/host/host_executor.cpp
  exec/host/kernels.cpp
  exec/host/matmul.cpp
  heap/guests.cpp
  heap/heap.cpp
  heap/offset_allocator.cpp
  heap/relocation.cpp
  memory/host.cpp
  memory/nccl.cpp
  memory/window.cpp
  nccl/comm.cpp
  nccl/library.cpp
  nccl/patience.cpp
  ops/all_reduce.cpp
  ops/all_reduce_plan.cpp
  ops/call.cpp
  ops/cluster/cluster.cpp
  ops/cluster/far_messages.cpp
  ops/cluster/gathering.cpp
  ops/cluster/lane.cpp
  ops/cluster/two_levels.cpp
  ops/collective_call.cpp
  ops/communicator.cpp
  ops/context.cpp
  ops/exit.cpp
  ops/exchange.cpp
  ops/exchange_plan.cpp
  ops/fault.cpp
  ops/halo/border.cpp
  ops/halo/grid.cpp
  ops/halo/halo.cpp
  ops/halo/plan.cpp
  ops/halo/request.cpp
  ops/halo/tables.cpp
  ops/halo/wiring.cpp
  ops/inquiry.cpp
  ops/invocation.cpp
  ops/journal.cpp
  ops/layout.cpp
  ops/link.cpp
  ops/link_proof.cpp
  ops/message/connections.cpp
  ops/message/delivery.cpp
  ops/message/escorts.cpp
  ops/message/launch_plan.cpp
  ops/message/messenger.cpp
  ops/message/outstanding.cpp
  ops/message/post.cpp
  ops/message/records.cpp
  ops/message/request.cpp
  ops/names.cpp
  ops/nccl.cpp
  ops/one_sided.cpp
  ops/overlap/gather.cpp
  ops/overlap/matmul.cpp
  ops/overlap/progress.cpp
  ops/overlap/relay.cpp
  ops/overlap/scatter.cpp
  ops/peer_access.cpp
  ops/range.cpp
  ops/reduce_scatter.cpp
  ops/rms_norm.cpp
  ops/signal_pad.cpp
  ops/site.cpp
  ops/stall_report.cpp
  ops/stream_value.cpp
  ops/to_one_device.cpp
  ops/tuning.cpp
  ops/watchdog.cpp
  os/ancestry.cpp
  os/interrupt.cpp
  os/process.cpp
  os/shared_thread.cpp
  os/socket.cpp
  peer/access.cpp
  peer/gatherer.cpp
  peer/launches.cpp
  peer/machine.cpp
  peer/probe.cpp
  peer/routes.cpp)
add_library(peerheap::peerheap ALIAS peerheap)

# The kernels take longest, so a batched build leaves them apart.
foreach(family all_reduce reducing copying pairwise)
  target_sources(peerheap PRIVATE exec/host/kernels/${family}.cpp)
  set_source_files_properties(exec/host/kernels/${family}.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
  if(peerheap_has_cuda)
    target_sources(peerheap PRIVATE exec/cuda/kernels/${family}.cu)
    set_source_files_properties(exec/cuda/kernels/${family}.cu PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
  endif()
endforeach()

if(peerheap_has_cuda)
  target_sources(peerheap PRIVATE
    exec/cuda/blas.cpp
    exec/cuda/chains.cpp
    exec/cuda/completion.cpp
    exec/cuda/cuda_executor.cpp
    exec/cuda/driver.cpp
    exec/cuda/first_uses.cpp
    exec/cuda/gpu.cpp
    exec/cuda/retired.cpp
    exec/cuda/stream_order.cpp
    exec/cuda/streams.cpp
    exec/cuda/tasks.cpp
    exec/cuda/tracks.cpp
    memory/cuda.cpp
    memory/pinned.cpp
    peer/cuda_driver.cpp)
  # GCC lets a class hold a private type only in the main file.
  set_source_files_properties(exec/cuda/blas.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
  target_link_libraries(peerheap PRIVATE CUDA::cudart_static)
  target_compile_definitions(peerheap PRIVATE PEERHEAP_HAS_NVTX)
else()
  target_sources(peerheap PRIVATE exec/cuda/absent.cpp)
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
