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
  # Machine code for Ampere and Hopper; the driver compiles the PTX for any other GPU.
  kernel_image = custom_target(
    input: 'copy_kernel.cu',
    output: 'copy_kernel.fatbin',
    depend_files: 'copy_kernel.h',
    command: [
      nvcc,
      '-fatbin',
      '-gencode=arch=compute_75,code=compute_75',
      '-gencode=arch=compute_80,code=sm_80',
      '-gencode=arch=compute_90,code=sm_90',
      get_option('werror') ? ['-Werror=all-warnings'] : [],
      '-o',
      '@OUTPUT@',
      '@INPUT@',
    ],
  )
  kernel_source = custom_target(
    input: kernel_image,
    output: 'kernel_image.c',
    command: [find_program('embed'), 'wfs_copy_kernel_image', '@INPUT@'],
    capture: true,
  )
  cuda_sources = files(
    'backend.c',
    'driver.c',
    'gpu.c',
    'mapped.c',
    'mapper.c',
    'pins.c',
    'pump.c',
    'queue.c',
    'ring.c',
    'staged.c',
    'turn.c',
  )
  cuda_sources += kernel_source
else
  cuda_headers = declare_dependency()
  cuda_sources = files('absent.c')
endif
