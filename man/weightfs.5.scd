weightfs(5)

# NAME

weightfs - the tree and the ioctls of a weightfs mount, and derived and packed files

# THE TREE

_tensors/DIR/CHECKPOINT/NAME_
	The tensor's bytes in its own dtype, row-major and little-endian.

_npy/DIR/CHECKPOINT/NAME.npy_
	Its values as NumPy can read them, with the data at byte 4096.

_aligned/DIR/..._
	The source again, with safetensors files realigned, pickles also as safetensors, and derived
	checkpoints as real files.

_meta/DIR/CHECKPOINT.json_
	What the checkpoint holds, or why it cannot be read.

_DIR_ is the path below the source. Links appear as their targets; cycles, the mountpoint and a
Hugging Face cache's _blobs_ are left out.

_CHECKPOINT_ is the file's name. Shards form one checkpoint, named without _-00001-of-00004_ or
_.index.json_, and a derived one without _.derive.json_. A distributed checkpoint has its directory's name. Where such a name meets a real one, it ends in _~HASH_ (16 hex digits).

_NAME_ is the tensor's name, with %XX for %, /, control bytes and a leading . or -. The empty name
is %. A name over 251 bytes is cut between characters and ends in _~HASH_.

Times, owners and modes follow the source. Inode numbers are the same from one mount to the next.
Every change fails with EROFS. A checkpoint that cannot be read whole is listed, but opening it
fails with EIO.

# EXTENDED ATTRIBUTES

*user.weightfs.name*, *.dtype*, *.shape*, *.source*, *.source_offset*
	Of a tensor: its exact name; its dtype as safetensors or ggml spells it; its shape,
	as in [4096,128]; the file that it comes from; and its offset there, if it is a plain copy.

*user.weightfs.format*, *.error*
	Of a checkpoint's directory: its format, or why it cannot be read.

# META

A document has *format*, *version*, *files*, *metadata*, *warnings*, *error* and *tensors*. Each
tensor has *index*, *name*, *file* (its _NAME_), *dtype*, *shape*, *size*, *source*,
*source_offset* (null unless it is a plain copy) and *layout_offset* (its place in a copy of the
whole checkpoint), and *part_of* if it is one of several that a quantised, sparse, nested, masked,
subclass or sharded tensor is stored as. *version* changes when the sources do.

# DERIVED CHECKPOINTS

A file _X.derive.json_ is the checkpoint _X_, in a mount or outside. If _X_ ends in _.safetensors_,
_.sft_ or _.gguf_, _aligned_ has a file _X_ of that format in its place.

The file is a JSON object with two keys: *version*, which is 1, and *steps*, a list of at least
one. An unknown or repeated key is an error. Later releases read version 1 as it is specified here.

```
{"version": 1, "steps": [
  {"add": "../base"},
  {"rename": "model.*", "to": "*"}]}
```

The steps apply in order, to a checkpoint that starts empty.

*{"add":* _PATH_*, "match":* _PATTERN_*}*
	Takes the tensors of a checkpoint of any format: all of them if there is no *match*. Each
	replaces any of the same name. _PATH_ is a file, the name of a set of shards or of a derived
	checkpoint, or a directory that holds one model, relative to the real directory of this file.
	If nothing there has the name, it may be the id of a model in the reader's Hugging Face cache,
	as in _org/name_ or _org/name/vae_, which stands for its main revision.
	Metadata comes with the first *add* and with each that has no *match*, and a key that is set
	already stays.

*{"drop":* _PATTERN_*}*
	Removes tensors.

*{"rename":* _PATTERN_*, "to":* _NAME_*}*
	Renames all that match at once. Each \* of _NAME_ stands for what the \* in the same position
	matched. Two tensors of one name are an error.

