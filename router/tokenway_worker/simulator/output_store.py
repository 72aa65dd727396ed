"""An output store in a folder: one .npy file for each output of each request."""

import hashlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from uuid import uuid4

import numpy as np
from grpc import StatusCode
from numpy.typing import NDArray

from tokenway_worker.errors import RequestError, StartupError


class OutputStore:
    def __init__(self, folder: str | Path) -> None:
        self._folder = Path(folder).resolve()
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise StartupError(f"--output-store-dir: {error}") from None

    def put(self, request_id: str, arrays: Mapping[str, NDArray[Any]]) -> dict[str, Any]:
        """Returns the reference. Its key is new even if the request's id was used before."""
        ref = {
            "directory": str(self._folder),
            "key": f"{request_id}/{uuid4().hex}",
            "fields": {
                name: {"dtype": array.dtype.name, "shape": list(array.shape)}
                for name, array in arrays.items()
            },
        }
        try:
            for name, array in arrays.items():
                np.save(output_path(ref, name), array)
        except OSError as error:
            raise RequestError(StatusCode.INTERNAL, f"the output store failed: {error}") from None
        return ref


def output_path(ref: Mapping[str, Any], name: str) -> Path:
    # A client chooses the request's id, so the key cannot be a file name.
    digest = hashlib.sha256(ref["key"].encode()).hexdigest()
    return Path(ref["directory"], f"{digest}.{name}.npy")
