# An outside project in C alone, whose program is that of the manual.
cmake_minimum_required(VERSION 3.22)
project(consumer LANGUAGES C)

find_package(peerheap 0.1 REQUIRED)

file(READ ../../../docs/c-api.md page)
string(REGEX MATCH "```c\n([^`]*)```" block "${page}")
file(WRITE ${PROJECT_BINARY_DIR}/sum.c "${CMAKE_MATCH_1}")
add_executable(sum ${PROJECT_BINARY_DIR}/sum.c)
target_compile_options(sum PRIVATE -std=c99 -Wall -Wextra -pedantic -Werror)
target_link_libraries(sum PRIVATE peerheap::peerheap)
