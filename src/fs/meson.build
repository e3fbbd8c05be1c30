fuse = dependency('fuse3', version: '>=3.14')
fs_dependencies = [backend, format, fuse, declare_dependency(compile_args: '-DFUSE_USE_VERSION=312')]

fs_library = static_library(
  'fs',
  'attributes.c',
  'background.c',
  'backing.c',
  'buffer.c',
  'channel.c',
  'document.c',
  'folder.c',
  'handle.c',
  'intern.c',
  'ioctl.c',
  'ioctl_describe.c',
  'ioctl_device.c',
  'mount.c',
  'node.c',
  'operations.c',
  'options.c',
  'passthrough.c',
  'paths.c',
  'preload.c',
  'request.c',
  'session.c',
  'slot.c',
  'status.c',
  'top.c',
  'twins.c',
  'view.c',
  'view_aligned.c',
  'view_meta.c',
  'view_npy.c',
  'view_tensors.c',
  'watchdog.c',
  dependencies: fs_dependencies,
  implicit_include_directories: false,
)
fs = declare_dependency(link_with: fs_library, dependencies: fs_dependencies)

weightfs = executable(
  'weightfs',
  'main.c',
  dependencies: fs,
  implicit_include_directories: false,
  install: true,
)
