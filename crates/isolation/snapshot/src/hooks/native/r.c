/* The hook for R. R code cannot run in a signal handler, so it runs when R next polls for events. */

#include "hook.h"

#include <signal.h>

OPTIONAL extern void (*R_PolledEvents)(void);
OPTIONAL extern void *R_BaseEnv;
OPTIONAL void *R_ParseEvalString(const char *code, void *environment);
OPTIONAL int R_ToplevelExec(void (*function)(void *), void *data);

static volatile sig_atomic_t is_called;
static void (*poll_others)(void);

static void evaluate(void *code) { R_ParseEvalString(code, R_BaseEnv); }

static bool prepare(void) { return R_ToplevelExec(evaluate, "sys.source('/etc/ppce/hook.R', new.env())"); }

static bool reseed(void) { return R_ToplevelExec(evaluate, "getOption('ppce.reseed')()"); }

static void poll_events(void) {
    if (is_called) {
        is_called = false;
        wait_at_gate(prepare, reseed);
    }
    poll_others();
}

static void on_call(int signal) {
    (void)signal;
    is_called = true;
}

__attribute__((constructor)) static void install(void) {
    if (&R_PolledEvents && R_ParseEvalString && handle_call(on_call)) {
        poll_others = R_PolledEvents;
        R_PolledEvents = poll_events;
    }
}
