# The peerheap command on a library with faults that PEERHEAP_PLANT switches on, to show that `check` finds them.
function(plant header old new)
  set(source ${PROJECT_SOURCE_DIR}/src/${header})
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${source})
  file(READ ${source} before)
  string(REPLACE "${old}" "${new}" after "${before}")
  if(after STREQUAL before)
    message(FATAL_ERROR "${header} no longer has \"${old}\", where a fault is to be planted")
  endif()
  file(CONFIGURE OUTPUT ${header} CONTENT "${after}" @ONLY)
endfunction()

plant(kernel/flags.hpp "step_.template wait_for" "if (!is_planted(\"early_flag\")) step_.template wait_for")
plant(kernel/pipeline.hpp "chunk % 3" "chunk % (is_planted(\"one_cell\") ? 1 : 3)")
plant(kernel/packet.hpp "(data >> 32)" "(is_planted(\"torn_packet\") && (flag_ & 0x100007) == 0x100007 ? 0 : data >> 32)")

add_executable(peerheap-planted planted.cpp)
target_include_directories(peerheap-planted BEFORE PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
target_link_libraries(peerheap-planted PRIVATE peerheap-commands peerheap-objects)
