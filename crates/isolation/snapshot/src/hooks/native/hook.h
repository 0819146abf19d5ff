/* A library that reseeds the random number generators in each copy of an R, PHP or Java process, and those
   of the C libraries in a Ruby process. freeze/gate.rs describes the protocol.

   It is preloaded into every process of a cloned app, and does nothing in those of other runtimes. It links
   to nothing, so that it works with any libc, and it declares the few stable functions of each runtime
   itself, so that building it needs no runtime. */

#ifndef PPCE_HOOK_H
#define PPCE_HOOK_H

#define _GNU_SOURCE
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* A symbol that is null unless the process has it. */
#define OPTIONAL __attribute__((weak, visibility("default")))
#define EXPORTED __attribute__((visibility("default")))

/* Makes `handler` handle SIGURG. Returns false if another runtime in the process has taken that signal. */
bool handle_call(void (*handler)(int));

/* Waits at the gate, if there is one. `prepare` runs before the snapshot, and `reseed` in each copy. */
void wait_at_gate(bool (*prepare)(void), bool (*reseed)(void));

bool fill_random(void *bytes, size_t size);

/* Finds each OpenSSL and SQLite in the process. */
void find_libraries(void);

/* Reseeds the libraries that were found, and libc. */
bool reseed_libraries(void);

#endif
