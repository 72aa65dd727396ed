"""Unpacks a tokenizer that a worker sent."""

import io
import re
from pathlib import Path
from zipfile import ZIP_DEFLATED, ZIP_STORED, ZipFile

from tokenway.fleet.hub import TOKENIZER_FILES
from tokenway_pipeline.model.files import ModelFileError

MAX_UNPACKED_BYTES = 256 << 20
_MAX_FILES = 256
# No name that fits can lead out of the folder.
_KNOWN_NAME = re.compile(
    "|".join(re.escape(pattern).replace(r"\*", r"[\w-]+") for pattern in TOKENIZER_FILES)
)


def unpack_tokenizer(data: bytes, folder: Path) -> None:
    try:
        with ZipFile(io.BytesIO(data)) as archive:
            entries = [e for e in archive.infolist() if _KNOWN_NAME.fullmatch(e.filename)]
            if len(entries) > _MAX_FILES or sum(e.file_size for e in entries) > MAX_UNPACKED_BYTES:
                raise ValueError(f"it holds over {MAX_UNPACKED_BYTES} bytes or {_MAX_FILES} files")
            # With other methods, the reader can unpack more than an entry's stated size.
            if any(entry.compress_type not in (ZIP_STORED, ZIP_DEFLATED) for entry in entries):
                raise ValueError("it is compressed with another method than deflate")
            archive.extractall(folder, entries)
    except Exception as error:  # A damaged archive raises from several unrelated families.
        raise ModelFileError(f"the worker's archive cannot be unpacked: {error}") from error
