"""A tokenizer's files as the zip archive that GetTokenizer streams."""

import hashlib
import io
from pathlib import Path
from zipfile import ZIP_DEFLATED, ZipFile

from smg_grpc_proto.generated.common_pb2 import GetTokenizerChunk

from tokenway.fleet.hub import TOKENIZER_FILES

_CHUNK_BYTES = 64 << 10


def archive_chunks(folder: Path) -> list[GetTokenizerChunk]:
    buffer = io.BytesIO()
    with ZipFile(buffer, "w", ZIP_DEFLATED, strict_timestamps=False) as archive:
        for pattern in TOKENIZER_FILES:
            for file in sorted(folder.glob(pattern)):
                archive.write(file, file.relative_to(folder))
    data = buffer.getvalue()
    chunks = [
        GetTokenizerChunk(data=data[start : start + _CHUNK_BYTES])
        for start in range(0, len(data), _CHUNK_BYTES)
    ]
    chunks[-1].sha256 = hashlib.sha256(data).hexdigest()
    return chunks
