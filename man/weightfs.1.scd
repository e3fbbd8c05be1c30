weightfs(1)

# NAME

weightfs - mount model weights with every tensor as a file, or keep them in memory for processes to share

# SYNOPSIS

*weightfs* _SOURCE_ _MOUNTPOINT_ [*-f*] [*-o* _OPTION_,...]

*weightfs* *--serve* [*-o* _OPTION_,...]

# DESCRIPTION

*weightfs* mounts _SOURCE_ read-only, and needs no GPU for that. _SOURCE_ is a directory tree of
safetensors, GGUF, PyTorch, ONNX or NumPy checkpoints, one checkpoint, a Hugging Face cache, or the
id of a model in that cache. *weightfs*(5) describes the mounted tree.

_SOURCE_ may also be an *hf://*, *s3://* or *http(s)://* URL of a directory or a file, though a plain
web server's directories cannot be listed. Only what is read is fetched, with the credentials and
into the cache that *weightfsctl*(1) describes. A mount of the Hub stays at one commit.

The command returns when the mount answers. *fusermount3 -u* _MOUNTPOINT_ or *umount*(8) ends the
mount.

Checkpoints at the top of _SOURCE_ are read before the command returns, and their problems go to
standard error. One that takes more than 5 seconds is not waited for. The command fails if _SOURCE_
has no subdirectory and only unreadable checkpoints. Deeper checkpoints are read on first use.

A daemon logs one line for each load, eviction and failure. In the background it logs to its standard
error if that is a file, and otherwise to the system log. A service that started on demand also logs
to a file, which *weightfsctl status* names.

A plain mount leaves its resident copies to the user's service, which it starts on demand, so that a
file is resident once however it is reached. A mount has a service of its own if it is given any
option for copying or for resident copies, or *preload*, *allow_other* or *allow_root*, if
CUDA_VISIBLE_DEVICES is set for it, or if _SOURCE_ is a URL. *-o keep=600* asks for that and changes nothing else.

# OPTIONS

*-f*
	Stay in the foreground, and log to standard error.

*--serve*
	Mount nothing, and run this user's service in the foreground until SIGTERM. The service owns the
	resident copies, which are checkpoints in GPU or host memory that processes share. Without this
	command, a service with the default options starts on demand.

	It leaves _SOCKET_*.reserved* beside its socket. While that file is there, a client that has
	WEIGHTFS_SOCKET set waits for this service to come back, and starts none. Remove the file to give
	the socket up.

*-o* _OPTION_,...
	Set the options below. A _SIZE_ is a number of bytes, or ends in K, M, G or T (powers of 1024).

*-h*, *--help*, *-V*, *--version*
	Print the usage or the release, and exit.

# OPTIONS FOR COPYING

These steer how resident copies are loaded, and how a mount's ioctl copies to a GPU. A program that
loads into its own memory follows its own options instead, even in a mount. For that, *weightfsctl -o*,
*options=* in Python and *wfs_engine_new* in C take the same ones, as well as *host_limit=*.

*copy=auto*|*staged*|*mapped*
	Choose the way to the GPU. *staged* has threads read into pinned buffers. *mapped* sends cached
	pages straight from the page cache, which takes the least CPU time. *auto*, the default, shares
	the work between the two by the speed that each achieves. Whatever cannot be mapped is staged.

*io=auto*|*buffered*|*direct*
	Choose how files are read. *auto*, the default, reads cached pages from the page cache and others
	with O_DIRECT, which leaves them uncached. Use *buffered* or *pin* if the next load should find
	the file cached. Linux hides which pages are cached from a user who neither owns a file nor may
	write to it, so *auto* is buffered for such a file.

*threads=*_N_
	Read with _N_ threads in each copy, from 1 to 256. The default follows the CPU mask and the
	cgroup's CPU quota, of version 1 or 2.

*pin*
	Keep cached pages registered with the GPU's driver after a copy, within *host_limit=*, so that
	later copies of them need not register them again.

