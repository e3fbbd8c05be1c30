/* A program may import torch first, and then it is too late to be found before its functions. So
 * this rewrites the addresses that the dynamic linker has put into the libraries. */
#include <dlfcn.h>
#include <link.h>
#include <stdbool.h>
#include <stdint.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "first_write.h"

typedef struct redirection {
    const char *library;
    const char *name;
    void *to;
    void **real;
} redirection;

static const Elf64_Phdr *segment_of(const struct dl_phdr_info *object, unsigned type)
{
    for (size_t i = 0; i < object->dlpi_phnum; i++)
        if (object->dlpi_phdr[i].p_type == type)
            return &object->dlpi_phdr[i];
    return NULL;
}

static void *address_in(const struct dl_phdr_info *object, uint64_t offset)
{
    return (void *)(object->dlpi_addr + offset); /* NOLINT(performance-no-int-to-ptr) */
}

/* 0 if there is none. */
static uint64_t value_of(const struct dl_phdr_info *object, int64_t tag)
{
    const Elf64_Phdr *segment = segment_of(object, PT_DYNAMIC);
    for (const Elf64_Dyn *at = segment ? address_in(object, segment->p_vaddr) : NULL;
         at && at->d_tag != DT_NULL; at++)
        if (at->d_tag == tag)
            return at->d_un.d_val;
    return 0;
}

/* The linker has made this an address, unless the dynamic section is read-only. */
static const void *table_of(const struct dl_phdr_info *object, int64_t tag)
{
    uint64_t value = value_of(object, tag);
    return address_in(object, value < object->dlpi_addr ? value : value - object->dlpi_addr);
}

static bool lies_in(const struct dl_phdr_info *object, const void *address)
{
    uint64_t offset = (uintptr_t)address - object->dlpi_addr;
    for (const Elf64_Phdr *at = object->dlpi_phdr; at < object->dlpi_phdr + object->dlpi_phnum;
         at++)
        if (at->p_type == PT_LOAD && offset - at->p_vaddr < at->p_memsz)
            return true;
    return false;
}

static void rewrite(const struct dl_phdr_info *object, uint64_t offset, const redirection *wanted)
{
    void *_Atomic *slot = address_in(object, offset);
    if (*slot == wanted->to)
        return;
    /* A slot that has yet to be bound points at a stub, whose call would overwrite it again. */
    if (wanted->real && !lies_in(object, *slot))
        *wanted->real = *slot;
    if (wanted->real && !*wanted->real)
        return;
    uint64_t size = (uint64_t)getpagesize();
    uint64_t page = offset / size * size;
    const Elf64_Phdr *sealed = segment_of(object, PT_GNU_RELRO);
    bool is_sealed =
        sealed && page + size > sealed->p_vaddr && page + size <= sealed->p_vaddr + sealed->p_memsz;
    if (is_sealed && mprotect(address_in(object, page), size, PROT_READ | PROT_WRITE) != 0)
        return;
    *slot = wanted->to;
    if (is_sealed)
        mprotect(address_in(object, page), size, PROT_READ);
}

static void rewrite_among(const struct dl_phdr_info *object, const Elf64_Rela *relocations,
                          size_t first, size_t end, const redirection *wanted)
{
    const Elf64_Sym *symbols = table_of(object, DT_SYMTAB);
    const char *names = table_of(object, DT_STRTAB);
    for (size_t i = first; i < end; i++)
        if (strcmp(names + symbols[ELF64_R_SYM(relocations[i].r_info)].st_name, wanted->name) == 0)
            rewrite(object, relocations[i].r_offset, wanted);
}

static int redirect_in(struct dl_phdr_info *object, size_t size, void *context)
{
    const redirection *wanted = context;
    size_t length = strlen(object->dlpi_name);
    size_t ending = strlen(wanted->library);
    if (length < ending || strcmp(object->dlpi_name + length - ending, wanted->library) != 0)
        return 0;
    /* The first of these are relative, and name no symbol. */
    rewrite_among(object, table_of(object, DT_RELA), value_of(object, DT_RELACOUNT),
                  value_of(object, DT_RELASZ) / sizeof(Elf64_Rela), wanted);
    rewrite_among(object, table_of(object, DT_JMPREL), 0,
                  value_of(object, DT_PLTRELSZ) / sizeof(Elf64_Rela), wanted);
    return 0;
}

void wfs_redirect(const char *library, const char *name, void *to, void **real)
{
    if (real)
        *real = dlsym(RTLD_DEFAULT, name);
    dl_iterate_phdr(redirect_in, &(redirection){library, name, to, real});
}
