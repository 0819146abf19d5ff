/* Echoes the WORD of `GET /LENGTH/WORD`, and believes the LENGTH. */

#define _GNU_SOURCE
#include <arpa/inet.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

enum { REQUEST = 4096 };

static void answer(int client) {
    char *word = malloc(64), *request = malloc(REQUEST);
    ssize_t got = read(client, request, REQUEST - 1);
    request[got < 0 ? 0 : got] = 0;
    int length = 0;
    if (sscanf(request, "GET /%d/%63s", &length, word) == 2) {
        dprintf(client, "HTTP/1.0 200 OK\r\nContent-Length: %d\r\n\r\n", length);
        if (write(client, word, (size_t)length) < 0)
            perror("write");
    }
    free(request);
    free(word);
    close(client);
}

int main(void) {
    struct sockaddr_in address = {
        .sin_family = AF_INET,
        .sin_port = htons((unsigned short)atoi(getenv("PORT"))),
        .sin_addr.s_addr = htonl(INADDR_LOOPBACK),
    };
    int listener = socket(AF_INET, SOCK_STREAM, 0);
    if (bind(listener, (struct sockaddr *)&address, sizeof address) < 0 || listen(listener, 16) < 0)
        return 1;
    for (;;)
        answer(accept(listener, NULL, NULL));
}
