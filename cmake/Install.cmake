include(CMakePackageConfigHelpers)

set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/peerheap)
install(TARGETS peerheap EXPORT peerheap)
install(DIRECTORY include/peerheap TYPE INCLUDE)
install(EXPORT peerheap NAMESPACE peerheap:: FILE peerheapConfig.cmake DESTINATION ${package_folder})
write_basic_package_version_file(peerheapConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
install(FILES ${PROJECT_BINARY_DIR}/peerheapConfigVersion.cmake DESTINATION ${package_folder})

if(TARGET peerheap-tool)
  install(TARGETS peerheap-tool)
endif()
