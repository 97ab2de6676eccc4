"""What an export takes over from the folder that its model was loaded from."""

import json
import re
import shutil
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import Any

import huggingface_hub
from torch import Tensor

from mm_fsdp_ops.core.log import warn_once
from mm_fsdp_ops.patches.transformers import pretrained, saved
from mm_fsdp_ops.training.storage import weight_files

TOKENIZER_FILES = (
    *("tokeniz*", "special_tokens_map.json", "added_tokens.json", "*vocab*", "merges.txt", "normalizer.json"),
    *("*.model", "*.spm", "*.tiktoken", "*.codes", "tekken.json", "chat_template*", "additional_chat_templates/*"),
)
PREPROCESSOR_FILES = "*processor*.json", "audio_tokenizer_config.json", "*process*.py", "feature_extraction*.py"
_DRAFT_LAYERS = r"(^|[._])(mtp|nextn)"
"""The layers for multi-token prediction, which a text model's config announces whichever class loads it."""


def find(model: Any) -> Path | None:
    """The model's local folder, or its snapshot in the hub's cache."""
    name = str(model.name_or_path or "")
    if not name:
        return None
    recorded = vars(model).get(pretrained.FOLDER)
    if recorded and recorded.is_dir():
        folder = recorded
    elif Path(name).is_dir():
        folder = Path(name)
    else:
        folder = _snapshot(name, getattr(model.config, "_commit_hash", None))
    if folder is None:
        warn_once(
            f"{name} is neither a folder nor in the hub's cache, so the export has nothing from it: no tokenizer, and "
            "no weights that transformers did not load. Set model.name_or_path to where it is, and export again."
        )
        return None
    is_from_hub = folder.parent.name == "snapshots" and not Path(name).is_dir()
    if is_from_hub and not huggingface_hub.constants.HF_HUB_OFFLINE:
        with suppress(Exception):  # Loading a model fetches no tokenizer. If the hub is down, the cache must do.
            patterns = [*TOKENIZER_FILES, *PREPROCESSOR_FILES]
            huggingface_hub.snapshot_download(
                name, revision=folder.name, cache_dir=folder.parents[2], allow_patterns=patterns
            )
    return folder


def _snapshot(name: str, commit: str | None) -> Path | None:
    """For a model that was loaded with no patch. Recent releases of transformers do not record its commit."""
    repository = Path(huggingface_hub.constants.HF_HUB_CACHE, f"models--{name.replace('/', '--')}")
    snapshots = {path.parent.name: path.parent for path in repository.glob("snapshots/*/config.json")}
    if len(snapshots) == 1:
        return snapshots.popitem()[1]
    main = repository / "refs" / "main"
    return snapshots.get(commit or (main.read_text().strip() if main.is_file() else ""))


def copy_processor_files(source: Path, folder: Path) -> None:
    """Copy the tokenizer unless the folder has one, and likewise the preprocessors. Two would not mix."""
    for patterns in TOKENIZER_FILES, PREPROCESSOR_FILES:
        if any(path.suffix != ".py" for path in _matching(folder, patterns)):
            continue
        for path in _matching(source, patterns):
            target = folder / path.relative_to(source)
            target.parent.mkdir(exist_ok=True)
            shutil.copyfile(path, target)


def _matching(folder: Path, patterns: Collection[str]) -> set[Path]:
    return {path for pattern in patterns for path in folder.glob(pattern) if path.is_file()}


def unloaded_weights(source: Path, model: Any, part: saved.Part) -> dict[str, Tensor]:
    """The source's weights that belong to the exported model, though transformers has no module for them."""
    if not (source / "config.json").is_file():
        return {}
    config = json.loads((source / "config.json").read_bytes())
    if config.get("quantization_config"):  # Its scales would be taken for such weights.
        return {}
    paths = pretrained.local_weight_files(source, config.get("transformers_weights"))
    stored = weight_files.read(map(str, paths))
    unloaded = stored.keys() - part.weights.keys() - part.optional

    depth = getattr(model.config.get_text_config(), "num_hidden_layers", None)
    has_same_depth = (config.get("text_config") or config).get("num_hidden_layers", depth) == depth
    is_same_kind = has_same_depth and saved.class_name(model) in (config.get("architectures") or ())
    # Under other names, a stored weight may be the stale twin of a trained one, and would replace it in a load.
    has_same_names = part.weights.keys() - part.optional <= stored.keys()
    if not (is_same_kind and has_same_names):
        patterns = [_DRAFT_LAYERS] if model.can_generate() else []
        if is_same_kind:
            patterns += model._keys_to_ignore_on_load_unexpected or ()
        unloaded = {name for name in unloaded if any(re.search(pattern, name) for pattern in patterns)}
    return {name: stored[name] for name in sorted(unloaded)}
