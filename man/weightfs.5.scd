weightfs(5)

# NAME

weightfs - the tree of a weightfs mount, the formats of derived and packed files, and the ioctls

# THE TREE

_tensors/DIR/CHECKPOINT/NAME_
	The tensor's bytes in its own dtype, row-major and little-endian. Since it is a file of its own,
	a mapping of it starts on a page boundary.

_npy/DIR/CHECKPOINT/NAME.npy_
	Its values as NumPy can read them, with the data at byte 4096.

_aligned/DIR/..._
	The source again, with safetensors files realigned, pickles also as safetensors, and derived and
	packed files as the files that they stand for.

_meta/DIR/CHECKPOINT.json_
	What the checkpoint holds, or why it cannot be read.

_DIR_ is the path below the source, and is empty at the top. Links appear as their targets. Cycles,
the mountpoint and a Hugging Face cache's _blobs_ are left out.

_CHECKPOINT_ is the file's name. Shards form one checkpoint, which is named without _-00001-of-00004_
or _.index.json_, and a derived one is named without _.derive.json_. A distributed checkpoint has its
directory's name. Where such a name meets a real one, it ends in _~HASH_, with 16 hex digits.

_NAME_ is the tensor's name, with %XX in place of %, /, control characters, bytes that are not UTF-8,
and a leading . or -. The empty name is %. A name of more than 251 bytes is cut between characters and
ends in _~HASH_.

Names and inode numbers are the same from one mount to the next. Times, owners and modes follow the
source, so a copy made with *cp -r* can be edited. The mount itself answers every change with EROFS.
Files can be mapped, shared or private.

A checkpoint that cannot be read is still listed, but never with only some of its tensors. Opening its
directory fails with EIO, the cause is in _meta_ and is logged once, and the rest of the mount works.

# EXTENDED ATTRIBUTES

A file under _tensors_ has these:

*user.weightfs.name*
	The tensor's exact name.

*user.weightfs.dtype*
	Its dtype as safetensors spells it (BF16), or C128, or ggml's name (Q4_K).

*user.weightfs.shape*
	Its shape, as in [4096,128].

*user.weightfs.source*, *user.weightfs.source_offset*
	The absolute path or the URL of the file that holds it, and its offset there. The offset is absent
	unless the bytes are stored exactly as they are served.

A checkpoint's directory has *user.weightfs.format* if it can be read, and otherwise
*user.weightfs.error*, which says why not.

# META

A document under _meta_ has these members:

*format*
	One of safetensors, gguf, pytorch, pytorch-distributed, onnx, numpy and derived, or null if the
	checkpoint cannot be read.

*version*
	16 hex digits that change when the files do.

*files*
	Absolute paths: the shards in order, the files that only hold their data, and then the index.

*metadata*
	The checkpoint's own metadata. Where shards disagree, it has the first one's value.

*warnings*
	Messages about what is odd but served, and about tensor data that is left out.

*error*
	Why the checkpoint cannot be read, or null.

*tensors*
	An object for each tensor, in the order of their data.

Each tensor has *index*, *name*, *file* (its _NAME_), *dtype*, *shape*, *size* in bytes, *source*,
*source_offset* (null where the attribute is absent) and *layout_offset*. In *name*, bytes that are not
UTF-8 become U+FFFD. A tensor also has *part_of* if it is one of several that a quantised, sparse,
nested, masked, subclass or sharded tensor is stored as.

*layout_offset* is the tensor's place in the layout, which is a copy of the whole checkpoint in one
block of memory. Take it from here or from the library, and never compute it.

# DERIVED CHECKPOINTS

A file _X.derive.json_ is an edit. It stands for the checkpoint _X_, in a mount or outside. If _X_ ends in _.safetensors_,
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
	The bits are those of torch 2.16 on x86-64, except perhaps those of a NaN. Older versions of torch
	give NaN where F8_E4M3 saturates. A value that overflows is read as torch would give it, but
	*weightfsctl export* refuses it.

*{"average":* [_PATH_, ...]*, "weights":* [_NUMBER_, ...]*}*
	Adds the weighted sum of up to 256 checkpoints, as *add* would add one. Without *weights*, each
	of _N_ has 1/_N_. Weights may be negative, and need not add up to 1. The checkpoints must have the
	same names and shapes, and none may be quantised. Each tensor gets its type from the first
	checkpoint, as does the metadata. Floats are multiplied by their weights and added in the order
	of the list, all in float32, or in float64 for F64, and the sum is rounded once. Other tensors,
	such as integers, must be equal, and are compared when the edit is opened.

