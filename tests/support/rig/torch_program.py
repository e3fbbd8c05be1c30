"""A PyTorch program that knows nothing of weightfs, and runs the code on each line of its stdin.

It stays for many tests, since its imports take longer than they do.
"""

import ast
import gc
import hashlib
import json
import os
import sys
import traceback

import torch

GPU = "cuda:0"


def digest(*tensors):
    found = hashlib.sha256()
    for tensor in tensors:
        found.update(repr((tensor.dtype, tensor.shape, tensor.stride(), tensor.device)).encode())
        found.update(tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy())
    return found.hexdigest()


def inside(tensor):
    if not hasattr(tensor, "__tensor_flatten__"):
        return [tensor]
    return [t for name in tensor.__tensor_flatten__()[0] for t in inside(getattr(tensor, name))]


def shared(weights):
    """The part of their bytes that torch would copy at a write."""
    weights = weights.parameters() if isinstance(weights, torch.nn.Module) else weights
    tensors = [tensor for weight in weights for tensor in inside(weight)]
    lazy = sum(tensor.nbytes for tensor in tensors if torch._C._is_cow_tensor(tensor))
    return round(lazy / sum(tensor.nbytes for tensor in tensors), 3)


def language_model(path, **arguments):
    import transformers

    transformers.logging.disable_progress_bar()
    return transformers.AutoModelForCausalLM.from_pretrained(path, **arguments)


def logits(model):
    with torch.no_grad():
        return digest(model(torch.tensor([[1, 5, 9, 100, 7]]).to(model.device)).logits)


def evaluate(code, names):
    """The value of its last statement, if that has one."""
    body = ast.parse(code).body
    last = body.pop().value if isinstance(body[-1], ast.Expr) else ast.Constant(None)
    exec(compile(ast.Module(body, []), "<test>", "exec"), names)
    return eval(compile(ast.fix_missing_locations(ast.Expression(last)), "<test>", "eval"), names)


def main(names):
    for line in sys.stdin:
        request = json.loads(line)
        if request["code"] is None:
            names.clear()
            names.update(globals())
            gc.collect()
            gc.freeze()  # or each collection would go through all that has been imported
            torch.cuda.empty_cache()
            answer = {"value": None}
        else:
            os.environ["XDG_RUNTIME_DIR"] = request["runtime"]
            names.update(request["names"])
            try:
                answer = {"value": evaluate(request["code"], names)}
            except Exception:
                answer = {"error": traceback.format_exc()}
        print(json.dumps(answer), flush=True)


if __name__ == "__main__":
    if "WFS_FAKE_MACHINE" in os.environ:
        from rig import fake_kernels  # noqa: F401
    # What a test leaves here lasts until the end, as a script's variables do.
    variables = dict(globals())
    main(variables)
