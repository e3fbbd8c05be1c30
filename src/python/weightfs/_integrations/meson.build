modules = [
  '__init__.py',
  'after_import.py',
  'fit.py',
  'head_start.py',
  'hooks.py',
  'model_path.py',
  'plugins.py',
  'pretrained.py',
  'redirection.py',
  'remote_model.py',
  'remote_serving.py',
  'remote_tensor.py',
  'serving.py',
  'sglang.py',
  'sharing.py',
  'supply.py',
  'views.py',
  'vllm.py',
  'vllm_sharing.py',
]
foreach file : modules
  import('fs').copyfile(file)
endforeach
python.install_sources(modules, subdir: 'weightfs/_integrations')
