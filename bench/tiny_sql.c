/* The smallest app with a database. It connects at its first request, keeps the connection, and answers each
   request with the value that the query in its argument gives. It exits at any failure. */

#define _GNU_SOURCE
#include <arpa/inet.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static void need(int condition) {
    if (!condition)
        exit(1);
}

static struct sockaddr_in address_of(const char *host, const char *port) {
    need(host != NULL && port != NULL);
    return (struct sockaddr_in){
        .sin_family = AF_INET,
        .sin_port = htons((unsigned short)atoi(port)),
        .sin_addr.s_addr = inet_addr(host),
    };
}

/* The first message of a connection has no type. */
static void send_message(FILE *database, const char *type, const char *body, size_t size) {
    uint32_t length = htonl((uint32_t)(size + sizeof length));
    fputs(type, database);
    fwrite(&length, sizeof length, 1, database);
    fwrite(body, size, 1, database);
    need(fflush(database) == 0);
}

/* Reads until the server is ready. Returns the value of the last row, which has one column. */
static const char *read_value(FILE *database) {
    static char value[256];
    value[0] = 0;
    for (int type = 0; type != 'Z';) {
        char body[sizeof value] = {0};
        uint32_t length;
        type = fgetc(database);
        need(type != 'E' && fread(&length, sizeof length, 1, database) == 1);
        size_t size = ntohl(length) - sizeof length;
        need(size < sizeof body && fread(body, 1, size, database) == size);
        if (type == 'D')
            strcpy(value, body + sizeof(uint16_t) + sizeof(uint32_t));
    }
    return value;
}

int main(int count, char **words) {
    static const char STARTUP[] = "\0\3\0\0user\0app\0database\0clinic\0";
    struct sockaddr_in own = address_of("127.0.0.1", getenv("PORT"));
    struct sockaddr_in server = address_of(getenv("PGHOST"), getenv("PGPORT"));
    int listener = socket(AF_INET, SOCK_STREAM, 0);
    need(count == 2 && bind(listener, (struct sockaddr *)&own, sizeof own) == 0 && listen(listener, 8) == 0);
    for (FILE *from = NULL, *to = NULL;;) {
        char request[4096];
        int client = accept(listener, NULL, NULL);
        if (read(client, request, sizeof request) > 0) {
            if (to == NULL) {
                int database = socket(AF_INET, SOCK_STREAM, 0);
                need(connect(database, (struct sockaddr *)&server, sizeof server) == 0);
                from = fdopen(database, "r");
                to = fdopen(database, "w");
                send_message(to, "", STARTUP, sizeof STARTUP);
                read_value(from);
            }
            send_message(to, "Q", words[1], strlen(words[1]) + 1);
            const char *value = read_value(from);
            dprintf(client, "HTTP/1.1 200 OK\r\nConnection: close\r\nContent-Length: %zu\r\n\r\n%s",
                    strlen(value), value);
        }
        close(client);
    }
}