*numa=*_STRATEGY_
	Place the reading threads, and the host memory that they fill.

	- *disabled*, the default, leaves both alone.
	- *distribute* spreads the threads over the nodes, and interleaves the memory.
	- *isolate* binds both to the GPU's node, or else to the node that the process started on.
	- *numactl* uses the CPU mask and the memory policy that were inherited, as from *numactl*(8).
	- *mirror* spreads the threads, and keeps a resident host copy on each node. A client gets its
	  own node's copy, and each counts against *host_limit=*.

	No strategy leaves the process's CPU mask, and on a machine with one node none has any effect.
	If a container forbids the memory policy calls, weightfs warns and goes on. CAP_SYS_NICE allows
	them.

*verbose*
	Say on standard error, or in the log, how long each copy waited for the network, the disk and the
	link, and which way a copy to a GPU took, and why. With *preload*, also log each tensor's load and
	eviction.

# OPTIONS FOR RESIDENT COPIES

*gpu_limit=*_SIZE_
	Limit the resident copies on each GPU. By default they may take whatever is free.

*host_limit=*_SIZE_
	Limit the resident copies in host memory together with the pages that are registered with a GPU's
	driver. The default is a quarter of the RAM or of the cgroup's memory limit, whichever is less.

*keep=*_SECONDS_
	Keep a resident copy that nobody uses, and an idle GPU worker, for this long. The default is 600.

*socket=*_PATH_
	Hand out resident copies through this socket, or through one in this directory. By default a
	mount's socket lies in _/run/weightfs_ for root, and otherwise in _$XDG_RUNTIME_DIR/weightfs_ or
	_/tmp/weightfs-UID_. With *--serve* the default is where clients look: see WEIGHTFS_SOCKET in
	*weightfsctl*(1).

# OPTIONS FOR A MOUNT

*refresh=*_SECONDS_
	Show a change in _SOURCE_ within this time. The default is 1. For S3 or a web server, each look
	costs requests, so raise it if the objects do not change.

*allow_other*, *allow_root*
	Let all other users, or just root, read whatever they could read in _SOURCE_. If that is a URL,
	they can read all of it, with your credentials.

*gpu_other*
	Accept GPU requests from every user who can open the checkpoint, and not only from the mounting
	user and root. Any of those users can then write to a shared GPU copy.

*preload*
	Copy a tensor into host memory when its file is opened, and let the kernel serve reads and
	mappings from that copy by FUSE passthrough. The copy counts against *host_limit=*. Once the file
	is closed, the copy stays for *keep=* or until its room is needed. A tensor that does not fit is
	served as usual.

	Passthrough needs libfuse 3.14, Linux 6.9 and CAP_SYS_ADMIN. Without them this option has no
	effect, and *weightfsctl status* says which is missing. With them, files that _aligned_ leaves
	unchanged use passthrough even without this option.

*auto_unmount*, *debug*, *fsname=*, *exec*, *noexec*, *noatime*, *default_permissions* and SELinux's
contexts mean what they do in *mount.fuse3*(8). The usual options of _/etc/fstab_ are accepted, but
the mount is always *ro*, *nosuid* and *nodev*.

# EXAMPLES

Mount the Hugging Face cache:

```
weightfs ~/.cache/huggingface/hub ~/weights
```

Mount for all users at boot, in _/etc/fstab_:

```
/srv/models  /mnt/weights  fuse.weightfs  allow_other,gpu_limit=60G,nofail  0  0
```

To do that with systemd, run *systemctl enable --now weightfs@models* with this in
_/etc/weightfs/models.conf_:

```
SOURCE=/srv/models
MOUNTPOINT=/mnt/weights
OPTIONS=allow_other,gpu_limit=60G
```

*systemctl --user start weightfs* runs *--serve*, with the OPTIONS of _~/.config/weightfs.conf_.

_MOUNTPOINT_ may be _/dev/fd/N_, a descriptor of _/dev/fuse_ that a privileged parent has mounted,
as *mount.fuse3*(8) passes under *drop_privileges*.

# EXIT STATUS

The status is 0 once the mount answers, 1 if mounting failed, and 2 for wrong usage.

# SEE ALSO

*weightfsctl*(1), *weightfs*(5), *fusermount3*(1), *mount.fuse3*(8)
