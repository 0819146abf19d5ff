/* The hook for the JVM, which loads this library as an agent. It finds every generator in the heap. */

#include "jvm.h"

#include <pthread.h>
#include <semaphore.h>
#include <stdlib.h>
#include <string.h>

/* Before glibc 2.34, a program has these only if it links to libpthread, as the JVM does. */
#pragma weak pthread_create
#pragma weak sem_init
#pragma weak sem_post
#pragma weak sem_wait

enum { SEED_BYTES = 32 };

/* The classes whose numeric fields hold nothing but the state of a generator. */
static const char *const GENERATORS[] = {
    "Ljava/util/Random;", "Ljava/util/SplittableRandom;", "Ljava/util/concurrent/ThreadLocalRandom;",
    "Ljdk/random/",       "Ljdk/internal/random/",
};

/* One thing that a copy does: it stores a random value in a field of an object, or passes one to a method. */
struct step {
    enum { INT_FIELD, LONG_FIELD, LONG_ARGUMENT, BYTES_ARGUMENT } kind;
    handle object, member;
};

static interface vm, tool, jni;
static sem_t called;
static struct step *steps;
static size_t step_count, step_capacity;

static bool add_step(struct step step) {
    if (step_count == step_capacity)
        steps = realloc(steps, (step_capacity = 2 * step_capacity + 256) * sizeof step);
    if (!steps || !step.member)
        return false;
    steps[step_count++] = step;
    return true;
}

static int set_tag(int64_t class_tag, int64_t size, int64_t *tag, void *wanted) {
    (void)class_tag, (void)size;
    *tag = *(int64_t *)wanted;
    return CONTINUE;
}

/* Adds `step` for each instance of `class` that is not an instance of `except`. */
static bool add_for_instances(handle class, handle except, struct step step) {
    static int64_t tag;
    int count;
    handle *objects;
    tag++;
    if (IterateOverInstancesOfClass(tool, class, ALL_OBJECTS, set_tag, &tag) ||
        GetObjectsWithTags(tool, 1, &tag, &count, &objects, NULL))
        return false;
    bool is_done = true;
    for (int i = 0; i < count && is_done; i++) {
        step.object = objects[i];
        is_done = (except && IsInstanceOf(jni, step.object, except)) || add_step(step);
    }
    Deallocate(tool, objects);
    return is_done;
}

/* Adds a field that holds the state of each instance, or the static counter from which new ones are seeded. */
static bool add_field(handle class, handle field) {
    char *type;
    int modifiers;
    if (GetFieldModifiers(tool, class, field, &modifiers) || GetFieldName(tool, class, field, NULL, &type, NULL))
        return false;
    bool is_done = true;
    if (!(modifiers & (STATIC | FINAL)) && (*type == 'I' || *type == 'J')) {
        is_done = add_for_instances(class, NULL, (struct step){*type == 'I' ? INT_FIELD : LONG_FIELD, NULL, field});
    } else if (modifiers & STATIC && strcmp(type, "Ljava/util/concurrent/atomic/AtomicLong;") == 0) {
        handle counter = GetStaticObjectField(jni, class, field);
        handle set = GetMethodID(jni, FindClass(jni, "java/util/concurrent/atomic/AtomicLong"), "set", "(J)V");
        is_done = !counter || add_step((struct step){LONG_ARGUMENT, counter, set});
    }
    Deallocate(tool, type);
    return is_done;
}

static bool add_if_generator(handle class) {
    char *name;
    if (GetClassSignature(tool, class, &name, NULL))
        return false;
    bool is_generator = false, is_done = true;
    for (size_t i = 0; i < sizeof GENERATORS / sizeof *GENERATORS; i++)
        is_generator |= strncmp(name, GENERATORS[i], strlen(GENERATORS[i])) == 0;
    Deallocate(tool, name);
    int count;
    handle *fields;
    /* A class that is loaded but not yet in use has no fields to list, and no state. */
    if (!is_generator || GetClassFields(tool, class, &count, &fields))
        return true;
    for (int i = 0; i < count && is_done; i++)
        is_done = add_field(class, fields[i]);
    Deallocate(tool, fields);
    return is_done;
}

static bool prepare(void) {
    static const uint32_t CAN_TAG_OBJECTS[4] = {1};
    handle random = FindClass(jni, "java/util/Random"), secure = FindClass(jni, "java/security/SecureRandom"),
           thread = FindClass(jni, "java/lang/Thread");
    if (!random || !secure || !thread)
        return false;
    struct step plain = {LONG_ARGUMENT, NULL, GetMethodID(jni, random, "setSeed", "(J)V")},
                mixed = {BYTES_ARGUMENT, NULL, GetMethodID(jni, secure, "setSeed", "([B)V")},
                local = {LONG_FIELD, NULL, GetFieldID(jni, thread, "threadLocalRandomSeed", "J")};
    int count;
    handle *classes;
    step_count = 0;
    /* The collection removes the generators that are no longer used, and saves each copy from an early one. */
    if (AddCapabilities(tool, CAN_TAG_OBJECTS) || ForceGarbageCollection(tool) || GetLoadedClasses(tool, &count, &classes))
        return false;
    bool is_done = add_for_instances(random, secure, plain) && add_for_instances(secure, NULL, mixed) &&
                   add_for_instances(thread, NULL, local);
    for (int i = 0; i < count && is_done; i++)
        is_done = add_if_generator(classes[i]);
    Deallocate(tool, classes);
    return is_done;
}

static bool reseed(void) {
    for (struct step *step = steps; step < steps + step_count; step++) {
        int64_t seed[SEED_BYTES / sizeof(int64_t)];
        if (!fill_random(seed, sizeof seed))
            return false;
        if (step->kind == INT_FIELD) {
            SetIntField(jni, step->object, step->member, (int32_t)*seed);
        } else if (step->kind == LONG_FIELD) {
            SetLongField(jni, step->object, step->member, *seed);
        } else if (step->kind == LONG_ARGUMENT) {
            CallVoidMethod(jni, step->object, step->member, *seed);
        } else {
            handle bytes = NewByteArray(jni, SEED_BYTES);
            if (!bytes)
                return false;
            SetByteArrayRegion(jni, bytes, 0, SEED_BYTES, seed);
            CallVoidMethod(jni, step->object, step->member, bytes);
        }
        /* A subclass of Random that keeps its state elsewhere, such as ThreadLocalRandom, refuses a seed. */
        ExceptionClear(jni);
    }
    return true;
}

static void *serve_calls(void *unused) {
    for (;;) {
        if (sem_wait(&called) != 0 || (!jni && AttachCurrentThreadAsDaemon(vm, &jni, NULL)) || PushLocalFrame(jni, 16))
            continue;
        wait_at_gate(prepare, reseed);
        ExceptionClear(jni);
        PopLocalFrame(jni, NULL);
    }
    return unused;
}

static void on_call(int signal) {
    (void)signal;
    sem_post(&called);
}

/* If this fails, the JVM runs without a hook, and ppce refuses to clone it. */
EXPORTED int Agent_OnLoad(interface loading, char *options, void *reserved) {
    (void)options, (void)reserved;
    pthread_t thread;
    vm = loading;
    if (!tool && GetEnv(vm, &tool, JVMTI_VERSION) == 0 && sem_init(&called, 0, 0) == 0 && handle_call(on_call))
        pthread_create(&thread, NULL, serve_calls, NULL);
    return 0;
}
