# Compiles FlashInfer's kernels from its Python package. Their waits have no bound and they take the whole GPU, so the
# build uses copies whose waits give up, and whose launcher can be told of fewer SMs.
set(headers ${PEERHEAP_FLASHINFER}/data/include)

# The arguments after the file are pairs: a regular expression, and what replaces it.
function(copy_with_changes path)
  cmake_path(GET path FILENAME file)
  file(READ ${path} source)
  while(ARGN)
    list(POP_FRONT ARGN old new)
    if(NOT source MATCHES "${old}")
      message(FATAL_ERROR "FlashInfer's ${file} lacks \"${old}\". The benchmark is written for release 0.7.8.")
    endif()
    string(REGEX REPLACE "${old}" "${new}" source "${source}")
  endwhile()
  file(WRITE ${CMAKE_CURRENT_BINARY_DIR}/bounded/${file} "${source}")
endfunction()

copy_with_changes(${headers}/flashinfer/comm/trtllm_allreduce_fusion.cuh
  "while \\((!done|ld_flag[^\n]*|\\*reinterpret_cast<int volatile[^\n]*)\\) {" "PEERHEAP_BOUNDED_WHILE(\\1) {"
  "sm_count = get_sm_count\\(\\)" "sm_count = peerheap::multiprocessors_for_peers")
copy_with_changes(${headers}/flashinfer/comm/vllm_custom_all_reduce.cuh
  "while \\((ld_flag[^\n]* != val)\\)" "PEERHEAP_BOUNDED_WHILE(\\1)")
copy_with_changes(${headers}/flashinfer/comm/allreduce_fusion_ws2_specialized.cuh
  "while \\(!probe_ready\\(pb\\)\\)" "while (!probe_ready(pb) && !peerheap::is_out_of_time())")

add_executable(bench-flashinfer main.cpp peers.cu)
target_include_directories(bench-flashinfer PRIVATE ..)
target_include_directories(bench-flashinfer SYSTEM PRIVATE
  ${CMAKE_CURRENT_BINARY_DIR} ${headers}/flashinfer/comm ${PEERHEAP_FLASHINFER}/data/spdlog/include)
target_compile_options(bench-flashinfer PRIVATE $<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr>)
target_link_libraries(bench-flashinfer PRIVATE peerheap-support peerheap-internal)

set(internal ${PEERHEAP_FLASHINFER}/data/csrc/nv_internal)
copy_with_changes(${internal}/tensorrt_llm/kernels/moe/communication/moeAlltoAllKernels.cu
  "asm volatile\\(.trap[^)]*\\)" "peerheap::has_given_up = 1"
  "(kernel_trap\\(\\).[ \n]+return) false" "\\1 true"  # or the block would go on with pointers that it never set
  "> \\(budget\\)" "> (peerheap::has_given_up ? 0 : budget)"
  "printf\\(.%s: rank %d timed out" "if (false) \\0"
  "SWITCH_TOP_K\\(params.top_k, TOP_K," "PEERHEAP_WITH_TOP_K(")

set(common envUtils logger stringUtils tllmException)
list(TRANSFORM common REPLACE ".+" "${internal}/cpp/common/\\0.cpp")
set_source_files_properties(${common} PROPERTIES COMPILE_OPTIONS -w)
add_executable(bench-flashinfer-experts experts.cu ${common})
target_include_directories(bench-flashinfer-experts PRIVATE ..)
target_include_directories(bench-flashinfer-experts SYSTEM PRIVATE
  ${CMAKE_CURRENT_BINARY_DIR} ${headers} ${internal} ${internal}/include
  ${PEERHEAP_FLASHINFER}/data/cutlass/include ${PEERHEAP_FLASHINFER}/data/spdlog/include)
target_compile_options(bench-flashinfer-experts PRIVATE $<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr>)
target_compile_definitions(bench-flashinfer-experts PRIVATE ENABLE_BF16 ENABLE_FP8)
target_link_libraries(bench-flashinfer-experts PRIVATE peerheap-support peerheap-internal)
