find_package(GTest REQUIRED)

target_sources(peerheap-internal PRIVATE peer/stand_in.cpp)
target_include_directories(peerheap-internal PRIVATE ${CMAKE_CURRENT_SOURCE_DIR})

add_library(test-main STATIC main.cpp)
target_include_directories(test-main PUBLIC ${CMAKE_CURRENT_SOURCE_DIR})
target_link_libraries(test-main PUBLIC peerheap-support peerheap-internal GTest::gmock)

function(add_test_program name)
  add_executable(${name} ${ARGN})
  target_link_libraries(${name} PRIVATE test-main)
  if(NOT PEERHEAP_SANITIZE)
    target_compile_options(${name} PRIVATE $<$<COMPILE_LANGUAGE:CXX>:-O1>)  # builds in half the time
  endif()
endfunction()

add_library(fake-nccl MODULE nccl/fake_nccl.cpp)
target_include_directories(fake-nccl PRIVATE ${CMAKE_CURRENT_SOURCE_DIR})
target_link_libraries(fake-nccl PRIVATE peerheap-headers peerheap-internal)
# ThreadSanitizer takes it for a race when the C library frees a loaded module's thread-local storage.
target_compile_options(fake-nccl PRIVATE -ftls-model=initial-exec)
set_target_properties(fake-nccl PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${CMAKE_RUNTIME_OUTPUT_DIRECTORY})

add_test_program(conformance-test
  conformance/all_reduce_test.cpp
  conformance/buffered_test.cpp
  conformance/c_api_test.cpp
  conformance/collective_fault_test.cpp
  conformance/collective_test.cpp
  conformance/communicator_test.cpp
  conformance/expert_fault_test.cpp
  conformance/expert_test.cpp
  conformance/fault_test.cpp
  conformance/halo_fault_test.cpp
  conformance/halo_neighbour_test.cpp
  conformance/halo_test.cpp
  conformance/harness.cpp
  conformance/heap_test.cpp
  conformance/kernel_test.cpp
  conformance/links_test.cpp
  conformance/machines_message_test.cpp
  conformance/machines_test.cpp
  conformance/matmul_test.cpp
  conformance/matching_test.cpp
  conformance/message_ending_test.cpp
  conformance/message_fault_test.cpp
  conformance/message_test.cpp
  conformance/nccl_test.cpp
  conformance/one_sided_test.cpp
  conformance/ordering_test.cpp
  conformance/pool_test.cpp
  conformance/progress_test.cpp
  conformance/rms_norm_test.cpp
  conformance/soak_test.cpp)
if(peerheap_has_cuda)
  target_sources(conformance-test PRIVATE conformance/cuda_test.cpp conformance/gpu_kernels.cu)
endif()

add_test_program(unit-test
  unit/bootstrap_test.cpp
  unit/c_api_test.cpp
  unit/input_fuzz_test.cpp
  unit/environment_test.cpp
  unit/float16_test.cpp
  unit/halo_test.cpp
  unit/interrupt_test.cpp
  unit/meeting_address_test.cpp
  unit/offset_allocator_test.cpp
  unit/plan_test.cpp
  unit/support_test.cpp
  unit/host_group_test.cpp
  unit/tuning_test.cpp)

target_compile_definitions(unit-test PRIVATE PEERHEAP_RELEASED_FILES="${CMAKE_CURRENT_SOURCE_DIR}/unit/released")

if(peerheap_nccl_headers)
  target_sources(unit-test PRIVATE unit/nccl_abi_test.cu)
  target_include_directories(unit-test SYSTEM PRIVATE ${peerheap_nccl_headers})
endif()

add_test_program(peer-test
  peer/access_test.cpp peer/fake_driver.cpp peer/gather_test.cpp peer/gathers.cpp peer/link_probe_test.cpp)
if(peerheap_has_cuda)
  target_sources(peer-test PRIVATE peer/gpu_test.cpp peer/real_gpus.cpp)
