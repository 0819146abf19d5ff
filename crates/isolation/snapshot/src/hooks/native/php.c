/* The hook for PHP. It runs in the signal handler, which ppce calls while the app is idle.

   PHP seeds its generators anew in each request. Only a script that serves many requests needs more. */

#include "hook.h"

#include <errno.h>

OPTIONAL void php_mt_srand(uint32_t seed);
/* Only a PHP with threads has this. Its generators belong to threads that the hook does not run in. */
OPTIONAL void *tsrm_get_ls_cache(void);

static bool reseed(void) {
    uint32_t seed;
    if (!fill_random(&seed, sizeof seed))
        return false;
    php_mt_srand(seed);
    return true;
}

static void on_call(int signal) {
    (void)signal;
    int saved = errno;
    wait_at_gate(reseed, reseed);
    errno = saved;
}

__attribute__((constructor)) static void install(void) {
    if (php_mt_srand && !tsrm_get_ls_cache)
        handle_call(on_call);
}