*{"dequantize":* _PATTERN_*, "to":* _DTYPE_*}*
	Decodes ggml's block types, and applies and then drops scales that are separate tensors: FP8,
	MXFP4, NVFP4, MLX, GPTQ and AWQ. The pattern may match the name before or after. Tensors that
	are not quantised stay as they are. It is an error if a layer's method, one of its settings or
	a tensor under its name is not understood, or if an earlier step has cast its values or parted
	its tensors. A later *drop* still matches the tensors that this has dropped.

*{"cast":* _PATTERN_*, "to":* _DTYPE_*}*
	Rounds floats to the nearest, ties to even. F8_E4M3 saturates. Integers stay as they are; block
	and complex types are an error. If _X_ ends in _.gguf_, the F32 tensors that llama.cpp's
	converter never narrows, such as norms, stay too, unless the pattern matches nothing else.

*{"metadata":* _OBJECT_*}*
	Sets each key, or removes it if its value is null. In safetensors, a value that is no string
	becomes its JSON text. In GGUF, a key keeps its type, and a value that does not fit is an error.
	A new key is a string, a bool, a FLOAT32, the first of UINT32, INT32 and INT64 that fits, or an
	array of one type, whose integers are signed. A GGUF's *general.file_type* that no step sets
	follows the type that most matrices have, and is removed if that becomes a block type.

A _PATTERN_ matches whole names, in their letter case: \*, ?, [a-c], [!a-c], and a backslash before
a character for itself. Each \* takes as much as it can, the first one first. A pattern that
matches nothing is an error. A _DTYPE_ is F64, F32, F16, BF16, F8_E4M3, F8_E5M2, F8_E4M3FNUZ or
F8_E5M2FNUZ, in any case, or torch's name for one.

The *version* in _meta_ changes with this file, with any file that is added, and with a _config.json_ or
one of its siblings (_quantize_config.json_, _quantization_config.json_, _quant_config.json_,
_hf_quant_config.json_) that *dequantize* may read. Only those who can read all of them can read the
checkpoint. In a mount, _PATH_ leaves the source only by links that the source holds, or as an id in
the mounting user's cache. A mount that other users can see reads only a cache inside its source.

The limits are 16 MiB and 4096 steps in a file; 1024 bytes and 16 stars in a pattern; 16 conversions
of a tensor; and 1,048,576 scales in a row. Files nest 8 deep, and each checkpoint is parsed once. All
of them together may have 2048 *add* steps; 100,000,000 for the steps times the tensors; 1 GiB of
memory for describing tensors; and 300,000,000 bytes read in matching, where the first 512 for each
step and tensor are free.

# PACKED FILES

A file _X.packed_ stands for the safetensors file _X_ where that does not exist. It holds all the
bytes of _X_, cut into blocks of 65,536, of which the last may be shorter. Numbers are unsigned and
little-endian. *weightfsctl pack* writes version 2. Later releases read versions 1 and 2 as they are
specified here.

The file starts with a head:

*0*
	_WFSPACKD_.

*8*, *16*, *24*
	Numbers of 8 bytes: the version; the size of _X_; and that size with every bit flipped. The head
	of version 1 ends after these, and its _salt_ is 0.

*32*
	8 bytes of flags, all zero. A reader refuses a file with a flag that it does not know.

*40*
	The digest of _X_, in 32 bytes. Its first 8 bytes, as a number, are the _salt_.

*72*
	The CRC-32 of all before it, as gzip computes it, in 8 bytes.

The digest is the SHA-256 of the size of _X_, in 8 bytes, followed by the tag of each block's bytes
of _X_. A tag is the 8 bytes of UMAC-64 (RFC 4418), with a key of 16 zero bytes and a nonce of 8 zero bytes. So
the digest depends on _X_ alone, and tells files apart unless someone has made them to collide. A
reader need not compute it.

After the head come numbers of 8 bytes: the offset of each block, and the file's own length. The
blocks follow in order, with no gaps. Each has this head of 32 bytes:

