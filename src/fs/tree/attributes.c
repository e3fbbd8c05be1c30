#include "fs/tree/attributes.h"

#include <string.h>

#include "base/size.h"
#include "fs/tree/backing.h"

#define XATTR_PREFIX "user.weightfs."
/* Tools size their reads by this; the largest that one FUSE request carries. */
#define PREFERRED_READ WFS_MIB

static bool is_newer(const wfs_stamp *a, const wfs_stamp *b)
{
    return a->seconds != b->seconds ? a->seconds > b->seconds : a->nanoseconds > b->nanoseconds;
}

/* The rights that all the files grant, and the newest times. */
static wfs_dirent combine(const wfs_mount *mount, const wfs_fileset *fileset)
{
    wfs_dirent all = {.mode = 0644, .uid = mount->uid, .gid = mount->gid, .error = ENOENT};
    bool owners_differ = false;
    uint64_t changed = 0;
    for (size_t i = 0; i < fileset->file_count; i++) {
        const wfs_dirent *file = &fileset->files[i];
        if (file->error)
            continue;
        if (all.error)
            all = *file;
        owners_differ |= file->uid != all.uid || file->gid != all.gid;
        all.mode &= file->mode;
        all.guarded |= file->guarded;
        if (is_newer(&file->stamp, &all.stamp))
            all.stamp = file->stamp;
        if (mount->top.store)
            changed = wfs_hash_number(changed, file->stamp.changed);
        else
            changed = wfs_max(changed, file->stamp.changed);
    }
    all.stamp.changed = changed;
    all.guarded |= wfs_fileset_is_guarded(fileset);
    all.guarded |= mount->options->shared && owners_differ && (all.mode & 0444) != 0444;
    return all;
}

static wfs_dirent origin_of(const wfs_node *node)
{
    if (node->kind == WFS_NODE_TENSOR && node->source != WFS_ABSENT)
        return node->content.parsed->fileset->files[node->source];
    if (node->content.parsed)
        return combine(node->folder->mount, node->content.parsed->fileset);
    return wfs_folder_look(node->folder);
}

/* A file has been measured. */
static struct stat attributes_of(const wfs_node *node)
{
    const wfs_mount *mount = node->folder->mount;
    wfs_dirent origin = origin_of(node);
    bool is_file = node->content.ops != NULL;
    /* A store knows no local users, so whoever shares its mount shares all of it. */
    if (mount->top.store && mount->options->shared)
        origin.mode |= S_ISDIR(origin.mode) ? 0555 : 0444;
    mode_t mode = origin.mode & (is_file && !node->view->mirrors ? 0666 : 0777);
    if (node->kind == WFS_NODE_CHECKPOINT)
        mode = (mode & 0666) | (mode & 0444) >> 2;
    /* Where one mode cannot say who may read the source, only the mounting user may. */
    if (origin.guarded) {
        mode = is_file ? 0600 : 0700;
        origin.uid = mount->uid;
        origin.gid = mount->gid;
    }
    struct timespec time = {origin.stamp.seconds, origin.stamp.nanoseconds};
    /* By this, a program that reads the mount as plain files tells two versions apart too. */
    struct timespec changed = {(time_t)(origin.stamp.changed / 1000000000),
                               (long)(origin.stamp.changed % 1000000000)};
    /* There, `changed` is a hash and no time. */
    if (mount->top.store)
        changed.tv_sec = time.tv_sec;
    off_t size = is_file ? node->size : 0;
    /* For a directory, one link means that the count of subdirectories is not known. */
    return (struct stat){.st_ino = node->link.hash,
                         .st_mode = mode | (is_file ? S_IFREG : S_IFDIR),
                         .st_nlink = 1,
                         .st_uid = origin.uid,
                         .st_gid = origin.gid,
                         .st_size = size,
                         .st_blksize = is_file ? PREFERRED_READ : 4096,
                         .st_blocks = (blkcnt_t)wfs_divide_up((uint64_t)size, 512),
                         .st_atim = time,
                         .st_mtim = time,
                         .st_ctim = changed};
}

