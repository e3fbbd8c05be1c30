# These link only with clang's libFuzzer; `run` builds them in a directory of their own.
shared = static_library('fuzz', 'fuzz.c', build_by_default: false, dependencies: [includes, jansson])
fuzzing = declare_dependency(link_whole: shared, link_args: '-fsanitize=fuzzer', dependencies: jansson)

foreach target, file : {
  'derived': 'edit.gguf.derive.json',
  'distributed': '.metadata',
  'export': 'model.pt2',
  'gguf': 'model.gguf',
  'index': 'model.safetensors.index.json',
  'numpy': 'model.npz',
  'ollama': 'manifests/host/library/model/latest',
  'onnx': 'model.onnx',
  'packed': 'model.safetensors.packed',
  'pickle': 'model.pt',
  'safetensors': 'model.safetensors',
  'tar': 'model.pth',
  'torch': 'model.pt',
}
  executable(
    'fuzz-' + target,
    'checkpoint.c',
    build_by_default: false,
    c_args: '-DFUZZ_FILE="@0@"'.format(file),
    dependencies: [internals, fuzzing],
  )
endforeach

executable('fuzz-block', 'block.c', build_by_default: false, dependencies: [internals, fuzzing])
executable('fuzz-request', 'request.c', build_by_default: false, dependencies: [internals, fuzzing])
executable('fuzz-socket', 'socket.c', build_by_default: false, dependencies: [internals, fuzzing])
executable('fuzz-ioctl', 'ioctl.c', build_by_default: false, dependencies: [fs, internals, fuzzing])
