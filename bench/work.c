/* Work that times itself: `work primes`, `work memory` or `work FOLDER` prints seconds.
   With PORT in its environment it does the same for `GET /?JOB`. */

#define _GNU_SOURCE
#include <arpa/inet.h>
#include <err.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

enum { BELOW = 100000000, PRIMES = 5761455, SEGMENT = 20000 };
enum { BLOCK = 128 << 20, COPIES = 8, FILES = 5000, FILE_SIZE = 10240 };

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + (double)time.tv_nsec / 1e9;
}

/* A sieve in segments that fit the first cache, so that it measures the processor alone. */
static double primes(void) {
    static int prime[SEGMENT], next[SEGMENT];
    static char struck[SEGMENT];
    int known = 0, count = 0;
    double start = now();
    for (int base = 0; base < BELOW; base += SEGMENT) {
        memset(struck, 0, SEGMENT);
        for (int i = 0; i < known; i++)
            for (; next[i] < base + SEGMENT; next[i] += prime[i])
                struck[next[i] - base] = 1;
        for (int n = 2; base == 0 && n * n < BELOW; n++)
            if (!struck[n]) {
                for (prime[known] = n, next[known] = n * n; next[known] < SEGMENT; next[known] += n)
                    struck[next[known]] = 1;
                known++;
            }
        for (int n = base == 0 ? 2 : 0; n < SEGMENT; n++)
            count += !struck[n];
    }
    if (count != PRIMES)
        errx(1, "it counted %d primes", count);
    return now() - start;
}

static double memory(void) {
    char *from = mmap(NULL, 2 * BLOCK, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (from == MAP_FAILED)
        err(1, "mmap");
    memset(from, 1, 2 * BLOCK);
    double start = now();
    for (int i = 0; i < COPIES; i++) {
        memcpy(from + BLOCK, from, BLOCK);
        __asm__ volatile("" ::: "memory");
    }
    double took = now() - start;
    munmap(from, 2 * BLOCK);
    return took;
}

/* Removing them again is not timed. */
static double files(const char *folder) {
    static char content[FILE_SIZE], name[4096];
    double start = now();
    for (int i = 0; i < FILES; i++) {
        snprintf(name, sizeof name, "%s/%d", folder, i);
        int file = open(name, O_WRONLY | O_CREAT | O_EXCL, 0600);
        if (file < 0 || write(file, content, FILE_SIZE) != FILE_SIZE || close(file) < 0)
            err(1, "%s", name);
    }
    double took = now() - start;
    for (int i = 0; i < FILES; i++) {
        snprintf(name, sizeof name, "%s/%d", folder, i);
        unlink(name);
    }
    return took;
}

static double run(const char *job) {
    return !strcmp(job, "primes") ? primes() : !strcmp(job, "memory") ? memory() : files(job);
}

int main(int count, char **words) {
    const char *port = getenv("PORT");
    if (port == NULL)
        return count != 2 || printf("%f\n", run(words[1])) < 0;

    struct sockaddr_in address = {
        .sin_family = AF_INET,
        .sin_port = htons((unsigned short)atoi(port)),
        .sin_addr.s_addr = htonl(INADDR_LOOPBACK),
    };
    int listener = socket(AF_INET, SOCK_STREAM, 0);
    if (bind(listener, (struct sockaddr *)&address, sizeof address) < 0 || listen(listener, 16) < 0)
        return 1;
    for (;;) {
        char request[4096] = {0}, job[256];
        int client = accept(listener, NULL, NULL);
        if (read(client, request, sizeof request - 1) > 0 && sscanf(request, "GET /?%255s", job) == 1)
            dprintf(client, "HTTP/1.0 200 OK\r\n\r\n%f", run(job));
        close(client);
    }
}
