"""Makes Triton's interpreter check addresses and round as a GPU does. This patches private names."""

import numpy as np
import torch
import triton.language as tl
from torch.utils._pytree import tree_leaves
from triton.runtime import interpreter

_spans = []


def _wrap(owner, name, replacement):
    original = getattr(owner, name)
    setattr(owner, name, lambda *args, **kwargs: replacement(original, *args, **kwargs))


def _record_spans(original, executor, args, kwargs):
    tensors = [t for t in tree_leaves((args, kwargs)) if torch.is_tensor(t) and t.numel()]
    _spans[:] = [(t.data_ptr(), t[(-1,) * t.ndim].data_ptr()) for t in tensors]
    return original(executor, args, kwargs)


def _bounds_checked(pointer_at, mask_at):
    def access(original, *args, **kwargs):
        pointers = args[pointer_at].data
        used = pointers[np.broadcast_to(args[mask_at].data, pointers.shape).astype(bool)]
        if not np.any([(first <= used) & (used <= last) for first, last in _spans], axis=0).all():
            raise IndexError("a kernel went out of bounds")
        return original(*args, **kwargs)

    return access


def _allow_runtime_ranges(original, tensor, scope):
    original(tensor, scope)
    scope.set_attr(tensor, "__index__", lambda x: int(x.handle.data.item()))


def _round_to_bfloat16(original, values, source, target, mode):
    if (source, target) == (tl.float32, tl.bfloat16):
        return torch.tensor(values).bfloat16().view(torch.uint16).numpy()
    return original(values, source, target, mode)


def harden():
    _wrap(interpreter.GridExecutor, "_init_args_hst", _record_spans)
    _wrap(interpreter.InterpreterBuilder, "create_masked_load", _bounds_checked(1, 2))
    _wrap(interpreter.InterpreterBuilder, "create_masked_store", _bounds_checked(1, 3))
    _wrap(interpreter.InterpreterBuilder, "create_atomic_rmw", _bounds_checked(2, 4))
    _wrap(interpreter, "_patch_lang_tensor", _allow_runtime_ranges)
    _wrap(interpreter, "_convert_float", _round_to_bfloat16)
