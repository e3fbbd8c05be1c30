# The package is put together in the build directory too, so that
# PYTHONPATH=BUILD/src/python imports it without installing.
package_files = ['__init__.py', '_native.pyi', 'py.typed']
foreach file : package_files
  import('fs').copyfile(file)
endforeach
python.install_sources(package_files, subdir: 'weightfs')
subdir('_load')
subdir('_share')
subdir('_cow')
subdir('_integrations')
subdir('_unedited')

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
