/* Preloaded into the server. A call fails once, when the file that is named after it appears. */
#define _GNU_SOURCE
#include <errno.h>
#include <stdio.h>
#include <string.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

static int sync_unless_asked(long call, int file) {
    char link[64], path[4096] = "";
    snprintf(link, sizeof link, "/proc/self/fd/%d", file);
    if (readlink(link, path, sizeof path - 1) > 0 && strstr(path, "audit.db") && unlink("fail-sync") == 0) {
        errno = EIO;
        return -1;
    }
    return (int)syscall(call, file);
}

int fsync(int file) { return sync_unless_asked(SYS_fsync, file); }

int fdatasync(int file) { return sync_unless_asked(SYS_fdatasync, file); }

/* Rust panics if the wall clock cannot be read. Tasks read it, and the event loop does not. */
int clock_gettime(clockid_t clock, struct timespec *time) {
    if (clock == CLOCK_REALTIME && unlink("fail-clock") == 0) {
        errno = EINVAL;
        return -1;
    }
    return (int)syscall(SYS_clock_gettime, clock, time);
}
