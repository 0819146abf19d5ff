/* The parts of JNI and JVMTI that the hook for Java uses. Each interface is a table of functions, in
   which the specifications fix every function's position. */

#ifndef PPCE_JVM_H
#define PPCE_JVM_H

#include "hook.h"

typedef void *const *const *interface;
typedef void *handle;

/* Calls a function of an interface. The list in parentheses has the types of its parameters. */
#define CALL(result, table, position, types, ...) ((result(*) types)(*(table))[position])(table, __VA_ARGS__)

enum { JVMTI_VERSION = 0x30010000, ALL_OBJECTS = 3, CONTINUE = 1, STATIC = 0x8, FINAL = 0x10 };

#define GetEnv(vm, ...) CALL(int, vm, 6, (interface, interface *, int), __VA_ARGS__)
#define AttachCurrentThreadAsDaemon(vm, ...) CALL(int, vm, 7, (interface, interface *, void *), __VA_ARGS__)

#define FindClass(jni, ...) CALL(handle, jni, 6, (interface, const char *), __VA_ARGS__)
#define ExceptionClear(jni) ((void (*)(interface))(*(jni))[17])(jni)
#define PushLocalFrame(jni, ...) CALL(int, jni, 19, (interface, int), __VA_ARGS__)
#define PopLocalFrame(jni, ...) CALL(handle, jni, 20, (interface, handle), __VA_ARGS__)
#define IsInstanceOf(jni, ...) CALL(uint8_t, jni, 32, (interface, handle, handle), __VA_ARGS__)
#define GetMethodID(jni, ...) CALL(handle, jni, 33, (interface, handle, const char *, const char *), __VA_ARGS__)
#define CallVoidMethod(jni, ...) CALL(void, jni, 61, (interface, handle, handle, ...), __VA_ARGS__)
#define GetFieldID(jni, ...) CALL(handle, jni, 94, (interface, handle, const char *, const char *), __VA_ARGS__)
#define SetIntField(jni, ...) CALL(void, jni, 109, (interface, handle, handle, int32_t), __VA_ARGS__)
#define SetLongField(jni, ...) CALL(void, jni, 110, (interface, handle, handle, int64_t), __VA_ARGS__)
#define GetStaticObjectField(jni, ...) CALL(handle, jni, 145, (interface, handle, handle), __VA_ARGS__)
#define NewByteArray(jni, ...) CALL(handle, jni, 176, (interface, int), __VA_ARGS__)
#define SetByteArrayRegion(jni, ...) CALL(void, jni, 208, (interface, handle, int, int, const void *), __VA_ARGS__)

#define Deallocate(tool, ...) CALL(int, tool, 46, (interface, void *), __VA_ARGS__)
#define GetClassSignature(tool, ...) CALL(int, tool, 47, (interface, handle, char **, char **), __VA_ARGS__)
#define GetClassFields(tool, ...) CALL(int, tool, 52, (interface, handle, int *, handle **), __VA_ARGS__)
#define GetFieldName(tool, ...) CALL(int, tool, 59, (interface, handle, handle, char **, char **, char **), __VA_ARGS__)
#define GetFieldModifiers(tool, ...) CALL(int, tool, 61, (interface, handle, handle, int *), __VA_ARGS__)
#define GetLoadedClasses(tool, ...) CALL(int, tool, 77, (interface, int *, handle **), __VA_ARGS__)
#define ForceGarbageCollection(tool) ((int (*)(interface))(*(tool))[107])(tool)
#define IterateOverInstancesOfClass(tool, ...) \
    CALL(int, tool, 111, (interface, handle, int, int (*)(int64_t, int64_t, int64_t *, void *), void *), __VA_ARGS__)
#define GetObjectsWithTags(tool, ...) \
    CALL(int, tool, 113, (interface, int, const int64_t *, int *, handle **, int64_t **), __VA_ARGS__)
#define AddCapabilities(tool, ...) CALL(int, tool, 141, (interface, const uint32_t *), __VA_ARGS__)

#endif
