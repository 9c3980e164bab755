cmake_minimum_required(VERSION 3.18)
project(vkpte C)

if(NOT CMAKE_BUILD_TYPE AND CMAKE_SOURCE_DIR STREQUAL PROJECT_SOURCE_DIR)
    set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_C_STANDARD 11)
set(CMAKE_C_VISIBILITY_PRESET hidden)
add_compile_options(-Wall -Wextra -Wshadow)
add_compile_definitions(_POSIX_C_SOURCE=200809L _FILE_OFFSET_BITS=64)

# Only the headers: the library opens Vulkan itself, so an app starts on a device without it.
find_path(VKPTE_VULKAN_HEADERS vulkan/vulkan_core.h REQUIRED)

add_library(vkpte SHARED
    src/base.c src/device.c src/elements.c src/files.c src/memory.c src/pipelines.c src/plan.c
    src/playback.c src/program.c src/sha256.c src/weights.c)
target_include_directories(vkpte PUBLIC include PRIVATE ${VKPTE_VULKAN_HEADERS})
target_link_libraries(vkpte PRIVATE ${CMAKE_DL_LIBS})
if(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
    set_source_files_properties(src/sha256.c PROPERTIES COMPILE_OPTIONS -march=armv8-a+crypto)
endif()

add_executable(vkpte-run run/main.c run/npy.c)
target_link_libraries(vkpte-run PRIVATE vkpte)
option(VKPTE_JNI "Build libvkpte_jni, for java/vkpte/Program.java" ${ANDROID})
if(VKPTE_JNI)
    add_subdirectory(java)
endif()

install(TARGETS vkpte vkpte-run)
install(FILES include/vkpte.h TYPE INCLUDE)

set(VKPTE_EXECUTORCH "" CACHE PATH "The executorch wheel's package folder, to build its backend")
if(VKPTE_EXECUTORCH)
    add_subdirectory(executorch)
endif()
