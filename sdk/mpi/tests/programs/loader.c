/* Runs a test program that was built as a shared object. As in Python, the MPI library is loaded
   late and with local scope. */

#include <dlfcn.h>
#include <stdio.h>

int main(int argc, char **argv) {
  void *program = dlopen(argv[1], RTLD_NOW | RTLD_LOCAL);
  if (!program) {
    fprintf(stderr, "%s\n", dlerror());
    return 1;
  }
  int (*run)(int, char **) = dlsym(program, "main");
  return run(argc - 1, argv + 1);
}
