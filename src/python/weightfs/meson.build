# The package is put together in the build directory too, so that
# PYTHONPATH=BUILD/src/python imports it without installing.
package_files = [
  '__init__.py',
  '_attach.py',
  '_changes.py',
  '_checkpoint.py',
  '_dtypes.py',
  '_frameworks.py',
  '_group.py',
  '_hooks.py',
  '_keys.py',
  '_loading.py',
  '_model_path.py',
  '_native.pyi',
  '_pickling.py',
  '_plan.py',
  '_plugins.py',
  '_pretrained.py',
  '_progress.py',
  '_publishing.py',
  '_redirection.py',
  '_serving.py',
  '_sglang.py',
  '_sharing.py',
  '_supply.py',
  '_vllm.py',
  '_vllm_sharing.py',
  '_waiting.py',
  'py.typed',
]
foreach file : package_files
  import('fs').copyfile(file)
endforeach
python.install_sources(package_files, subdir: 'weightfs')

package_directory = python.get_install_dir(subdir: 'weightfs')
to_library = run_command(relative_path, prefix / package_directory, prefix / library_directory, check: true)
# Not python.extension_module, which knows the stable ABI only from meson 1.3 on.
shared_module(
  '_native',
  native_sources,
  c_args: '-DPy_LIMITED_API=0x030a0000',
  dependencies: [public_interface, python_headers, threads],
  gnu_symbol_visibility: 'hidden',
  implicit_include_directories: false,
  install: true,
  install_dir: package_directory,
  install_rpath: is_system_prefix ? '' : '$ORIGIN' / to_library.stdout().strip(),
  install_tag: 'python-runtime',
  name_prefix: '',
  name_suffix: 'abi3.so',
)
