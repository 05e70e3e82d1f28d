"""A Hugging Face folder: weights in one safetensors file or several, and the files beside them."""

import json
import os
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

from ..errors import Failure, damaged, errors_about
from ..files import open_input
from . import safetensors_file
from .checkpoint import Array, Checkpoint, TensorSpec
from .detect import UNREADABLE, detect_format

STEMS = ("model", "adapter_model", "diffusion_pytorch_model")
_TORCH_STEMS = ("pytorch_model", *STEMS[1:])
# The only names under which a store's or a message's files are ever written. Code is left out on
# purpose.
COMPANIONS = (
    *("config.json", "generation_config.json", "adapter_config.json"),
    *("quantize_config.json", "quantization_config.json", "hf_quant_config.json"),
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("vocab.json", "vocab.txt", "merges.txt", "normalizer.json", "tekken.json"),
    *("tokenizer.model", "spiece.model", "spm.model", "sentencepiece.bpe.model", "tiktoken.model"),
    *("source.spm", "target.spm", "chat_template.jinja", "chat_template.json"),
    *("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json"),
)
# Among a revision's files: what the weights' file is called, and its `__metadata__`.
_DESCRIPTION = "gradwire.json"
FILE_NAMES = (*COMPANIONS, _DESCRIPTION)
_INDEX = ".safetensors.index.json"
_SHARD_BYTES = 5_000_000_000


@dataclass
class Model:
    """`shards` has the tensors of each file, by its name. `metadata` is the first one's."""

    shards: dict[str, Checkpoint]
    stem: str = STEMS[0]
    indexed: bool = False
    companions: dict[str, bytes] = field(default_factory=dict)

    @property
    def tensors(self) -> dict[str, Array]:
        return {name: shard[name] for shard in self.shards.values() for name in shard}

    @property
    def specs(self) -> dict[str, TensorSpec]:
        return {name: spec for shard in self.shards.values() for name, spec in shard.specs.items()}

    @property
    def metadata(self) -> dict[str, str] | None:
        return next(iter(self.shards.values())).metadata.get("safetensors")

    def to_files(self) -> dict[str, bytes]:
        return Description(self.stem, self.metadata, self.companions).to_files()


@dataclass(frozen=True)
class Description:
    """What may be taken from the files of a revision or a message, which are untrusted."""

    stem: str
    metadata: dict[str, str] | None
    companions: dict[str, bytes]

    @classmethod
    def of(cls, files: Mapping[str, bytes]) -> "Description":
        # Without a description, as from a trainer: transformers wants to be told the framework.
        found: Any = {"metadata": {"format": "pt"}}
        with suppress(KeyError, ValueError, RecursionError):
            found = json.loads(files[_DESCRIPTION])
        found = found if isinstance(found, dict) else {}
        usual = "adapter_model" if "adapter_config.json" in files else STEMS[0]
        stem = next((stem for stem in STEMS if stem == found.get("stem")), usual)
        metadata = found.get("metadata")
        companions = {name: files[name] for name in COMPANIONS if name in files}
        return cls(stem, metadata if safetensors_file.is_text_map(metadata) else None, companions)

    def to_files(self) -> dict[str, bytes]:
        described = {"stem": self.stem, "metadata": self.metadata}
        return {**self.companions, _DESCRIPTION: json.dumps(described, sort_keys=True).encode()}


def index_name(stem: str) -> str:
    return stem + _INDEX


def weights_files(folder: str, stem: str) -> list[str]:
    """An index comes first."""
    pattern = re.compile(rf"{stem}(-\d+-of-\d+)?\.safetensors(\.index\.json)?")
    return sorted(filter(pattern.fullmatch, os.listdir(folder)), reverse=True)


def find_weights(folder: str) -> str:
    """The path of a folder's one file of weights, or of the index of its shards."""
    usual = [f"{stem}.safetensors" for stem in STEMS] + [f"{stem}.bin" for stem in _TORCH_STEMS]
    for single in usual:
        if path := _usual_weights(folder, single):
            return path
    visible = sorted(name for name in os.listdir(folder) if not name.startswith("."))
    found = [name for name in visible if ".index." in name and name.endswith(".json")]
    found = found or [name for name in visible if name.endswith(".safetensors")]
    if len(found) != 1:
        why = f"several sets of weights, such as {found[0]}" if found else "no model.safetensors"
        raise Failure(f"the folder has {why}: name the file or the index to read", source=folder)
    return os.path.join(folder, found[0])