endif()

add_test_program(process-test process/check_test.cpp process/endings_test.cpp process/ranks_test.cpp process/status_test.cpp process/tool_test.cpp)
add_dependencies(process-test fake-nccl peerheap-tool example-all-reduce example-custom-kernel example-heat)
if(TARGET example-c-mpi)
  add_dependencies(process-test example-c-mpi)
endif()

if(NOT PEERHEAP_SANITIZE)  # it replaces functions that the sanitizers do too
  add_executable(fault-test
    faults/main.cpp faults/worker.cpp faults/shortage.cpp faults/trial.cpp)
  target_include_directories(fault-test PRIVATE ${CMAKE_CURRENT_SOURCE_DIR})
  target_link_libraries(fault-test PRIVATE peerheap-support peerheap-internal)
  set_target_properties(fault-test PROPERTIES ENABLE_EXPORTS ON)
  target_compile_options(fault-test PRIVATE -O1)
  add_test(NAME faults COMMAND fault-test host 0 40)

  add_library(thread-nccl MODULE nccl/thread_nccl.cpp)
  set_target_properties(thread-nccl PROPERTIES UNITY_BUILD OFF)
  target_include_directories(thread-nccl PRIVATE ${CMAKE_CURRENT_SOURCE_DIR})
  target_link_libraries(thread-nccl PRIVATE peerheap-headers peerheap-internal)
  add_test_program(many-ranks-test nccl/many_ranks_test.cpp)
  add_test(NAME many-ranks COMMAND many-ranks-test)
  set_tests_properties(many-ranks PROPERTIES ENVIRONMENT PEERHEAP_NCCL_LIBRARY=$<TARGET_FILE:thread-nccl> RUN_SERIAL ON)

  add_subdirectory(planted)
  add_dependencies(process-test peerheap-planted)
endif()

if(PEERHEAP_SANITIZE STREQUAL thread)
  add_library(weaken MODULE weakened/weaken.cpp)
  target_compile_options(weaken PRIVATE -fno-sanitize=thread -fno-threadsafe-statics)  # guards would call the sanitizer
  add_test(NAME weakened COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/weakened/run $<TARGET_FILE:conformance-test> $<TARGET_FILE:weaken>)
endif()

add_subdirectory(drop_in)

add_test(NAME unit COMMAND unit-test --gtest_brief=1)
add_test(NAME peer COMMAND peer-test --gtest_brief=1 --gtest_filter=-OneGpu.*:SeveralGpus.*)
if(PEERHEAP_SANITIZE)
  # Many ranks and long arrays take minutes under a sanitizer, and run no other code.
  add_test(NAME conformance.threads
    COMMAND conformance-test --gtest_brief=1
            --gtest_filter=*/host_2_*:*/host_3_lanes:*Replays*/host_5_*-*TenMillion*:*AnyBatch*:*DifferentAlgorithms*)
  set(tests_with_lanes conformance.threads)
else()
  foreach(ranks 1 2 3 4 5 8 64)
    add_test(NAME conformance.threads.${ranks}
      COMMAND conformance-test --gtest_brief=1 --gtest_filter=*/host_${ranks}_*)
  endforeach()
  set(tests_with_lanes conformance.threads.2 conformance.threads.3)
  add_test(NAME conformance.processes.3
    COMMAND peerheap-tool launch -n 3 -- $<TARGET_FILE:conformance-test> --gtest_brief=1 --gtest_filter=*/host_3_eager)
  add_test(NAME conformance.processes.64
    COMMAND peerheap-tool launch -n 64 -- $<TARGET_FILE:conformance-test> --gtest_brief=1
            --gtest_filter=*.GivesKnownAnswers/host*:*.GrowsWithoutMovingWhatItHolds/host*)
