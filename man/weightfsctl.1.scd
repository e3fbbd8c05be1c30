weightfsctl(1)

# NAME

weightfsctl - list, check, compare, fetch, export, pack and load checkpoints, and speed up programs that load them

# SYNOPSIS

*weightfsctl* _COMMAND_ _PATH_... [_OPTION_...]

*weightfsctl run* [*-v*] [*--share*] [*--model* _PATH_]... [*-o* _OPTION_,...] *--* _PROGRAM_ [_ARGUMENT_...]

# DESCRIPTION

A _PATH_ is a checkpoint file, an index, or a directory that holds one model, inside a *weightfs*(1)
mount or outside. Unless a file has that name, it may also be the id of a model in the Hugging Face
cache. Among several checkpoints _model.safetensors_ is chosen, as transformers would choose it. If
there is no such favourite, *ls* describes each, and the other commands fail and name them.

A _PATH_ may also be a URL: *hf://*_ORG_/_NAME_[@_REVISION_][/_PATH_], *s3://*_BUCKET_/_PREFIX_, or
*http://* or *https://* and the address of a checkpoint's file or index. Each command fetches only the
bytes that it needs, and keeps them in a cache. An id without *hf://* never uses the network.

No command needs a mount, and only *run*, *bench* and *load* use a GPU. Commands that read tensors
draw a progress bar if standard error is a terminal.

# COMMON OPTIONS

*--json*
	Print JSON, with the members that are given below. Every command but *run* takes this. NaN and
	the infinities become the strings "NaN", "Infinity" and "-Infinity".

*-o*, *--options* _OPTION_,...
	For *run*, *bench* and *check*: set the options for copying of *weightfs*(1), such as
	*threads=8,io=direct*.

*--device* *cpu*|*cuda:*_N_
	For *bench*, *load* and *evict*: choose the device. The default is cuda:0, and for *evict* every
	device.

*--raw*
	For *stats* and *diff*: take every tensor as it is stored. Without this they apply scales that are
	separate tensors, as the *dequantize* step of *weightfs*(5) does. Such a tensor then has the name
	and shape of the result, and its stored dtype. One warning counts these tensors. Another names
	what was not understood, and is therefore taken as it is stored.

*-h*, *--help*, *-V*, *--version*
	Print the usage or the release, and exit. After a command, *--help* gives that command's options
	and an example.

# SPEEDING UP A PROGRAM

## run -- PROGRAM [ARGUMENT...]

Run the program with a preloaded library that speeds up its copies from a memory-mapped checkpoint to
a GPU, and those of its children. A copy whose result might differ is left to the driver. If an
allocation on a GPU fails, the idle resident copies there are evicted, and it is made again.

While the program starts, its model is read into the page cache. A model is found among the program's
arguments: a path or the id of a model in the Hugging Face cache, alone or after an equals sign.

The program takes the place of *weightfsctl*, so the pid, the signals, job control and the exit
status are its own. A wrong option is refused before the program starts, and so are *keep=* and
*gpu_limit=*, which concern resident copies.

*--model* _PATH_
	Read this model too, which the program has in its code. It may be repeated. An _hf://_ URL is
	fetched into the Hub's cache, and the program's own download waits for that. Other URLs are
	refused. If the model cannot be read, a message says so and the program runs all the same. With
	*-o io=direct* nothing is read ahead, and this option is refused.

*--share*
	Make the weights that a PyTorch program moves to a GPU parts of a resident copy, which other
	processes and later runs use too. A tensor that is written becomes the process's own. What cannot
	be shared loads as without this option. If one GPU is visible, the model is loaded onto it while
	the program starts. The program needs Python 3.10 or later, and the package *weightfs* unless
	this command comes from the wheel.

*-v*, *--verbose*
	Say at the end how many bytes were accelerated and why the rest were not, and what was read ahead
	and how early. With *--share*, each process also says what it could not share, and how much it
	still shares at its end. The program's exit waits for this report. If the program is killed, or
	the library could not be loaded into it, the report comes just after its end.

# INSPECTING

## ls PATH

List the tensors in the order of their data, with their dtypes, sizes and shapes. The JSON is the
document that a mount shows under _meta_: see *weightfs*(5).

If _PATH_ holds several models, or is your Hugging Face cache, list every checkpoint at or below it
instead, from the headers alone. Each has its format, the size of its tensors, its parameters, and
its types with the commonest first. The parameters are the elements of all tensors as they are
stored, so buffers count, and so does an integer that packs several weights, once. A checkpoint in a
cache's main revision is named by its id. One that cannot be read is listed with the cause, and makes
the status 1. Unfinished downloads of huggingface_hub, and weights in formats that weightfs does not
read, are mentioned at the end.

