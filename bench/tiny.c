/* The smallest useful HTTP server: one thread, keep-alive, the same answer to every request.
   With no PORT in its environment it prints one byte and exits, which is what bwrap is timed on. */

#define _GNU_SOURCE
#include <arpa/inet.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <unistd.h>

static const char ANSWER[] =
    "HTTP/1.1 200 OK\r\nContent-Type: text/plain\r\nContent-Length: 6\r\n\r\nhello\n";

static int watch(int events, int fd) {
    struct epoll_event event = {.events = EPOLLIN, .data.fd = fd};
    return epoll_ctl(events, EPOLL_CTL_ADD, fd, &event);
}

/* The benchmark's requests are small and never pipelined, so one read is one request. */
static void answer(int fd) {
    char request[4096];
    if (read(fd, request, sizeof request) <= 0 ||
        send(fd, ANSWER, strlen(ANSWER), MSG_NOSIGNAL) < 0)
        close(fd);
}

int main(void) {
    const char *port = getenv("PORT");
    if (port == NULL)
        return write(STDOUT_FILENO, "x", 1) != 1;

    struct sockaddr_in address = {
        .sin_family = AF_INET,
        .sin_port = htons((unsigned short)atoi(port)),
        .sin_addr.s_addr = htonl(INADDR_LOOPBACK),
    };
    int listener = socket(AF_INET, SOCK_STREAM, 0), events = epoll_create1(0);
    if (bind(listener, (struct sockaddr *)&address, sizeof address) < 0 ||
        listen(listener, 1024) < 0 || watch(events, listener) < 0)
        return 1;
    for (;;) {
        struct epoll_event ready[64];
        int count = epoll_wait(events, ready, 64, -1);
        for (int i = 0; i < count; i++) {
            if (ready[i].data.fd == listener)
                watch(events, accept(listener, NULL, NULL));
            else
                answer(ready[i].data.fd);
        }
    }
}
