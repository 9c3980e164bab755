cmake_minimum_required(VERSION 3.18)
project(vkpte_bench C)

set(CMAKE_C_STANDARD 11)
set(CMAKE_BUILD_RPATH_USE_ORIGIN ON) # The build is moved into the cache when it is whole.
add_subdirectory(${VKPTE} vkpte EXCLUDE_FROM_ALL)

add_executable(worker worker.c)
target_compile_definitions(worker PRIVATE _POSIX_C_SOURCE=200809L)
target_link_libraries(worker PRIVATE vkpte)