That JSON has *checkpoints* and *unread*. Each checkpoint has *path*, *id*, *format*, *tensors*,
*size*, *parameters*, *dtypes* (the parameters of each type) and *error*, which are null where they
do not apply. Each of the others has *path* and *reason*.

*--all*
	List the checkpoints even if _PATH_ stands for one model, or has too many directories to search
	for one. Without _PATH_, list your Hugging Face cache.

*--tree*
	Split the names at their dots, and show them as a tree with numbers in order. Numbered layers
	whose tensors have the same names, dtypes and shapes share a line, with their sizes summed. In
	JSON each node has *name*, *repeats*, *tensors*, *size* and *children*, and a tensor also has
	*dtype* and *shape*.

## cat PATH NAME

Write one tensor's bytes, or on a terminal its values. _NAME_ is the tensor's name, or the name of its
file in a mount. The JSON has *name*, *dtype*, *shape* and *values*, which are nested lists. A complex
number is a pair.

*--values*
	Print the values as NumPy does, even into a file or a pipe.

*--npy*
	Write the .npy file that a mount shows under _npy_.

## stats PATH [PATTERN]

For each tensor whose name matches the shell-style pattern, print the least and greatest value, the
mean, the standard deviation, the counts of zeros, NaN and infinities, and a histogram. A checkpoint
with no tensors is an error.

The first four figures and the histogram cover the finite values. The deviation divides by their
count, as NumPy's does. The histogram has 16 bins of equal width. A complex element counts as two
numbers, and 64-bit integers are rounded to doubles. The command uses every core, gives the same
figures on any number of them, and never holds a whole tensor in memory.

The JSON has *warnings* and *tensors*. Each tensor has *name*, *dtype*, *shape*, *min*, *max*, *mean*,
*std*, *zeros*, *nan*, *infinite* and *histogram*. A figure that does not exist, as for a dtype that
cannot be decoded, is null.

## diff A B

Compare two checkpoints by value, across formats and dtypes, without holding a whole tensor in
memory. The list starts with missing tensors. Then come different shapes, tensors that cannot be
compared, different values by falling relative L2 error (|B - A| / |A|), and different dtypes.

The status is 1 unless all values are equal. A dtype alone is no difference. NaN equals NaN, and is
infinitely far from anything else. Tensors that cannot be decoded are compared by their bytes. If a
file holds tensor data that weightfs leaves out, the comparison is incomplete and the status is 1,
unless the files are the same byte for byte. A checkpoint with no tensors is an error.

The JSON has *equal*, *complete*, *warnings* and *differences*. Each difference has *name*, *kind*,
*a*, *b*, *relative_l2* and *largest_error*. *kind* is only_in_a, only_in_b, shape, incomparable,
values or dtype. *a* and *b* each have *dtype* and *shape*, or are null.

*--strip-prefix* _PREFIX_
	Remove _PREFIX_ from the names that start with it, on both sides. It may be given several times.

## check PATH

Read every byte of every checkpoint at or below _PATH_, and print the errors and warnings. The status
is 1 if a checkpoint is damaged or an unfinished download, or if there is none. A file with holes gets
a warning, since they may be zeros that are meant. Weights in formats that weightfs does not read are
mentioned, and are no fault.

Each member of a zip is compared with its CRC: in the files of torch.save, in .npz, .pt2 and .nemo
files, and in distributed checkpoints. A CRC of 0 means that the writer made none, and passes. In a
mount this needs access to the source files, and a warning says so if there is none.

The JSON has *checkpoints*, each with *path*, *tensors*, *size*, *warnings* and *error*, and *unread*,
each with *path* and *reason*.

*--values*
	Also fail if a tensor holds NaN or an infinity. In JSON each checkpoint gains *not_finite*, whose
	entries have *name*, *nan* and *infinite*, and *unchecked*, the number of tensors that cannot be
	decoded.

*--hashes*
	Also compare each blob of a Hugging Face cache or an Ollama store with the SHA-256 that it is named
	after, and fail if _PATH_ has no such blob. Each is read once, however many links lead to it. The
	cache's small files are named after another hash, and are not compared. For an *hf://* URL the
	hashes are those that the Hub lists, and other URLs are refused. In a mount only the
	checkpoints' own files are compared, which needs access to them. In JSON each checkpoint gains
	*hashed*, the number of its files that were compared. The other blobs are in *files*, each with
	*path* and *error*.

