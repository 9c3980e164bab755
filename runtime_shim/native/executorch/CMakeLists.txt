enable_language(CXX)
if(NOT EXISTS ${VKPTE_EXECUTORCH}/include/executorch/runtime/backend/interface.h)
    message(FATAL_ERROR "VKPTE_EXECUTORCH must be the absolute path of the executorch wheel's "
        "package folder, with include/ and lib/; ${VKPTE_EXECUTORCH} is not")
endif()
find_library(VKPTE_EXECUTORCH_LIBRARY executorch PATHS ${VKPTE_EXECUTORCH}/lib
    NO_DEFAULT_PATH NO_CMAKE_FIND_ROOT_PATH REQUIRED)

add_library(vkpte_executorch SHARED backend.cpp ../src/sha256.c)
set_target_properties(vkpte_executorch PROPERTIES
    CXX_STANDARD 17 CXX_VISIBILITY_PRESET hidden INSTALL_RPATH $ORIGIN)
target_include_directories(vkpte_executorch SYSTEM PRIVATE ${VKPTE_EXECUTORCH}/include
    ${VKPTE_EXECUTORCH}/include/executorch/runtime/core/portable_type/c10)
target_compile_definitions(vkpte_executorch PRIVATE C10_USING_CUSTOM_GENERATED_MACROS)
target_link_libraries(vkpte_executorch PRIVATE vkpte ${VKPTE_EXECUTORCH_LIBRARY})
if(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
    set_source_files_properties(../src/sha256.c PROPERTIES COMPILE_OPTIONS -march=armv8-a+crypto)
endif()
install(TARGETS vkpte_executorch)