*0*, *8*
	Two sums of 8 bytes, over the block from byte 16 to its end, taken as words of 4 bytes. The first
	is the sum of the words, plus the block's number, counted from 1, plus the _salt_, modulo 2^64.
	The second is the sum of each word times its position, counted from 1.

*16*, *17*, *18*
	_width_, the bytes in an element: 1, 2 or 4; _spare_, from 0 to 4; and _lead_, less than _width_.
	If all are 0, the block is stored, and its bytes follow the head as they are.

*19* to *23*
	Zeros.

*24* to *31*
	The top byte that each of the codes 0 to 6 stands for, and a zero.

The block's bytes of _X_ are _lead_ bytes, then _N_ elements, then a rest. _N_ is the largest multiple
of 32 that fits. Each element is rotated left by one bit, and the head is followed by:

. For each byte of those elements but the top one, lowest first, an array of _N_ bytes.
. 3 + _spare_ planes of _N_ bits, in which element _i_ has bit _i_ mod 8 of byte _i_ / 8. The first
  three are its code, lowest bit first.
. The _lead_ bytes, and the rest.
. One escape byte for each element whose code is 7, in order.
. Zeros up to a multiple of 8 bytes. A stored block ends so too.

An element's top byte is the one that its code stands for, or its escape byte, ORed with the _spare_
planes as the lowest bits, lowest first. Rotating the element right by one bit then restores it.

No block is longer than 65,568 bytes. One whose sums, head or length are wrong is an error.

# IOCTLS

_<weightfs/ioctl.h>_ declares the requests and documents every field; libweightfs (*pkg-config
weightfs*) wraps them. Zero a struct before filling it. A failure returns -1 with errno, and leaves
a message in _header.message_. A request on a checkpoint carries the version that *WFS_IOC_INFO*
gave. A tensor or a checkpoint here is its file or directory under _tensors_.

*WFS_IOC_INFO* (tensor, checkpoint)
	The ABI version; a tensor's dtype, shape and size; a checkpoint's version and layout size.

*WFS_IOC_GPU_COPY* (tensor, checkpoint)
	Copies up to 256 ranges of tensors, or of the whole layout, into GPU memory that the caller
	names by CUDA IPC handles.

*WFS_IOC_ATTACH* (checkpoint)
	Makes it resident on a device, and gives a token and the path of a socket. Within 5 seconds the
	socket trades the token, once, for the copy's descriptor. That connection is the lease.

*WFS_IOC_EVICT* (checkpoint)
	Drops the resident copies that nobody holds.

*WFS_IOC_EVICT_NAME* (a directory of a view)
	The same by a relative name, for a checkpoint that is gone or damaged.

*WFS_IOC_EXTENT* (any regular file)
	The source file, and the place in it, that stores the bytes at an offset. With
	*WFS_IOC_EXTENT_PACKED*, also a packed file and the place in its original.

*WFS_IOC_STATS* (any file)
	Counters, memory in use, and headroom.

*WFS_IOC_DESCRIBE* (checkpoint; for status and location, any file)
	Reads a document a page at a time: the status, the meta document, the list of tensors, the
	source's path, or where a file's checkpoint lies.

# ERRORS

*EINVAL*
	A bad range, an unknown flag, a reserved field that is not zero, too small a struct, or a file
	that the request does not apply to.

*E2BIG*
	A larger struct whose tail is not zero.

*ESTALE*
	The version is not the checkpoint's, or its source has changed. Open it again.

*EACCES*
	The caller is neither the mounting user nor root, and may not make this request.

*ENODEV*
	There is no CUDA driver, or no such GPU.

*ENOTSUP*
	The daemon cannot open a handle. The library then copies in the caller's process.

*ENOMEM*
	The copy does not fit. The message gives the bytes needed, the headroom and the holders.

*EBUSY*
	A process holds the copy.

*EINTR*
	A signal arrived. Send the same struct again to go on.

# SEE ALSO

*weightfs*(1), *weightfsctl*(1), *getfattr*(1), *ioctl*(2)