# WRITING FILES

## fetch URL

Bring the checkpoint that _URL_ stands for, and the small files beside it, into a local directory, and
print that directory. The JSON has *directory*. Small files are those of up to 64 MiB whose names do
not suggest weights, so a repository's other formats stay behind. For a directory with a
_model_index.json_ or a _modules.json_, the same is done for each component that it lists. A web
server's directory cannot be listed, so there the usual names of a configuration and a tokenizer are
tried.

From the Hub, the files go into huggingface_hub's cache, under its locks, so that *from_pretrained*
finds the id without the network. A file enters only once its hash matches. One that does not match
is dropped, and the status is 1.

Other files go below _$XDG_CACHE_HOME/weightfs/fetched_, where each set of versions has its own
directory of read-only links. They are pinned to their ETags, but such stores give no hash to compare
with. They do not count towards the cache's limit, and stay until you delete them.

The files appear once all of them are on the disk. After a failure, a signal or a power cut, the same
command goes on from about a second before it. A later load of the URL reads these files, and the
cache keeps no second copy.

## export PATH OUT

Write the checkpoint as safetensors or GGUF, as the end of the name _OUT_ says. *weightfs*(5) describes
how to edit it on the way. The JSON has *tensors*, *size* and *files*.

The command fails if there are no tensors, if the format lacks one of their types, if llama.cpp would
not take the GGUF, or if a conversion turns a finite value into infinity or NaN. The new files' mode
admits nobody who could not read the sources, or the files that they replace.

The files get their names once all of them are whole, so a failure, a full disk or a signal leaves
none. Success means that the data and the names are on the disk. On a file system without unnamed
files, such as NFS, SIGKILL leaves a _.weightfs-PID-N.tmp_. A power cut never mixes old and new shards.
If it comes while shards are being replaced, the missing ones lie beside them as
_.weightfs-PID-N.old_ and _.tmp_.

*--shard-size* _SIZE_
	Put at most _SIZE_ of tensors into each file, such as 5G. A larger tensor has a file to itself.
	The result is _X-00001-of-00003.safetensors_ and so on with an index, or llama.cpp's splits. If
	everything fits into one file, that file is _OUT_.

*--force*
	Replace the checkpoint of that name, and remove whatever else belonged to it: the single file, or
	shards of another count and their index. A file that is being read, or a packed file, is never
	replaced or removed.

## pack PATH OUT

Write a model again into the new or empty directory _OUT_, with each .safetensors or .sft file _X_
compressed as _X.packed_, and the other files copied. _PATH_ is a directory, one file, the id of a
cached model, which stands for its whole snapshot, _org/name/subfolder_, or a URL. Links are followed.
The same original always packs to the same bytes.

Each file is read back from the disk and compared with the original. _OUT_ fills only once everything
is written, and success means that it is on the disk. Nothing is written if a file in _PATH_ was
added, removed or changed meanwhile. The command refuses a damaged safetensors file, an unfinished
download, a file that is packed already, and an _X_ beside an _X.packed_.

Modes carry over, less the umask, but times, owners and ACLs do not. So if the original's group or ACL
keeps someone out, the new file or directory is for its owner alone. A file with several names is
stored and counted once. Its other names become hard links, or copies if the file system has none,
and each gets _.packed_ if the file is packed.

The JSON has *read* and *size*, the bytes before and after, and *files*, the new paths.

*--base* _BASE_
	Store each file as its difference from the checkpoint _BASE_, unless that saves less than 4 KiB.
	The result cannot be read without _BASE_, which it names in a file _weightfs-base.txt_: see
	*weightfs*(5). *unpack* leaves that file out, and *pack* refuses a _PATH_ that has one.

	_BASE_ is a local path outside _PATH_, or the id of a cached model. A subdirectory of _PATH_ takes the
	checkpoint in the same place below _BASE_, if there is one. A file with several names, and a file
	of one rank's pieces, are packed without a base. The JSON gains *bases*, the paths that are needed.

## unpack PATH OUT

Give back the original files, in the same way and with the same JSON. Nothing is written if anything
is damaged.

