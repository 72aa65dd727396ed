"""Which images go to gRPC workers, and how many."""

import re
from dataclasses import dataclass

from tokenway.config.options import COUNT, ConfigError, bounded, option
from tokenway_pipeline.base.settings import ImageSettings

IMAGES = "Images"
_DEFAULTS = ImageSettings()
_HOST = re.compile(r"([\w.-]+|\[[\da-f:.]+\])(:\d+)?", re.ASCII)
# A message to a gRPC worker holds at most 256 MiB, with the prompt.
_MOST_BYTES = 240 << 20


@dataclass
class ImageFlags:
    allowed_image_hosts: list[str] = option(
        [], IMAGES, "hosts from which gRPC workers may fetch images", metavar="HOST[:PORT]"
    )
    max_images: int = option(
        _DEFAULTS.max_count, IMAGES, "most images in a request to a gRPC worker", type=COUNT
    )
    max_image_bytes: int = option(
        _DEFAULTS.max_bytes,
        IMAGES,
        "most bytes in those images' URLs together",
        type=bounded(int, 1, _MOST_BYTES),
    )

    def check(self) -> None:
        for host in self.image_settings().hosts:
            if not _HOST.fullmatch(host):
                example = "images.example.com or 10.0.0.5:9000"
                raise ConfigError(f"--allowed-image-hosts: {host!r} is not like {example}")

    def image_settings(self) -> ImageSettings:
        hosts = ",".join(self.allowed_image_hosts).lower().replace(",", " ").split()
        return ImageSettings(frozenset(hosts), self.max_images, self.max_image_bytes)
