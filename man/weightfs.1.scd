weightfs(1)

# NAME

weightfs - mount model weights, with every tensor as a file

# SYNOPSIS

*weightfs* _SOURCE_ _MOUNTPOINT_ [*-f*] [*-o* _OPTION_,...]

*weightfs* *--serve* [*-o* _OPTION_,...]

# DESCRIPTION

*weightfs* mounts _SOURCE_ read-only. _SOURCE_ is a directory tree of safetensors, GGUF, PyTorch,
ONNX or NumPy checkpoints, a Hugging Face cache, the id of a model in that, or one checkpoint. Every tensor becomes a file that starts
on a page boundary; an ioctl copies it to a GPU, or keeps its whole checkpoint resident for
processes to share. *weightfs*(5) describes the tree and the ioctls.

The command returns when the mount answers. Checkpoints at the top of _SOURCE_ are read before that,
and their problems go to standard error; deeper ones are read on first use. *fusermount3 -u*
_MOUNTPOINT_ or *umount*(8) ends the mount.

# OPTIONS

*-f*
	Stay in the foreground.

*--serve*
	Mount nothing, and keep this user's resident copies of any path, in the foreground, until
	SIGTERM. Without it, such a service starts on demand with the default options. It takes the
	options below but for *preload*, *refresh=* and *gpu_other*. *systemctl --user start weightfs*
	runs it, with the OPTIONS of _~/.config/weightfs.conf_.

	It leaves _SOCKET_*.reserved* beside its socket. While that file is there, a client that has
	WEIGHTFS_SOCKET set waits for this service to come back, and starts none. Remove the file to give
	the socket up.

*-h*, *--help*, *-V*, *--version*
	Print the usage or the release, and exit.

*-o* _OPTION_,...
	The options below, and those of *mount.fuse3*(8) such as *allow_other*. A _SIZE_ is a number
	of bytes, or ends in K, M, G or T (powers of 1024).

# MOUNT OPTIONS

*gpu_limit=*_SIZE_
	The most memory to take on each GPU. By default, whatever is free.

*host_limit=*_SIZE_
	The most host memory to take. By default, a quarter of the machine's or the cgroup's.

*keep=*_SECONDS_
	How long an unused resident copy, and an idle GPU worker, stay. The default is 600.

*pin*
	Keep cached pages of the sources registered with the GPU, so that later loads need not do that.

*preload*
	Copy a tensor into host memory when its file is opened, and let the kernel serve reads and
	mappings from that copy by passthrough. The copy counts against *host_limit=*; once closed, it
	stays for *keep=* or until room is needed. A tensor that does not fit is served as usual.
	Passthrough takes libfuse 3.14, Linux 6.9 and CAP_SYS_ADMIN. Without them the option has no
	effect, and *weightfsctl status* says which is missing.

*copy=auto*|*staged*|*mapped*
	The path to the GPU: through pinned buffers, or straight from the page cache. *auto* shares the
	work between them by what each achieves.

*io=auto*|*buffered*|*direct*
	How sources are read. *auto* is buffered for cached pages and O_DIRECT for others.

*threads=*_N_
	The number of threads that fill memory in one load, from 1 to 256.

*numa=disabled*|*distribute*|*isolate*|*numactl*|*mirror*
	Where those threads run and their memory lies: untouched (the default); spread over the nodes;
	on the GPU's node; as inherited from *numactl*(8); or with a resident host copy on each node.

*verbose*
	Log which paths each copy to a GPU took, and why.

*refresh=*_SECONDS_
	How soon a change in _SOURCE_ shows. The default is 1.

*socket=*_PATH_
	The socket through which resident copies are handed out, or a directory for it. By default it
	lies in _/run/weightfs_ for root, else in _$XDG_RUNTIME_DIR/weightfs_ or _/tmp/weightfs-UID_.
	With *--serve*, the default is where clients look: see WEIGHTFS_SOCKET in *weightfsctl*(1).

*gpu_other*
	Accept GPU requests from every user who can open the checkpoint, not only from the mounting user
	and root. Any of them can then write to a shared GPU copy.

# EXAMPLES

Mount the Hugging Face cache:

```
weightfs ~/.cache/huggingface/hub ~/weights
```

Mount for all users at boot, in _/etc/fstab_:

```
/srv/models  /mnt/weights  fuse.weightfs  allow_other,gpu_limit=60G,nofail  0  0
```

Or as a service, with *systemctl enable --now weightfs@models* and _/etc/weightfs/models.conf_:

```
SOURCE=/srv/models
MOUNTPOINT=/mnt/weights
OPTIONS=allow_other,gpu_limit=60G
```

_MOUNTPOINT_ may be _/dev/fd/N_, a descriptor of _/dev/fuse_ that a privileged parent has mounted,
as *mount.fuse3*(8) passes under *drop_privileges*.

# EXIT STATUS

0 once mounted, 1 if that failed, 2 for wrong usage.

# SEE ALSO

*weightfsctl*(1), *weightfs*(5), *fusermount3*(1), *mount.fuse3*(8)
