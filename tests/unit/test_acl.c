#include "scratch.h"

#include <endian.h>
#include <string.h>

#include "base/cleanup.h"
#include "base/text.h"
#include "os/acl.h"

enum {
    ALLOW = 0,
    DENY = 1,
    INHERIT_ONLY = 8,
    READ = 1,
    SEARCH = 0x20,
};

typedef struct ace {
    uint32_t type;
    uint32_t flags;
    uint32_t mask;
    const char *who;
} ace;

static void encode(wfs_text *out, const ace *aces)
{
    wfs_text_extend(out, sizeof(uint32_t));
    for (; aces->who; aces++) {
        uint32_t length = (uint32_t)strlen(aces->who);
        uint32_t words[] = {htobe32(aces->type), htobe32(aces->flags), htobe32(aces->mask),
                            htobe32(length)};
        wfs_text_add(out, words, sizeof(words));
        wfs_text_puts(out, aces->who);
        wfs_text_extend(out, -length % 4);
    }
}

static void an_acl_follows_the_mode_unless_it_names_someone_or_grants_less(void **state)
{
    static const struct {
        mode_t mode;
        bool follows;
        ace aces[4];
    } cases[] = {
        {0644,
         true,
         {{ALLOW, 0, READ, "OWNER@"}, {ALLOW, 0, READ, "GROUP@"}, {ALLOW, 0, READ, "EVERYONE@"}}},
        {0640, true, {{ALLOW, 0, READ, "OWNER@"}, {ALLOW, 0, READ, "GROUP@"}}},
        {0644, false, {{ALLOW, 0, READ, "OWNER@"}, {ALLOW, 0, READ, "GROUP@"}}},
        {0604,
         true,
         {{ALLOW, 0, READ, "OWNER@"}, {DENY, 0, READ, "GROUP@"}, {ALLOW, 0, READ, "EVERYONE@"}}},
        {0644, false, {{DENY, 0, READ, "GROUP@"}, {ALLOW, 0, READ, "EVERYONE@"}}},
        {0755, false, {{ALLOW, 0, READ, "EVERYONE@"}}},
        {0644, false, {{ALLOW, INHERIT_ONLY, READ, "EVERYONE@"}}},
        {0755, true, {{ALLOW, 0, READ | SEARCH, "EVERYONE@"}, {DENY, INHERIT_ONLY, READ, "4002"}}},
        {0644, false, {{DENY, 0, READ, "4002"}, {ALLOW, 0, READ, "EVERYONE@"}}},
    };
    for (size_t i = 0; i < COUNT(cases); i++) {
        WFS_AUTO(wfs_text) acl = {0};
        encode(&acl, cases[i].aces);
        assert_int_equal(wfs_nfs4_acl_follows_mode(acl.data, acl.length, cases[i].mode),
                         cases[i].follows);
        assert_false(wfs_nfs4_acl_follows_mode(acl.data, acl.length - 4, cases[i].mode));
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(an_acl_follows_the_mode_unless_it_names_someone_or_grants_less),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
