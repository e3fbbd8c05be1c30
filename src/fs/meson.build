fuse = dependency('fuse3', version: '>=3.10')
fuse_interface = fuse.version().version_compare('>=3.12') ? '312' : '35'
fs_dependencies = [fuse, declare_dependency(compile_args: '-DFUSE_USE_VERSION=' + fuse_interface)]

fs_library = static_library(
  'fs',
  'ioctl/describe.c',
  'ioctl/device.c',
  'ioctl/dispatch.c',
  'ioctl/document.c',
  'ioctl/status.c',
  'kernel/buffer.c',
  'kernel/channel.c',
  'kernel/fetchers.c',
  'kernel/operations.c',
  'kernel/passthrough.c',
  'kernel/request.c',
  'kernel/session.c',
  'kernel/watchdog.c',
  'mount.c',
  'options.c',
  'paths.c',
  'tree/ahead.c',
  'tree/announce.c',
  'tree/attributes.c',
  'tree/backing.c',
  'tree/directory.c',
  'tree/folder.c',
  'tree/handle.c',
  'tree/node.c',
  'tree/parsed.c',
  'tree/preload.c',
  'tree/top.c',
  'views/aligned.c',
  'views/converted.c',
  'views/meta.c',
  'views/npy.c',
  'views/tensors.c',
  'views/view.c',
  dependencies: [library_dependencies, fs_dependencies],
  kwargs: internal,
)
fs = declare_dependency(link_with: fs_library, dependencies: fs_dependencies)

executable('weightfs', 'main.c', dependencies: [fs, private_interface], kwargs: program)
