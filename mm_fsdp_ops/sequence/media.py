"""Images, video and audio in a batch: how to tell them from its tokens, and how a packed row carries them."""

from __future__ import annotations

import re
from typing import Any, NamedTuple, NoReturn

from torch import Tensor

MEDIA_NAMES = re.compile(
    "pixel|image|video|vision|visual|audio|feature|input_values|grid|aspect_ratio|rope_deltas|patches|target_sizes|"
    "spatial_shapes"
)
"""Matches the inputs and outputs that belong to a batch's images or sounds, and not to its rows or tokens."""
MEDIA_SUFFIXES = (
    *("pixel_values", "pixel_values_videos", "pixel_attention_mask", "grid_thw", "image_sizes", "second_per_grid_ts"),
    *("input_features", "input_features_mask", "feature_attention_mask", "input_values"),
)
"""Their shapes can match a batch's by chance, but these never have a value for each token."""
GRIDS = {"pixel_values": "image_grid_thw", "pixel_values_videos": "video_grid_thw"}
SECONDS = "second_per_grid_ts"


class MediaSample(NamedTuple):
    number: int
    """Its place in the list that `pack_samples` got."""
    start: int
    """Its first token in the row."""
    inputs: dict[str, Any]
    """What the model takes for this sample alone, as a batch of one row."""


class PackedMedia:
    """Each sample's own media, as its processor made them. They stay on the host until a rank encodes them.

    It takes the place of a real input, such as `pixel_values`, so that a model which cannot read it fails and does not
    drop it. This is a plain class, since FSDP2 and trainers would move the tensors of a list to the device.
    """

    def __init__(self, samples: list[MediaSample]) -> None:
        self.samples = samples

    def __repr__(self) -> str:
        return f"PackedMedia({len(self.samples)} samples)"

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(
            f"The media from pack_samples are no tensor, and have no {name}. Call "
            "apply_transformers_attention_patch(), and give the model the result of shard_batch."
        )


class HostPixels:
    """Pixels that other replicas may help to encode, so that `shard_batch` leaves them on the host.

    The patched model takes the tensor out. This is a plain class, for the same reason as `PackedMedia`.
    """

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor


def with_pixels_held_back(batch: dict[str, Any]) -> dict[str, Any]:
    """Only pixels that come with their grids can be split by frames."""
    has_grids = [pixels for pixels, grids in GRIDS.items() if batch.get(grids) is not None]
    return batch | {name: HostPixels(batch[name]) for name in has_grids if isinstance(batch.get(name), Tensor)}


def is_media(name: str, value: Any, shape: tuple[int, ...] | None) -> bool:
    """Whether this input holds or describes images or sounds. `shape` is that of the tokens."""
    first = value[0] if isinstance(value, (list, tuple)) and value else value
    if isinstance(first, PackedMedia) or (value is not None and name.endswith(MEDIA_SUFFIXES)):
        return True
    has_media_name = MEDIA_NAMES.search(name) is not None and name != "rope_deltas"
    return has_media_name and isinstance(first, Tensor) and first.shape[:2] != shape
