/* What lies behind an address, with the kernel's query and as kernels before 6.11 tell it. */
#include "scratch.h"

#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <sys/wait.h>

#include "base/cleanup.h"
#include "base/clock.h"
#include "base/text.h"
#include "os/mapping.h"
#include "os/process.h"

static bool is_old_kernel;

int ioctl(int fd, unsigned long request, ...)
{
    va_list arguments;
    va_start(arguments, request);
    void *argument = va_arg(arguments, void *);
    va_end(arguments);
    errno = ENOTTY;
    return is_old_kernel ? -1 : (int)syscall(SYS_ioctl, fd, request, argument);
}

static char *map_pages(const char *path, int flags, size_t page)
{
    WFS_AUTOFREE char *zeros = calloc(8, page);
    scratch_write(path, zeros, 8 * page);
    WFS_AUTOCLOSE int fd = open(path, O_RDWR | O_CLOEXEC);
    char *bytes = mmap(NULL, 4 * page, PROT_READ | PROT_WRITE, flags, fd, (off_t)(2 * page));
    assert_true(bytes != MAP_FAILED);
    return bytes;
}

static void either_way_tells_the_file_the_place_and_the_rights(void **state)
{
    size_t page = (size_t)getpagesize();
    for (int round = 0; round < 4; round++) {
        is_old_kernel = round & 1;
        char *bytes = map_pages(" a name", round & 2 ? MAP_SHARED : MAP_PRIVATE, page);
        WFS_AUTOCLOSE int fd = open(" a name", O_RDONLY | O_CLOEXEC);
        WFS_AUTOCLOSE int other = open(".", O_RDONLY | O_CLOEXEC);
        mprotect(bytes, page, PROT_NONE);
        wfs_mapping found;
        assert_true(wfs_mapping_find((uintptr_t)bytes, &found) && !found.is_readable);
        assert_true(wfs_mapping_find((uintptr_t)bytes + 4 * page - 1, &found) && found.is_readable);
        assert_int_equal(found.start, (uintptr_t)bytes + page);
        assert_int_equal(found.end, (uintptr_t)bytes + 4 * page);
        assert_int_equal(found.offset, 3 * page);
        assert_int_equal(found.is_shared, round >> 1);
        assert_true(found.path[0] == '/' && wfs_has_suffix(found.path, "/ a name"));
        assert_true(wfs_mapping_is_of(&found, fd) && !wfs_mapping_is_of(&found, other));
        unlink(" a name");
        assert_true(wfs_mapping_find(found.start, &found) &&
                    wfs_has_suffix(found.path, "/ a name (deleted)"));
        munmap(bytes, 4 * page);
        assert_true(wfs_mapping_find((uintptr_t)&found, &found) && !found.inode);
        assert_false(wfs_mapping_find(1, &found));
    }
}

static void only_a_written_page_of_a_private_mapping_is_private(void **state)
{
    size_t page = (size_t)getpagesize();
    for (int is_private = 0; is_private < 2; is_private++) {
        volatile char *bytes = map_pages("file", is_private ? MAP_PRIVATE : MAP_SHARED, page);
        uint64_t start = (uintptr_t)bytes;
        bytes[2 * page] = (char)(bytes[0] + 1);
        assert_int_equal(wfs_has_private_pages(start, 2 * page), 0);
        assert_int_equal(wfs_has_private_pages(start + 3 * page, page), 0);
        assert_int_equal(wfs_has_private_pages(start + 1, 2 * page), is_private);
        assert_int_equal(wfs_has_private_pages(start + 3 * page - 1, page), is_private);
        munmap((char *)bytes, 4 * page);
    }
}

static void a_forked_childs_mappings_began_with_its_parents(void **state)
{
    double began = wfs_process_began();
    assert_true(began <= wfs_clock(CLOCK_REALTIME) && began > wfs_clock(CLOCK_REALTIME) - 120);
    wfs_sleep(0.2);
    if (fork() == 0)
        _exit(wfs_process_began() > began + 0.1);
    int status;
    wait(&status);
    assert_int_equal(status, 0);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(either_way_tells_the_file_the_place_and_the_rights),
        cmocka_unit_test(only_a_written_page_of_a_private_mapping_is_private),
        cmocka_unit_test(a_forked_childs_mappings_began_with_its_parents),
    };
    return cmocka_run_group_tests(tests, scratch_enter, scratch_leave);
}
