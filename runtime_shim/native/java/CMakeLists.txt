add_library(vkpte_jni SHARED bridge.c)
target_link_libraries(vkpte_jni PRIVATE vkpte)

# The NDK has jni.h among its system headers. FindJNI would also ask for a JDK's AWT.
if(NOT ANDROID)
    find_program(VKPTE_JAVAC javac HINTS ENV JAVA_HOME PATH_SUFFIXES bin REQUIRED)
    get_filename_component(javac ${VKPTE_JAVAC} REALPATH)
    get_filename_component(tools ${javac} DIRECTORY)
    find_path(VKPTE_JNI_HEADERS jni.h HINTS ${tools}/../include REQUIRED)
    string(TOLOWER ${CMAKE_SYSTEM_NAME} system)
    target_include_directories(vkpte_jni PRIVATE ${VKPTE_JNI_HEADERS} ${VKPTE_JNI_HEADERS}/${system})
    set_target_properties(vkpte_jni PROPERTIES INSTALL_RPATH $ORIGIN)
endif()

install(TARGETS vkpte_jni)
