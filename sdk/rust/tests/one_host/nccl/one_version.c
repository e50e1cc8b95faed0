/* Exports the table of one VERSION from the library FILE_NAME, which has later ones too. */

#include <dlfcn.h>

#include "interface.h"

#define QUOTE(name) #name
#define TEXT(name) QUOTE(name)

struct table SYMBOL;

__attribute__((constructor)) static void copy(void) {
    SYMBOL = *(struct table *)dlsym(dlopen(FILE_NAME, RTLD_NOW), TEXT(SYMBOL));
}
