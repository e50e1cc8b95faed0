/* The logger that NCCL's plugins call takes a variable list of arguments. See log.rs. */

#include <stdarg.h>
#include <stdio.h>

#pragma GCC visibility push(hidden)

static void (*_Atomic sink)(int kind, int level, const char *text);

void oxccl_nccl_set_sink(void (*given)(int, int, const char *)) { sink = given; }

/* Defines the logger for one kind of plugin. */
#define LOGGER(name, kind)                                                                  \
    void name(int level, unsigned long subsystems, const char *file, int line,              \
              const char *format, ...) {                                                    \
        (void)subsystems, (void)file, (void)line;                                           \
        char text[2048];                                                                    \
        va_list arguments;                                                                  \
        va_start(arguments, format);                                                        \
        int length = vsnprintf(text, sizeof text, format, arguments);                       \
        va_end(arguments);                                                                  \
        if (length >= 0) sink(kind, level, text);                                           \
    }

LOGGER(oxccl_nccl_log_net, 0)
LOGGER(oxccl_nccl_log_tuner, 1)
LOGGER(oxccl_nccl_log_profiler, 2)
