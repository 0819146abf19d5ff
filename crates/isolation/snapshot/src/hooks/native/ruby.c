/* Gives hook.rb two functions, when it loads this library as an extension. */

#include "hook.h"

typedef uintptr_t value;

OPTIONAL value rb_define_module(const char *name);
OPTIONAL void rb_define_module_function(value module, const char *name, value (*function)(value), int arity);

/* Ruby's `false` is 0. */
static value reseed(value self) { return reseed_libraries() ? self : 0; }

static value find(value self) {
    find_libraries();
    return self;
}

EXPORTED void Init_hook(void) {
    value module = rb_define_module("PpceHook");
    rb_define_module_function(module, "find_libraries", find, 0);
    rb_define_module_function(module, "reseed_libraries", reseed, 0);
}
