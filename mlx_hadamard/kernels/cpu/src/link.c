// Makes libmlx call another BLAS than the reference one that it was linked with.
#define _GNU_SOURCE
#include <link.h>
#include <sys/mman.h>
#include <unistd.h>

#include "common.h"

typedef struct {
  const char *symbol;
  void *replacement;
  i64 patched;
} redirection;

static int patch_library(struct dl_phdr_info *library, size_t size, void *data) {
  redirection *r = data;
  const char *name = strrchr(library->dlpi_name, '/');
  if (name == NULL || strcmp(name, "/libmlx.so") != 0) return 0;

  const ElfW(Dyn) *entry = NULL;
  ElfW(Addr) locked_start = 0, locked_end = 0, page = sysconf(_SC_PAGESIZE);
  for (int i = 0; i < library->dlpi_phnum; i++) {
    const ElfW(Phdr) *segment = &library->dlpi_phdr[i];
    ElfW(Addr) start = library->dlpi_addr + segment->p_vaddr;
    if (segment->p_type == PT_DYNAMIC) entry = (const void *)start;
    if (segment->p_type == PT_GNU_RELRO) {
      locked_start = start & -page;
      locked_end = (start + segment->p_memsz) & -page;
    }
  }
  const ElfW(Rela) *imports = NULL;
  const ElfW(Sym) *symbols = NULL;
  const char *names = NULL;
  size_t bytes = 0;
  for (; entry != NULL && entry->d_tag != DT_NULL; entry++) {
    ElfW(Addr) address = entry->d_un.d_ptr;  // glibc has already relocated these
    if (entry->d_tag == DT_JMPREL) imports = (const void *)address;
    if (entry->d_tag == DT_SYMTAB) symbols = (const void *)address;
    if (entry->d_tag == DT_STRTAB) names = (const void *)address;
    if (entry->d_tag == DT_PLTRELSZ) bytes = entry->d_un.d_val;
  }
  for (size_t i = 0; i < bytes / sizeof *imports; i++) {
    if (strcmp(names + symbols[ELF64_R_SYM(imports[i].r_info)].st_name, r->symbol) != 0) continue;
    ElfW(Addr) slot = library->dlpi_addr + imports[i].r_offset;
    bool locked = locked_start <= slot && slot < locked_end;
    if (locked && mprotect((void *)(slot & -page), page, PROT_READ | PROT_WRITE) != 0) continue;
    __atomic_store_n((void **)slot, r->replacement, __ATOMIC_RELEASE);
    if (locked) mprotect((void *)(slot & -page), page, PROT_READ);
    r->patched++;
  }
  return 1;
}

// Points libmlx's import of `symbol` at `replacement`, and returns how many slots changed.
// Loading a BLAS first would do the same, but only before MLX has bound its own.
EXPORT i64 mh_redirect(const char *symbol, void *replacement) {
  redirection r = {symbol, replacement, 0};
  dl_iterate_phdr(patch_library, &r);
  return r.patched;
}
