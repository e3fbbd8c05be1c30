"""What plugs into transformers, diffusers, vLLM and SGLang."""