*{"merge":* _PATH_*, "scale":* _NUMBER_*}*
	Merges a LoRA that peft has saved, as its *merge_and_unload* does: see *ADAPTERS*. _PATH_ is as
	for *add*, but a directory stands for its _adapter_model_ file. *scale* multiplies the LoRA's own
	scaling, and is 1 if it is left out. A quantised layer needs *dequantize* first.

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

The *version* in _meta_ changes with this file, with any file that is added, averaged or merged, and
with a _config.json_ or one of its siblings (_quantize_config.json_, _quantization_config.json_,
_quant_config.json_, _hf_quant_config.json_) that tells those steps or *dequantize* what is quantised. Only those who can read all of them can read the
checkpoint. In a mount, _PATH_ leaves the source only by links that the source holds, or as an id in
the mounting user's cache. A mount with *allow_other* or *allow_root* reads only a cache inside its source.

A file may have 16 MiB and 4096 steps, and a pattern 1024 bytes and 16 stars. A tensor may be converted
16 times and be made from 1024 others, and a row may have 1,048,576 scales. Edits and differences may nest 8 deep, and
each checkpoint in them is parsed once. An edit and those nested in it may together name 2048 paths.
The number of steps times the number of tensors may reach 100,000,000, and the steps of regular
expressions and each 16 bytes that are compared count towards that. They may use 1 GiB of memory to describe
tensors. Matching patterns may read 300,000,000 bytes, beyond the first 512 for each step and tensor.

# ADAPTERS

For each module with a LoRA, *merge* adds _scaling_ times the product of _lora_B_ and _lora_A_ to the
tensor _MODULE.weight_. That may be a linear layer, an embedding, or a convolution without groups, of
floats of up to 32 bits. Each element of the product is summed in float32, from 0 and in the order
of the rank. It is then multiplied by the scaling, added to the weight, and rounded to the weight's
type. For an embedding it is also rounded before it is added, as in peft.

In *merge* and *average* no product is fused with a sum, and every NaN becomes the same one. So a tensor
has the same bytes on every processor and device, whichever part of it is read.

The adapter's whole tensors, such as trained biases, embeddings with more tokens and the
*modules_to_save*, take the place and the type of the base's, whatever *scale* is. A saved module or
a head that the base lacks is added. Any other tensor of the adapter is an error, as is a change to
an embedding or a head whose result would depend on their being tied.

These settings of _adapter_config.json_ are understood:

*r*, *lora_alpha*, *rank_pattern*, *alpha_pattern*, *use_rslora*
	Give the scaling. A rank must be the one that the tensors have. The rank times the length of a
	row of weights may reach 16,777,216.

*target_modules*, *exclude_modules*, *layers_to_transform*, *layers_pattern*
	Must choose each module that has a LoRA.

*fan_in_fan_out*
	Says that all the linear layers are stored transposed.

*lora_bias*
	The bias of _lora_B_, times the scaling, is added to _MODULE.bias_.

*peft_type*, *init_lora_weights*
	The type must be LORA. The start must be true, false, gaussian, eva, orthogonal, mica or nora,
	since the others change the base's weights.

*bias*, *modules_to_save*, *ensure_weight_tying*, *task_type*
	Say which whole tensors there are, and whether a head is tied.

These have no effect on the result: *auto_mapping*, *base_model_name_or_path*, *revision*, *peft_version*,
*inference_mode*, *lora_dropout*, *runtime_config*, *megatron_core*, *qalora_group_size*, *eva_config*,
*corda_config*, *astra_config*, *loftq_config* and *lora_ga_config*. Any other setting, such as *use_dora*,
is an error unless it is null, false or empty.

