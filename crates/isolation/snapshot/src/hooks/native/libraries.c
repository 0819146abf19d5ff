/* Reseeds the generators of C libraries. */

#include "hook.h"

#include <dlfcn.h>
#include <link.h>
#include <stdlib.h>

/* Before glibc 2.34, a program has these only if it links to libdl. */
#pragma weak dlopen
#pragma weak dlsym
#pragma weak dlclose

enum { MAX_OBJECTS = 4096, MAX_COPIES = 32 };

/* The copies of one function in the process. Packages may bundle their own copy of a library. */
struct function {
    const char *name;
    void *copies[MAX_COPIES];
    size_t count;
};

static struct function openssl = {.name = "RAND_poll"}, sqlite = {.name = "sqlite3_randomness"};
static const char *objects[MAX_OBJECTS];
static size_t object_count;

static int note_object(struct dl_phdr_info *object, size_t size, void *data) {
    (void)size, (void)data;
    objects[object_count++] = object->dlpi_name;
    return object_count == MAX_OBJECTS;
}

static void look_in(void *object, struct function *function) {
    void *found = dlsym(object, function->name);
    for (size_t i = 0; i < function->count; i++)
        if (function->copies[i] == found)
            return;
    if (found && function->count < MAX_COPIES)
        function->copies[function->count++] = found;
}

void find_libraries(void) {
    object_count = openssl.count = sqlite.count = 0;
    dl_iterate_phdr(note_object, NULL);
    for (size_t i = 0; dlopen && i < object_count; i++) {
        void *object = dlopen(objects[i][0] ? objects[i] : NULL, RTLD_LAZY | RTLD_NOLOAD);
        if (object) {
            look_in(object, &openssl);
            look_in(object, &sqlite);
            dlclose(object);
        }
    }
}

bool reseed_libraries(void) {
    long seeds[2];
    bool is_done = fill_random(seeds, sizeof seeds);
    srand((unsigned)seeds[0]);
    srandom((unsigned)(seeds[0] >> 32));
    srand48(seeds[1]);
    for (size_t i = 0; i < openssl.count; i++)
        is_done &= ((int (*)(void))openssl.copies[i])() == 1;
    for (size_t i = 0; i < sqlite.count; i++)
        ((void (*)(int, void *))sqlite.copies[i])(0, NULL);
    return is_done;
}
