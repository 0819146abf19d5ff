/* The hook's side of the gate. */

#include "hook.h"

#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <sys/syscall.h>
#include <unistd.h>

static const char GATE[] = "/dev/shm/.ppce-gate";

bool handle_call(void (*handler)(int)) {
    struct sigaction old, action = {.sa_handler = handler, .sa_flags = SA_RESTART};
    return sigaction(SIGURG, NULL, &old) == 0 && old.sa_handler == SIG_DFL && sigaction(SIGURG, &action, NULL) == 0;
}

void wait_at_gate(bool (*prepare)(void), bool (*reseed)(void)) {
    if (access(GATE, F_OK) != 0)
        return;
    find_libraries();
    /* A library initialises itself at first use. Doing that before the snapshot saves each copy the cost. */
    if (!reseed_libraries() || !prepare() || !reseed())
        return;
    int gate = open(GATE, O_RDWR | O_CLOEXEC);
    if (gate < 0)
        return;
    char byte = '1';
    ssize_t count;
    while ((count = read(gate, &byte, 1)) < 0 && errno == EINTR) {
    }
    /* Closing the gate without a report makes ppce kill the copy. */
    if (count == 0 && reseed_libraries() && reseed())
        count = write(gate, &byte, 1);
    close(gate);
}

bool fill_random(void *bytes, size_t size) { return syscall(SYS_getrandom, bytes, size, 0) == (long)size; }