static int measure(wfs_node *node, wfs_error *error)
{
    const wfs_file_ops *ops = node->content.ops;
    if (ops->size) {
        node->size = (int64_t)ops->size(&node->content, NULL);
        return 0;
    }
    WFS_AUTO(wfs_layout) layout = {0};
    WFS_TRY(ops->build(&node->content, &layout, error));
    node->size = (int64_t)layout.length;
    return 0;
}

int wfs_node_stat(wfs_node *node, struct stat *status, wfs_error *error)
{
    if (node->content.ops && node->size < 0)
        WFS_TRY(measure(node, error));
    *status = attributes_of(node);
    wfs_backing_follow(node, status);
    return 0;
}

static int get_of_tensor(const wfs_content *content, const char *name, wfs_text *value)
{
    WFS_AUTOPTR(wfs_manifest) manifest = NULL;
    WFS_TRY(wfs_parsed_manifest(content->parsed, &manifest, NULL));
    const wfs_manifest_tensor *stored = &manifest->tensors[content->number];
    if (strcmp(name, "name") == 0)
        wfs_text_add(value, stored->info.name, stored->info.name_length);
    else if (strcmp(name, "dtype") == 0)
        wfs_text_puts(value, stored->info.dtype);
    else if (strcmp(name, "shape") == 0)
        wfs_text_shape(value, stored->info.shape, stored->info.rank);
    else if (strcmp(name, "source") == 0)
        wfs_text_puts(value, wfs_source_path(manifest->sources[stored->source]));
    else if (strcmp(name, "source_offset") == 0 && !stored->decoder)
        wfs_text_number(value, stored->source_offset);
    else
        return -ENODATA;
    return 0;
}

static int get_of_checkpoint(wfs_parsed *parsed, const char *name, wfs_text *value)
{
    bool wants_format = strcmp(name, "format") == 0;
    if (!wants_format && strcmp(name, "error") != 0)
        return -ENODATA;
    WFS_AUTOPTR(wfs_manifest) manifest = NULL;
    wfs_error problem;
    bool readable = wfs_parsed_manifest(parsed, &manifest, &problem) == 0;
    if (readable != wants_format)
        return -ENODATA;
    wfs_text_puts(value, readable ? manifest->format : problem.message);
    return 0;
}

int wfs_xattr_get(const wfs_node *node, const char *name, wfs_text *value)
{
    /* On EOPNOTSUPP, ls stops asking every file for its ACL and its security context. */
    if (strncmp(name, "user.", strlen("user.")) != 0)
        return -EOPNOTSUPP;
    if (strncmp(name, XATTR_PREFIX, strlen(XATTR_PREFIX)) != 0)
        return -ENODATA;
    name += strlen(XATTR_PREFIX);
    if (node->kind == WFS_NODE_CHECKPOINT)
        return get_of_checkpoint(node->content.parsed, name, value);
    if (node->kind == WFS_NODE_TENSOR && node->view == &wfs_tensors_view)
        return get_of_tensor(&node->content, name, value);
    return -ENODATA;
}

void wfs_xattr_list(const wfs_node *node, wfs_text *names)
{
    static const char *const all[] = {XATTR_PREFIX "name",          XATTR_PREFIX "dtype",
                                      XATTR_PREFIX "shape",         XATTR_PREFIX "source",
                                      XATTR_PREFIX "source_offset", XATTR_PREFIX "format",
                                      XATTR_PREFIX "error"};
    WFS_AUTO(wfs_text) ignored = {0};
    for (size_t i = 0; i < WFS_COUNT(all); i++)
        if (wfs_xattr_get(node, all[i], &ignored) == 0)
            wfs_text_add(names, all[i], strlen(all[i]) + 1);
}