*--keep-going*
	Save every sound file and block, say which bytes and tensors are lost, and exit with 1. A file that
	lacks any byte is named _X.damaged_. So is one that no checksum can vouch for: a damaged file of
	version 1, or an unfinished download that is not packed. A URL is refused, so *fetch* it first.

	A truncated file gives the blocks that are there. Damage to the table of offsets alone loses
	nothing. Nothing is recovered if the version, the size or the salt in the file's head is lost.
	A difference also needs its table, its list of segments and its header, and loses the blocks
	whose base has changed.

	The JSON gains *damaged*, with an entry for each such file. It has *error*; *output*, or null if
	nothing was saved; *lost*, pairs of a first byte and the one past the last; *tensors*, those that
	lack bytes, or null if no header tells; and *uncertain*, which is true if the other bytes may be
	wrong too.

# RESIDENT COPIES

A resident copy is a checkpoint in GPU or host memory that processes share. The user's service keeps these
copies, unless _PATH_ lies in a mount that has a service of its own: see *weightfs*(1).

## load PATH

Make the checkpoint resident, and keep it until it is evicted. This starts the service if necessary.
The JSON has *path*, *device*, *size* and *seconds*.

## evict PATH

Drop the checkpoint's resident copies, even if its files have been deleted. This fails, and names the
processes, while any holds a copy. The JSON has *freed*, in bytes.

*--all*
	Drop every copy that no process holds. _PATH_ may then be left out. If it lies in a mount, only
	that mount's copies are dropped.

## status [PATH]

Show the service's counters, its memory on each device, and each resident copy with its holders.
If _PATH_ lies in a mount, show that mount's process, socket, counters and copies. The size of your
cache of remote files is shown too, even if no service is running.

*--check*
	Exit with 1 if no service answers. This suits a health probe.

*--prometheus*
	Print the figures in Prometheus's text format, in bytes and seconds. A figure that is unknown has
	no series. For a mount, every series has the label *mountpoint*. In a label, a control character
	becomes \\x and two digits. The names below follow *weightfs\_*.

	*up* is 1 if the service answers, and *build_info* has its *version*. Each of the JSON's
	*counters* is _NAME_*\_total*. Each *device* has *memory_limit_bytes*, *memory_active_bytes*,
	*memory_mapped_bytes*, *memory_headroom_bytes* and *memory_staging_bytes*. Each resident copy has
	*resident_bytes*, *resident_holders* and *resident_load_seconds*, by *checkpoint*, *device* and
	*key*; copies that agree in those are summed. The cache has *cache_bytes*, *cache_limit_bytes* and
	*cache_files*.

The JSON has these members:

*version*, *pid*, *socket*
	The service's release, process and socket. If none is running, *pid* is null, and *counters*,
	*devices* and *resident* are empty.

*source*, *mountpoint*, *read_path*
	A mount's real paths, and a message that says how its reads are served. They are null without a
	mount.

*service*
	For a mount that uses the user's service: that service's *socket*, its *pid* or null if none is
	running, and an *error* if it did not answer within 3 seconds. The limits and the headroom under
	*devices* are then that service's. Otherwise this is null.

*counters*
	Totals since the start. *reads* and *read_bytes* count reads of mounted files. *gpu_copies* counts
	the copies made by WFS_IOC_GPU_COPY. *staged_bytes* went through pinned buffers, and *direct_bytes* of those
	were read with O_DIRECT. *mapped_bytes* went straight from the page cache, and *kernel_bytes* of
	those by the copy kernel. *loads* and *evictions* count resident copies, and *loaded_bytes* and
	*load_seconds* sum their loads. *errors* counts the reads and requests that failed.

*devices*
	An entry for the host and for each GPU that has been used. *device* is cpu or a UUID. *limit*,
	*active* (resident copies), *mapped* (registered pages), *headroom* and *staging* (pinned buffers)
	are in bytes. *worker* is a pid. A value that is unknown or absent is null.

*resident*
	An entry for each copy, or none if another user asks. *checkpoint* and *version* are those of its
	first current name, and *names* lists all. A mount's status has names relative to its _tensors_.
	*key* is null unless it was published. It also has
	*device*, *size*, *state* (loading or ready), *loaded*, *load_seconds* (null until it is ready),
	*kept*, *idle* (seconds, or null) and *holders*, each with a *pid* and a *uid*.

*log*
	The file to which services that start on demand at this socket write, or null if there is none.
	It outlasts them.

*cache*
	Your cache of remote files: its *path*, its *size* and *limit* in bytes, and the number of *files*.
	The default limit is null until the cache has been used.

# MEASURING

## bench PATH

Load the checkpoint onto a device several times, and print its speed beside that of the link to the
GPU. Each load is timed around the whole call. The memory is overwritten before it, and compared with
the files after it. That comparison fills the page cache, so only the first load meets the cache as it
was. The link is measured last, by copies from pinned memory.