Regular expressions are matched by PCRE2. It would read *{,*, *[:*, *\\v* and *\\Z* otherwise than Python
does, so each of those is an error. A name that is matched may have 1024 bytes.

# PACKED FILES

A file _X.packed_ stands for the safetensors file _X_ where that does not exist, or where the packed
file itself is named. In _meta_, *files* and *source* have its true path. It holds all the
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
	8 bytes of flags. The lowest bit marks a difference, which is specified below. A reader refuses a file with a flag that it does not know.

*40*
	The digest of _X_, in 32 bytes. Its first 8 bytes, as a number, are the _salt_.

*72*
	The CRC-32 of all before it, as gzip computes it, in 8 bytes.

The digest is the SHA-256 of the size of _X_, in 8 bytes, followed by the tag of each block's bytes
of _X_. A tag is the 64-bit XXH3 of xxHash 0.8, with its default secret and no seed, as a number of 8 bytes. So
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

# DIFFERENCES

A difference is a packed file of version 2 that needs another checkpoint, its base. The file
_weightfs-base.txt_ in the same directory holds one line, with the base's _PATH_. That is taken as
in an edit's *add*, with the same limits on where it may lead. It may be a checkpoint of any format,
an edit, or another difference. Every packed checkpoint in that directory counts this file and the
base's among its own, so they share in its *version* and in who may read it. _aligned_ leaves the file out.

_X_ is cut into segments: its first 8 bytes with its header, each tensor that is not empty, and each
run of bytes that is neither. Each segment is cut into blocks of 65,536, of which the last may be
shorter, and the blocks are numbered through the whole file. Between the head and the offsets of the
blocks come these numbers of 8 bytes:

. The count of segments.
. The size of each, in order, plus 2^63 if it uses the base. Such a segment is a tensor, and the base
  must have one of the same name, type and size.
. The CRC-32 of the numbers above. That times 2^32 is added to the _salt_.

A block is either as in any packed file or, in a segment that uses the base, a block of changes. That
stands for the bytes at the same place in the base's tensor, with some replaced. Its head has the same
two sums, and then:

*16*, *17*
	128; and _width_, the bytes in an element: 1, 2, 4 or 8.

*18*, *19*
	Zeros.

*20*
	The length of the changes, in 4 bytes. It is 0 for a block that is the same as the base's.

*24*
	The tag, as in the digest, of the base's bytes. A reader must verify it whenever it uses them.

The changes follow, and then zeros up to a multiple of 8 bytes. Each starts with a byte that counts
the elements that stay as they are, from the start of the block or the end of the last change. If
that is 255, the next change follows at once. Otherwise the _width_ bytes of one new element do.

So the base is known by the content that is used, and by nothing else. It may be moved, sharded anew,
converted or packed.

# IOCTLS

_<weightfs/ioctl.h>_ declares the requests, documents every field, and needs no library. Most programs
should call libweightfs instead, which resumes after signals, and copies in the calling process, into any
kind of GPU memory. Below, a tensor is a file under _tensors_, and a checkpoint is the
directory that holds it.

*WFS_IOC_INFO* (on a tensor or a checkpoint)
	Gives the daemon's *features*, a tensor's dtype, shape and size, and a checkpoint's version and
	layout size.

*WFS_IOC_GPU_COPY* (on a tensor or a checkpoint)
	Copies up to 256 pieces into up to 64 of the caller's GPU allocations, which it names by CUDA IPC
	handles. Memory from cudaMallocAsync or PyTorch's expandable segments has no such handle. In a
	mount of a URL, the files that hold the pieces are first fetched whole.

*WFS_IOC_ATTACH* (on a checkpoint)
	Makes it resident on a device, and gives a token for a lease.

*WFS_IOC_EVICT* (on a checkpoint, or with *WFS_IOC_EVICT_ALL* on anything)
	Drops the resident copies that nobody holds.

*WFS_IOC_EVICT_NAME* (on a directory of a view)
	Does the same by a relative name, for a checkpoint that is gone or damaged.

*WFS_IOC_EXTENT* (on any regular file)
	Gives the run of bytes around an offset, and the source file, version and place that store it. With
	*WFS_IOC_EXTENT_PACKED*, it also gives a packed file and the place in its original. In a mount
	of a URL it names no source.

*WFS_IOC_STATS* (on anything)
	Gives the counters, the memory in use and the headroom.

*WFS_IOC_DESCRIBE* (on a checkpoint; for the status and a location, on anything)
	Reads a document a page at a time: the status, the _meta_ document, the list of tensors, the
	warnings about data that is left out, the source's path, or where a file's checkpoint lies.

FUSE passes one flat buffer of under 16 KiB, follows no pointer and passes no descriptor. These rules
hold for every request:

- Zero the struct first. Unknown flags, and reserved fields that are not zero, are refused.
- Structs grow only at the end. The daemon accepts any size from the first release's up, if the part
  that it does not know is zero. *abi* stays 1, so look at *features* before you use something newer.
- A request on a checkpoint names, in *header.version*, the version that *WFS_IOC_INFO* gave.
- A GPU is named by its UUID, since each process may number the GPUs differently.
- A failure returns -1 with errno, and leaves a message in *header.message*.

In *features*, *WFS_FEATURE_OMISSIONS* means that the daemon knows *WFS_DESCRIBE_OMISSIONS*,
*WFS_FEATURE_EXTENTS* that it knows *WFS_IOC_EXTENT*, and *WFS_FEATURE_PUBLISHING* that it keeps the
copies that its user publishes. *WFS_FEATURE_PLAIN_COPIES* means that the mount has no options for
copying, so a client that can read the source may as well copy by itself.

## Copying a checkpoint to a GPU

```
int fd = open("mnt/tensors/model.safetensors", O_RDONLY | O_DIRECTORY);
struct wfs_ioc_info info = {0};
ioctl(fd, WFS_IOC_INFO, &info);

CUdeviceptr memory;
cuMemAlloc(&memory, (info.size + 0x1fffff) & ~0x1fffffull); /* whole 2 MiB pages share faster */

struct wfs_ioc_gpu_copy copy = {
    .header.version = info.header.version,
    .device.type = WFS_DEVICE_CUDA,
    .buffer_count = 1,
    .piece_count = 1,
    .pieces[0] = {.tensor = WFS_COPY_THIS, .length = info.size},
};
cuDeviceGetUuid((CUuuid *)copy.device.uuid, device);
cuIpcGetMemHandle((CUipcMemHandle *)copy.buffers[0].handle, memory);
int result;
while ((result = ioctl(fd, WFS_IOC_GPU_COPY, &copy)) < 0 && errno == EINTR)
    ;
```

Each tensor then lies at its *layout_offset* in the memory, with zeros between them. A piece may instead
be any byte range of the layout, or of one tensor by its index. Its *to* counts from the start of the
allocation, and is checked against the allocation's real bounds.

Allocate in multiples of 2 MiB, because the driver is slower to share any other size, by about 8 ms for
each GB. Finish your own work on the memory first. The daemon replies only when nothing is in flight
and the handles are closed. After a failure the pieces hold unspecified bytes, and nothing else was
written.

## Attaching a resident copy

. Send *WFS_IOC_ATTACH*. It returns once the copy is resident, with a *token*, the path of a *socket*
  and the *size* to map. If the call is interrupted, the load goes on.
. Within 5 seconds, connect to the socket (AF_UNIX, SOCK_SEQPACKET) as the same user, and send the
  token as one packet. A token works once.
. Receive a *struct wfs_lease_reply*, with a descriptor in SCM_RIGHTS. The error ENOKEY means that the
  token has expired or the copy was evicted, so start again.
. Map the descriptor with *cuMemImportFromShareableHandle* and *cuMemMap*, or for *WFS_DEVICE_CPU* with
  *mmap*(2) and MAP_PRIVATE.
. Keep the connection open, since it is the lease.

# ERRORS

*EINVAL*
	A range, a flag, a reserved field or the struct's size is wrong, or the request does not apply to
	this kind of file.

*E2BIG*
	The struct sets fields that this release does not know.

*ENOTTY*
	This release has no such request, or the file is not in a weightfs mount.

*ESTALE*
	The version is not the checkpoint's, or its source has changed. Open the path again.

*EIO*
	The source failed or changed during the copy, or CUDA or the GPU's worker failed.

*EACCES*
	Only the mounting user and root may make this request. See *gpu_other* in *weightfs*(1).

*ENODEV*
	There is no NVIDIA driver or no such GPU, or weightfs was built without CUDA.

*ENOTSUP*
	The daemon cannot open a buffer's handle, the GPU is in exclusive use, or its driver lacks a call.

*ENOMEM*
	The copy does not fit. The message gives the bytes needed, the headroom and the holders.

*EBUSY*
	A process holds the copy that was to be evicted.

*EINTR*
	A signal arrived or *slice_ms* passed, and *done* gives the progress. Send the same struct again.

*EMFILE*
	The daemon has no descriptor left, even without its idle copies.

*ESHUTDOWN*
	The daemon is ending.

# SEE ALSO

*weightfs*(1), *weightfsctl*(1), *getfattr*(1), *ioctl*(2)
