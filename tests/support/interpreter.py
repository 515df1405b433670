"""Triton's interpreter, without the work whose result it never uses."""

from dataclasses import replace

import torch
import triton.language as tl
from triton.language.semantic import TritonSemantic
from triton.runtime import interpreter


def speed_up():
    """For a process that only interprets, since triton.language stays patched."""
    _patch_the_language_once()
    _make_each_type_once()
    _wrap_each_shape_once()
    _broadcast_only_what_differs()
    # It would test each integer operation for overflow, and drop the result outside debug mode.
    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=builder.options.debug)


def convert_fp8_exactly():
    """Its own conversion loses the carry when a value rounds up to the next power of two."""
    convert = interpreter._convert_float

    def exact(values, source, result, rounding):
        if result == tl.float8e4nv and source == tl.float32:
            return torch.tensor(values).clamp(-448, 448).to(torch.float8_e4m3fn).view(torch.uint8).numpy()
        if source == tl.float8e4nv and result == tl.float16:
            return torch.tensor(values).view(torch.float8_e4m3fn).half().numpy()
        return convert(values, source, result, rounding)

    interpreter._convert_float = exact


def _patch_the_language_once():
    """It would patch all of triton.language again at each call of a function."""
    patch_language = interpreter._patch_lang
    modules = set()

    def patch_for_a_new_module(function):
        if function.__module__ not in modules:
            modules.add(function.__module__)
            patch_language(function)
        return interpreter._LangPatchScope()  # with nothing to restore

    interpreter._patch_lang = patch_for_a_new_module


def _make_each_type_once():
    """It would fill a table of numpy's types, and check a block's shape, in nearly every operation."""
    numpy_type = interpreter._get_np_dtype
    numpy_types = {}
    blocks = {}

    def known_numpy_type(kind):
        name = kind.scalar.name
        if name not in numpy_types:
            numpy_types[name] = numpy_type(kind)
        return numpy_types[name]

    def known_block(element, shape):
        key = element.name, *map(int, shape)
        if key not in blocks:
            blocks[key] = tl.block_type(element, shape)
        return blocks[key]

    interpreter._get_np_dtype = known_numpy_type
    interpreter.interpreter_builder.get_block_ty = known_block
    tl.block_type.with_element_ty = lambda block, element: known_block(element, block.shape)


def _wrap_each_shape_once():
    """Each new tensor would make constants of its type's sizes."""
    make = tl.tensor.__init__

    def make_like_the_first(tensor, handle, kind):
        if "first_tensor" not in vars(kind):
            make(tensor, None, kind)
            kind.first_tensor = vars(tensor).copy()
        vars(tensor).update(kind.first_tensor, handle=handle)

    tl.tensor.__init__ = make_like_the_first


def _broadcast_only_what_differs():
    broadcast = TritonSemantic.broadcast_impl_value

    def broadcast_unless_alike(semantic, left, right):
        if left.type.is_block() and right.type.is_block() and left.type.shape.values == right.type.shape.values:
            return left, right
        return broadcast(semantic, left, right)

    TritonSemantic.broadcast_impl_value = broadcast_unless_alike