*--runs* _N_
	Time _N_ loads after the first, from 1 to 1000. The default is 5.

*--cold*
	Drop the files from the page cache before each load, and fail if more than 1% stays there. A URL is
	refused: its first load comes from the network, and with *WEIGHTFS_CACHE_LIMIT=0* so do the others,
	but for up to 320 MiB that stay in memory.

In the JSON, *path*, *device*, *gpu*, *size*, *tensors* and *verified* say what was loaded and where.
*copied_by* is always process. *first_seconds* is the first load, and *seconds* lists the later
ones, of which *median_seconds* and *bytes_per_second* give the median. *cached* is the least share of
the files that was in the page cache before a later load. On a GPU, *link_bytes_per_second* is the
link's speed, and *ratio* is the median's share of it.

# ENVIRONMENT

These apply to every program that uses weightfs.

*WEIGHTFS_SOCKET*
	The socket of the user's service, or its directory. Inside a mount, a client looks for the mount's
	socket here first, as a container needs that has it at another path. By default the service's
	socket is _service-1.sock_ in the first usable one of _$XDG_RUNTIME_DIR/weightfs_,
	_/run/user/UID/weightfs_, _/run/weightfs_ for root, and _/tmp/weightfs-UID_.

*HF_HUB_CACHE*, *HF_HOME*, *XDG_CACHE_HOME*
	These locate the Hugging Face cache as they do for huggingface_hub, with ~ and $VARIABLES expanded.

*HF_TOKEN*, *HF_TOKEN_PATH*, *HF_HUB_DISABLE_IMPLICIT_TOKEN*, *HF_ENDPOINT*, *HF_HUB_OFFLINE*
	The Hub's token, its address, and whether it is asked at all, as for huggingface_hub.

*AWS_ENDPOINT_URL*, *AWS_ENDPOINT_URL_S3*, *AWS_REGION*, *AWS_DEFAULT_REGION*
	Where S3 is. These and the following mean what they do for AWS's own tools.

*AWS_PROFILE*, *AWS_CONFIG_FILE*, *AWS_SHARED_CREDENTIALS_FILE*
	The profile, and the files that hold it.

*AWS_ACCESS_KEY_ID*, *AWS_SECRET_ACCESS_KEY*, *AWS_SESSION_TOKEN*
	Keys for S3.

*AWS_WEB_IDENTITY_TOKEN_FILE*, *AWS_ROLE_ARN*, *AWS_ROLE_SESSION_NAME*, *AWS_ENDPOINT_URL_STS*
	A web identity, as on EKS.

*AWS_CONTAINER_CREDENTIALS_RELATIVE_URI*, *AWS_CONTAINER_CREDENTIALS_FULL_URI*
	A container's credentials, as on ECS. *AWS_CONTAINER_AUTHORIZATION_TOKEN* or
	*AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE* gives their token.

*SSL_CERT_FILE*, *REQUESTS_CA_BUNDLE*, *CURL_CA_BUNDLE*, *SSL_CERT_DIR*
	The authorities that TLS trusts: the first of the three files that is set, and a directory. For S3,
	*AWS_CA_BUNDLE* comes before those files.

*https_proxy*, *http_proxy*, *all_proxy*, *no_proxy*
	Proxies, as for *curl*(1).

*WEIGHTFS_CACHE_LIMIT*
	The most that the cache of remote files may hold, such as 200G, or 0 for no cache. The default is
	half of the space that its disk has free for it. It lies in _$XDG_CACHE_HOME/weightfs/remote_, and
	drops the files that were used least recently.

*WEIGHTFS_CONNECTIONS*
	How many requests a process makes at once, from 1 to 256. The default is 32.

*WEIGHTFS_NETWORK_TIMEOUT*
	The seconds after which a request that gains nothing is given up. The default is 120.

*WEIGHTFS_NO_HEDGING*
	A request that is far slower than the others is made again on another connection, and the first
	answer wins. If this is 1, it is waited for, which spares the bytes that could travel twice.

*WEIGHTFS_NO_PREFETCH*
	If this is 1, no model is read ahead, whether by *run*, the Python package or the servers' plug-ins.

*WEIGHTFS_VERBOSE*
	Unless this is empty or 0, it sets the option *verbose* of *weightfs*(1).

# EXIT STATUS

The status is 0 if all is well, even with warnings, 1 if a fault was found, and 2 for wrong usage.
*run* ends as its program does, or with 126 or 127 if that cannot be run.

# SEE ALSO

*weightfs*(1), *weightfs*(5)
