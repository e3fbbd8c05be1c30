nvcc_paths = ['nvcc', '/usr/local/cuda/bin/nvcc']
if get_option('wheel')
  # The one among the build's requirements comes first.
  from_pip = run_command(
    wheel_python,
    '-c',
    '''from importlib.metadata import distribution
print(distribution("nvidia-cuda-nvcc").locate_file("nvidia/cu13/bin/nvcc"))''',
    check: false,
  )
  nvcc_paths = (from_pip.returncode() == 0 ? [from_pip.stdout().strip()] : []) + nvcc_paths
endif
nvcc = find_program(nvcc_paths, required: get_option('cuda'))
with_cuda = nvcc.found()
if with_cuda
  cuda_include = import('fs').parent(import('fs').parent(nvcc.full_path())) / 'include'
  cuda_arguments = []
  if cuda_include != '/usr/include' and import('fs').exists(cuda_include / 'cuda.h')
    cuda_arguments = ['-isystem', cuda_include]
  endif
  with_cuda = cc.has_header('cuda.h', args: cuda_arguments, required: get_option('cuda'))
endif

if with_cuda
  cuda_headers = declare_dependency(compile_args: cuda_arguments)
  cuda_sources = files(
    'backend.c',
    'driver/device.c',
    'driver/driver.c',
    'driver/module_version.c',
    'driver/side.c',
    'gpu.c',
    'stream_order.c',
    'unpack/plan.c',
    'unpack/unpack.c',
    'upload/mapped.c',
    'upload/mapper.c',
    'upload/pins.c',
    'upload/queue.c',
    'upload/ring.c',
    'upload/staged.c',
    'upload/state.c',
    'upload/upload.c',
  )
  foreach folder, kernel : {'upload': 'copy_kernel', 'unpack': 'unpack_kernel'}
    # Machine code for Ampere and Hopper; the driver compiles the PTX for any other GPU.
    image = custom_target(
      input: folder / kernel + '.cu',
      output: kernel + '.fatbin',
      depend_files: [folder / kernel + '.h', '../../decode/packed/packed_block.h'],
      command: [
        nvcc,
        '-fatbin',
        '-I' + meson.project_source_root() / 'src',
        '-gencode=arch=compute_75,code=compute_75',
        '-gencode=arch=compute_80,code=sm_80',
        '-gencode=arch=compute_90,code=sm_90',
        get_option('werror') ? ['-Werror=all-warnings'] : [],
        '-o',
        '@OUTPUT@',
        '@INPUT@',
      ],
    )
    cuda_sources += custom_target(
      input: image,
      output: kernel + '_image.c',
      command: [find_program('driver/embed'), 'wfs_' + kernel + '_image', '@INPUT@'],
      capture: true,
    )
  endforeach
else
  cuda_headers = declare_dependency()
  cuda_sources = files('absent.c')
endif
