"""Rows of candidates as flat arrays, which a trainer reads far faster than nested lists."""

from array import array
from base64 import b64encode
from itertools import chain, dropwhile
from typing import Any

from tokenway_pipeline.engine import Row

_DTYPES = {"f": "float32", "i": "int32"}


def flat_top_logprobs(side: str, rows: list[Row], top: int, as_base64: bool) -> dict[str, Any]:
    name = f"{side}_top_logprobs"
    filled = list(dropwhile(lambda row: not row[1], rows))
    return {
        **_flat(f"{name}_val_flat", "f", [values for values, _ in filled], as_base64),
        **_flat(f"{name}_idx_flat", "i", [ids for _, ids in filled], as_base64),
        f"{name}_shape": [len(filled), len(filled[0][1]) if filled else top],
        f"{name}_null_prefix": len(rows) - len(filled),
    }


def flat_masks(masks: list[Row], as_base64: bool) -> dict[str, Any]:
    name = "output_token_sampling"
    return {
        **_flat(f"{name}_mask_flat", "i", [ids for _, ids in masks], as_base64),
        **_flat(f"{name}_mask_row_lengths", "i", [[len(ids)] for _, ids in masks], as_base64),
        **_flat(f"{name}_logprobs_flat", "f", [values for values, _ in masks], as_base64),
    }


def _flat(name: str, code: str, rows: list[list[Any]], as_base64: bool) -> dict[str, Any]:
    numbers = list(chain.from_iterable(rows))
    if not as_base64:
        return {name: numbers}
    encoded = b64encode(array(code, numbers).tobytes()).decode()
    return {f"{name}_b64": encoded, f"{name}_b64_dtype": _DTYPES[code]}
