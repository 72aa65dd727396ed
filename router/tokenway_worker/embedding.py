"""An embedding is the prompt's last hidden state, scaled to length 1."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokenway_worker.errors import RefusalError
from tokenway_worker.outputs import Extras


def embedding_of(extras: Extras, dimensions: int | None = None) -> NDArray[Any]:
    rows = extras.rows.get("hidden_states")
    if rows is None or not len(rows.values):
        raise RefusalError("input", "the request ended before the model had read it")
    if (dimensions or 0) > (size := rows.values.shape[1]):
        raise RefusalError("dimensions", f"the model has {size}")
    vector = rows.values[-1, :dimensions]
    unit: NDArray[Any] = vector / (np.linalg.norm(vector) or 1)
    return unit