endif()
# A block's threads yield to each other at every step. Beside a busy program each yield costs a time slice, and deadlines pass.
set_tests_properties(${tests_with_lanes} PROPERTIES RUN_SERIAL ON)
set(fake_nccl PEERHEAP_NCCL_LIBRARY=$<TARGET_FILE:fake-nccl>)
function(add_nccl_test name filter)
  add_test(NAME conformance.${name} COMMAND ${ARGN} $<TARGET_FILE:conformance-test> --gtest_brief=1 --gtest_filter=${filter})
  set_tests_properties(conformance.${name} PROPERTIES ENVIRONMENT ${fake_nccl})
endfunction()
if(PEERHEAP_SANITIZE)
  # A window has an address of its own on each rank, which hides its races from ThreadSanitizer.
  add_nccl_test(machines Machines.*/host_abbb_*:*OddCounts/host_abab_*:*Replays*/host_abab_*:*Halo*/host_abab_*:OnNccl.*/fakenccl_2_*)
else()
  add_nccl_test(machines */host_a*:*/fakenccl_a*)
  add_nccl_test(machines.processes */host_abbb_* $<TARGET_FILE:peerheap-tool> launch -n 4 --)
  add_nccl_test(nccl */fakenccl_1_*:*/fakenccl_2_*:*/fakenccl_3_*)
  add_nccl_test(nccl.2.28 OnNccl.*/fakenccl_3_*:*.Grows*/fakenccl_3_* env FAKE_NCCL_VERSION=22809)
endif()
add_test(NAME process COMMAND process-test --gtest_brief=1 --gtest_filter=-*/cuda:*/pinned:Check.*:*Planted*)
if(PEERHEAP_SANITIZE)
  add_test(NAME check COMMAND process-test --gtest_brief=1 --gtest_filter=Check.Passes*)
else()
  add_test(NAME check COMMAND process-test --gtest_brief=1 --gtest_filter=Check.*:*Planted*)
  add_test(NAME models COMMAND ${PROJECT_SOURCE_DIR}/models/check.py)
  set_tests_properties(models PROPERTIES SKIP_RETURN_CODE 77)
  add_test(NAME package COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/package/run ${PROJECT_BINARY_DIR})
  add_test(NAME package.exports
    COMMAND python3 ${CMAKE_CURRENT_SOURCE_DIR}/package/exports.py $<TARGET_FILE:peerheap> $<TARGET_FILE:peerheap-internal>)
  add_test(NAME package.architectures COMMAND ${CMAKE_COMMAND} -P ${CMAKE_CURRENT_SOURCE_DIR}/package/architectures.cmake)
  if(PEERHEAP_PYTHON)
    add_test(NAME python COMMAND ${Python_EXECUTABLE} -m pytest -q -m "not gpu and not install")
    add_test(NAME python.install COMMAND ${Python_EXECUTABLE} -m pytest -q -m install)
    add_test(NAME gpu.python COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/gpu-suite ${CMAKE_RUNTIME_OUTPUT_DIRECTORY} python)
    set_tests_properties(python python.install gpu.python PROPERTIES
      ENVIRONMENT "PYTHONPATH=${PROJECT_BINARY_DIR}/python/site;PYTHON=${Python_EXECUTABLE};PEERHEAP_FAKE_NCCL=$<TARGET_FILE:fake-nccl>"
      WORKING_DIRECTORY ${PROJECT_SOURCE_DIR} SKIP_RETURN_CODE 77)
    set_tests_properties(python python.install PROPERTIES COST 1000)  # the longest start first
    set_tests_properties(gpu.python PROPERTIES RUN_SERIAL ON)
  endif()
  foreach(part cuda pinned nvlink pcie hidden new-streams processes mps few-queues faults random-faults examples check one-gpu several-gpus nccl machines drop-in)
    add_test(NAME gpu.${part} COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/gpu-suite ${CMAKE_RUNTIME_OUTPUT_DIRECTORY} ${part})
    set_tests_properties(gpu.${part} PROPERTIES SKIP_RETURN_CODE 77 RUN_SERIAL ON)
  endforeach()
endif()
