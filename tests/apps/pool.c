/* A server with a second thread, which responds "hello" to anything. */
#define _GNU_SOURCE
#include <netinet/in.h>
#include <pthread.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

static void *idle(void *unused) {
    for (;;) pause();
    return unused;
}

/* It makes as many mappings as its argument says. */
int main(int count, char **words) {
    static const char response[] = "HTTP/1.1 200 OK\r\nContent-Length: 5\r\nConnection: close\r\n\r\nhello";
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_port = htons((uint16_t)atoi(getenv("PORT")))};
    int listener = socket(AF_INET, SOCK_STREAM, 0);
    char request[4096];
    pthread_t thread;

    for (int left = atoi(words[count - 1]); left > 0; left--)
        mmap(NULL, 1, left % 2 ? PROT_READ : PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    pthread_create(&thread, NULL, idle, NULL);
    if (bind(listener, (struct sockaddr *)&address, sizeof address) || listen(listener, 16)) return 1;
    for (;;) {
        int client = accept(listener, NULL, NULL);
        if (read(client, request, sizeof request) > 0 && write(client, response, sizeof response - 1) < 0) return 1;
        close(client);
    }
}