def _usual_weights(folder: str, single: str) -> str | None:
    paths = (os.path.join(folder, name) for name in (single, f"{single}.index.json"))
    found = list(filter(os.path.lexists, paths))
    if len(found) > 1 and single not in read_index(found[1]).values():
        why = f"it has both {single} and {single}.index.json: remove the one that is out of date"
        raise Failure(why, source=folder)
    return found[-1] if found else None


def find_stem(folder: str) -> str | None:
    for stem in STEMS:
        names = f"{stem}.safetensors", index_name(stem)
        if any(os.path.lexists(os.path.join(folder, name)) for name in names):
            return stem
    return None


@contextmanager
def open_mapped(path: str) -> Iterator[Checkpoint]:
    with ExitStack() as stack:
        with open_input(path) as file:
            if (kind := detect_format(file)) != "safetensors":
                why = "the file is empty" if kind == "empty" else "this is not a safetensors file"
                raise Failure(UNREADABLE.get(kind, why))
            # The mapping outlives the file, so that later errors are not put down to it.
            tensors = stack.enter_context(safetensors_file.mapped(file))
        yield tensors


@contextmanager
def open_folder(folder: str, stem: str) -> Iterator[Model]:
    index = _usual_weights(folder, f"{stem}.safetensors") or os.path.join(folder, index_name(stem))
    with ExitStack() as stack:

        def opened(path: str) -> Checkpoint:
            return stack.enter_context(open_mapped(path))

        indexed = index.endswith(_INDEX)
        shards = open_shards(index, opened) if indexed else {os.path.basename(index): opened(index)}
        yield Model(shards, stem, indexed, read_companions(folder))


def open_shards(index: str, opened: Callable[[str], Checkpoint]) -> dict[str, Checkpoint]:
    """The tensors of each file that an index names. `opened` gives those at a path."""
    places, folder = read_index(index), os.path.dirname(index)
    shards = {name: opened(os.path.join(folder, name)) for name in sorted(set(places.values()))}
    with errors_about(index):
        _check_index(places, shards)
    return shards


def read_companions(folder: str) -> dict[str, bytes]:
    found = {}
    for name in COMPANIONS:
        if os.path.lexists(path := os.path.join(folder, name)):
            with open(path, "rb") as file:
                found[name] = file.read()
    return found


def read_index(path: str) -> dict[str, str]:
    with open_input(path) as file:
        try:
            index = json.load(file)
        except (ValueError, RecursionError) as error:
            raise damaged(f"the index is not valid JSON: {error}") from None
        places: Any = index.get("weight_map") if isinstance(index, dict) else None
        if places is None and not path.endswith(".index.json"):
            raise Failure("the file is JSON, and not the index of a model's shards")
        if not places or not safetensors_file.is_text_map(places):
            raise damaged("the index has no weight_map from tensors to files")
        for name in places.values():
            if not re.fullmatch(r"[^/\\\0]+\.(safetensors|bin)", name) or not name.isprintable():
                raise damaged(f"the index names {name!r}, not a file of weights beside it")
    return dict(places)


def _check_index(places: Mapping[str, str], shards: Mapping[str, Checkpoint]) -> None:
    for name, file in places.items():
        if name not in shards[file]:
            raise damaged(f"the index puts tensor {name!r} in {file}, which lacks it")
    seen: dict[str, str] = {}
    for file, shard in shards.items():
        for name in shard:
            if seen.setdefault(name, file) != file:
                raise damaged(f"tensor {name!r} is in both {seen[name]} and {file}")


def cut_shards(specs: Mapping[str, TensorSpec], stem: str) -> dict[str, list[str]]:
    """The tensors of each file, for a folder that has none yet."""
    shards: list[list[str]] = [[]]
    filled = 0
    for name, spec in specs.items():
        if filled and filled + spec.nbytes > _SHARD_BYTES:
            shards.append([])
            filled = 0
        shards[-1].append(name)
        filled += spec.nbytes
    if len(shards) == 1:
        return {f"{stem}.safetensors": shards[0]}
    count = len(shards)
    return {f"{stem}-{n:05}-of-{count:05}.safetensors": s for n, s in enumerate(shards, 1)}


def index_of(shards: Mapping[str, list[str]], specs: Mapping[str, TensorSpec]) -> bytes:
    places = {name: file for file, names in shards.items() for name in names}
    total = sum(specs[name].nbytes for name in places)
    index = {"metadata": {"total_size": total}, "weight_map": places}
    return json.dumps(index, indent=2, sort_keys=True).encode() + b"\n"
