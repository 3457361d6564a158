/* A stand-in shared library. The dynamic loader asks Rust for the address of each
 * symbol when a program looks it up, so that a symbol can also be absent. */
static void *(*lookup)(const char *name);

void emulator_set_lookup(void *(*function)(const char *name)) { lookup = function; }

#define ENTRY_POINT(name) \
    static void (*resolve_##name(void))(void) { return (void (*)(void))lookup(#name); } \
    void name(void) __attribute__((ifunc("resolve_" #name)));

#include ENTRY_POINTS
