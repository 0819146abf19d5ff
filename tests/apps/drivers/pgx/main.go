// Uses pgx as two users in turn, and prints what each step returns. The arguments are their URLs.
package main

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"log"
	"os"
	"strings"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
)

const (
	notes = "SELECT body FROM note WHERE id < $1 ORDER BY id"
	add   = "INSERT INTO note (patient_id, body) VALUES ($1, $2)"
	added = "DELETE FROM note WHERE id > 3 RETURNING body"
)

var ctx = context.Background()

type user struct {
	*pgx.Conn
	key int
}

func check(err error) {
	if err != nil {
		log.Panic(err)
	}
}

func must[T any](value T, err error) T {
	check(err)
	return value
}

func outcome(err error) string {
	var failure *pgconn.PgError
	if errors.As(err, &failure) {
		return failure.Code
	}
	check(err)
	return "ok"
}

func (u user) try(sql string, arguments ...any) string {
	_, err := u.Exec(ctx, sql, arguments...)
	return outcome(err)
}

func (u user) ask(sql string, arguments ...any) string {
	return strings.Join(must(pgx.CollectRows(must(u.Query(ctx, sql, arguments...)), pgx.RowTo[string])), ",")
}

func (u user) prepare() string {
	must(u.Exec(ctx, fmt.Sprint("SET TIME ZONE ", u.key)))
	must(u.Prepare(ctx, "named", notes))
	return u.ask("named", 4)
}

// Each mode uses the protocol in another way.
func (u user) modes() string {
	var answers []string
	for _, mode := range []pgx.QueryExecMode{
		pgx.QueryExecModeCacheStatement,
		pgx.QueryExecModeCacheDescribe,
		pgx.QueryExecModeDescribeExec,
		pgx.QueryExecModeExec,
		pgx.QueryExecModeSimpleProtocol,
	} {
		answers = append(answers, u.ask(notes, mode, 4))
	}
	return strings.Join(answers, ",")
}

func (u user) savepoint() (code string) {
	check(pgx.BeginFunc(ctx, u.Conn, func(outer pgx.Tx) error {
		must(outer.Exec(ctx, add, u.key, "kept"))
		code = outcome(pgx.BeginFunc(ctx, outer, func(inner pgx.Tx) error {
			_, err := inner.Exec(ctx, add, 3-u.key, "forged")
			return err
		}))
		return nil
	}))
	return code + "," + u.ask(added)
}

// Inserts 600 rows in a pipeline, of which one is about `middle`, and counts those that are committed.
func (u user) batch(middle int) string {
	var batch pgx.Batch
	for row := 0; row < 600; row++ {
		if row == 300 {
			batch.Queue(add, middle, "batch")
		} else {
			batch.Queue(add, u.key, "batch")
		}
	}
	code := outcome(u.SendBatch(ctx, &batch).Close())
	return code + "," + u.ask("WITH gone AS ("+added+") SELECT count(*)::text FROM gone")
}

func (u user) copy() string {
	var copied strings.Builder
	must(u.PgConn().CopyTo(ctx, &copied, "COPY note (body) TO STDOUT"))
	return strings.TrimSpace(copied.String())
}

func (u user) large() string {
	sent := bytes.Repeat([]byte("large"), 1<<19)
	rows := must(u.Query(ctx, "SELECT $1::bytea FROM note", sent))
	return fmt.Sprint(bytes.Equal(sent, bytes.Join(must(pgx.CollectRows(rows, pgx.RowTo[[]byte])), nil)))
}

func (u user) types() string {
	for _, name := range []string{"mood", "_mood"} {
		u.TypeMap().RegisterType(must(u.LoadType(ctx, name)))
	}
	var moods []string
	check(u.QueryRow(ctx, "SELECT moods FROM reading WHERE mood = ANY ($1)", []string{"calm"}).Scan(&moods))
	return strings.Join(moods, ",")
}

func (u user) deallocate() string {
	check(u.Deallocate(ctx, "named"))
	code := u.try("EXECUTE named (4)")
	check(u.DeallocateAll(ctx))
	check(u.Ping(ctx))
	return code + "," + u.ask(notes, 4)
}

// Cancels a statement once a line arrives on standard input.
func (u user) cancel() string {
	code := make(chan string)
	go func() { code <- u.try("SELECT pg_sleep(600)") }()
	must(os.Stdin.Read(make([]byte, 1)))
	check(u.PgConn().CancelRequest(ctx))
	return <-code + "," + u.ask(notes, 4)
}

func main() {
	users := []user{{must(pgx.Connect(ctx, os.Args[1])), 1}, {must(pgx.Connect(ctx, os.Args[2])), 2}}
	for _, step := range []struct {
		name string
		run  func(user) string
	}{
		{"prepare", user.prepare},
		{"modes", user.modes},
		{"cached modes", user.modes},
		{"named", func(u user) string { return u.ask("named", 4) }},
		{"setting", func(u user) string { return u.ask("SELECT extract(timezone_hour FROM now())::text") }},
		{"refused", func(u user) string { return u.try(add, 3-u.key, "forged") + "," + u.ask(notes, 9) }},
		{"savepoint", user.savepoint},
		{"batch", func(u user) string { return u.batch(u.key) }},
		{"refused batch", func(u user) string { return u.batch(3 - u.key) }},
		{"copy", user.copy},
		{"large", user.large},
		{"types", user.types},
		{"deallocate", user.deallocate},
	} {
		for _, u := range users {
			fmt.Printf("%d %s: %s\n", u.key, step.name, step.run(u))
		}
	}
	fmt.Println("1 cancel:", users[0].cancel())
}
