"""Reads the experts that vLLM says it used, and believes nothing in them. No I/O."""

import base64
import io
from tokenize import TokenError

import numpy as np
from numpy.lib import format as npy

from agentsdk.models.routing import UNKNOWN, RouterSizes
from agentsdk.records import Routing


def parse_routing(field: object, sizes: RouterSizes, start: int, stop: int) -> Routing | None:
    """The tokens from `start` to `stop`, from a choice's `routed_experts`: a base64 `.npy` file.

    With a wrong count no row is known to be in its place, so all are unknown.
    """
    experts = _array(field)
    # A server that does not know `routed_experts_prompt_start` gives the whole prompt's.
    shapes = {(rows, sizes.layers, sizes.chosen) for rows in (stop - start, stop)}
    if experts is None or experts.shape not in shapes or experts.dtype.kind not in "iu":
        return None
    experts = np.sort(experts[len(experts) - (stop - start) :])
    # vLLM leaves zeros where it has recorded nothing, as in layers without experts.
    distinct = (experts[..., 1:] != experts[..., :-1]).all(axis=-1)
    valid = distinct & (experts[..., 0] >= 0) & (experts[..., -1] < sizes.experts)
    return np.where(valid[..., None], experts.astype(np.int16), np.int16(UNKNOWN))


def _array(field: object) -> np.ndarray | None:
    """Not `np.load`, which first allocates whatever size the header claims."""
    if not isinstance(field, str):
        return None
    try:
        file = io.BytesIO(base64.b64decode(field, validate=True))
        npy.read_magic(file)
        shape, fortran, dtype = npy.read_array_header_1_0(file)
        return np.frombuffer(file.read(), dtype).reshape(shape, order="F" if fortran else "C")
    except (ValueError, TypeError, SyntaxError, TokenError):
        return None
