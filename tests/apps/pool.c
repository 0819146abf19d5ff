/* A server with idle threads, which responds "hello" to anything. */
#include <netinet/in.h>
#include <pthread.h>
#include <stdlib.h>
#include <unistd.h>

static void *idle(void *unused) {
    for (;;) pause();
    return unused;
}

int main(void) {
    static const char response[] = "HTTP/1.1 200 OK\r\nContent-Length: 5\r\nConnection: close\r\n\r\nhello";
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_port = htons((uint16_t)atoi(getenv("PORT")))};
    int listener = socket(AF_INET, SOCK_STREAM, 0);
    char request[4096];
    pthread_t thread;

    for (int count = 0; count < 8; count++) pthread_create(&thread, NULL, idle, NULL);
    if (bind(listener, (struct sockaddr *)&address, sizeof address) || listen(listener, 16)) return 1;
    for (;;) {
        int client = accept(listener, NULL, NULL);
        if (read(client, request, sizeof request) > 0 && write(client, response, sizeof response - 1) < 0) return 1;
        close(client);
    }
}
