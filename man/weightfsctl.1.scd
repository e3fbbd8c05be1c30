weightfsctl(1)

# NAME

weightfsctl - list, check, compare, export, pack and load checkpoints, and speed up programs that load them

# SYNOPSIS

*weightfsctl* _COMMAND_ _PATH_... [_OPTION_...]

*weightfsctl run* [*-v*] [*-o* _OPTION_,...] *--* _PROGRAM_ [_ARGUMENT_...]

# DESCRIPTION

A _PATH_ is a checkpoint file, an index, or a directory that holds one model, inside a *weightfs*(1)
mount or outside; or, unless a file has that name, the id of a model in the Hugging Face cache. Among several checkpoints _model.safetensors_ is chosen, as transformers would;
where there is no such favourite, the command fails and lists them.

A mount keeps the resident copies of the paths inside it. Any other path, or none, means the user's
own service, which *load* starts if need be.

# COMMANDS

*run* *--* _PROGRAM_ [_ARGUMENT_...]
	Run the program with a preloaded library that makes its copies from a mapped checkpoint to a
	GPU, and those of its children. A copy whose result might differ is left to the driver.

*ls* _PATH_
	List the tensors with their dtypes, sizes and shapes.

*cat* _PATH_ _NAME_
	Write a tensor's bytes, or on a terminal its values as NumPy prints them.

*stats* _PATH_ [_PATTERN_]
	For each tensor whose name matches, show the least and greatest value, the mean, the deviation,
	the counts of zeros, NaN and infinities, and a histogram.

*check* _PATH_
	Read every byte of every checkpoint at or below _PATH_, compare the members of a zip with their
	CRCs, and print the errors and warnings, such as of holes.

*diff* _PATH_ _PATH_
	Compare two checkpoints by value, worst tensor first. Tensor data that is not served cannot be
	compared, and is a fault unless the files are the same byte for byte.

*export* _PATH_ _OUT_
	Write the checkpoint as a safetensors or GGUF file, as the name _OUT_ says. Nothing appears
	until all is written. It fails if a cast overflows, if there are no tensors, or if llama.cpp would
	not take the GGUF. *weightfs*(5) says how to edit a checkpoint on the way.

*pack* _PATH_ _OUT_
	Write a model's directory again as the new or empty directory _OUT_, with each safetensors file
	_X_ as _X.packed_, and a file that has several names once. Each file is read back and compared.
	BF16 takes 0.70 of its size.

*unpack* _PATH_ _OUT_
	Give back the original files in the same way.

*bench* _PATH_
	Load the checkpoint onto a device, verify it, and print its speed beside the link's.

*status* [_PATH_]
	Show the counters, memory and resident copies, and a mount's read path.

*load* _PATH_
	Make the checkpoint resident, and keep it until it is evicted.

*evict* _PATH_
	Drop the checkpoint's resident copies, even if it has been deleted. This fails while a process holds one.

# OPTIONS

*--json*
	Print JSON.

*--device* *cpu*|*cuda:*_N_
	For *bench*, *load* and *evict*. The default is cuda:0, and for *evict* every device.

*--all*
	For *evict*: every copy that no process holds. _PATH_ may then be left out.

*--values*
	For *cat*: print the values, on no terminal too. For *check*: also fail on NaN or infinity.

*--npy*
	For *cat*: write an .npy file.

*--tree*
	For *ls*: show a tree of the names' parts, with repeated layers folded and sizes summed.

*--hashes*
	For *check*: also compare each blob of a Hugging Face cache or an Ollama store with the SHA-256
	in its name.

*--strip-prefix* _PREFIX_
	For *diff*: drop _PREFIX_ from the names that start with it. It may be given several times.

*--raw*
	For *diff* and *stats*: do not apply scales that are separate tensors.

*--shard-size* _SIZE_
	For *export*: write files with at most _SIZE_ of tensors each, such as 5G. A larger tensor has
	a file to itself.

*--force*
	For *export*: replace the checkpoint of that name, in however many files it lies, but no file that
	is being read.

*--keep-going*
	For *unpack*: save all that is sound in a damaged directory, name a file that lacks bytes
	_X.damaged_, say which bytes and tensors are lost, and exit with 1.

*--check*
	For *status*: exit with 1 if no service is running.

*--runs* _N_
	For *bench*: how many loads to time after the first. The default is 5.

*--cold*
	For *bench*: drop the files from the page cache before each load.

*-o* _OPTION_,...
	For *run*, *bench* and *check*: options of *weightfs*(1) for the copies that they make, such as
	*threads=8,io=direct*.

*-v*, *--verbose*
	For *run*: say at the end how many bytes were accelerated, and why not the rest.

*-h*, *--help*, *-V*, *--version*
	Print the usage or the release, and exit.

# ENVIRONMENT

*WEIGHTFS_SOCKET*
	The socket, or its directory, of the user's service; or of a mount, where a container has that
	at another path. The service's default is in _$XDG_RUNTIME_DIR/weightfs_,
	_/run/user/UID/weightfs_, _/run/weightfs_ for root, or _/tmp/weightfs-UID_. If a service was
	started there by hand, a client waits 30 seconds for it to come back, and starts none.

*HF_HUB_CACHE*, *HF_HOME*, *XDG_CACHE_HOME*
	Where the Hugging Face cache is, as for its own library.

*WEIGHTFS_VERBOSE*
	Unless it is empty or 0, any program that uses weightfs says which paths each copy to a GPU
	took, and why.

# EXIT STATUS

0 if all is well (warnings included), 1 if a fault was found, 2 for wrong usage. *run* ends as its
program does, or with 126 or 127 if that cannot be run.

# SEE ALSO

*weightfs*(1), *weightfs*(5)
