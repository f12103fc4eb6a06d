"""Versioned safetensors files with a JSON description and a checksum."""

import hashlib
import json
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from tdformer.support.files import Inputs, existing_file, stored_kind, write_atomically
from tdformer.support.messages import InputError, printable, quoted

Description = dict[str, Any]
Tensors = dict[str, Tensor]
# Rewrites a description and its tensors, in place, from one version's layout to the next one's.
Migration = Callable[[Description, Tensors], None]

_HEADER_START = b'{"__metadata__"'


@dataclass(frozen=True)
class Format:
    """One kind of file. `noun` names it in messages, and `origin` says what writes it.

    Each of the `migrations` makes a new version, so readers only ever see the latest layout.
    """

    noun: str
    origin: str
    migrations: tuple[Migration, ...] = ()

    @property
    def version(self) -> int:
        return len(self.migrations) + 1

    def write(
        self,
        path: str | os.PathLike[str],
        description: dict[str, Any],
        tensors: dict[str, Tensor],
        inputs: Inputs = (),
    ) -> None:
        tensors = {
            name: tensor.detach().cpu().clone(memory_format=torch.contiguous_format)
            for name, tensor in tensors.items()
        }
        text = json.dumps(description, allow_nan=False)
        metadata = {
            "format": f"tdformer-{self.noun}",
            "version": str(self.version),
            "description": text,
            "sha256": checksum(text, tensors),
        }
        write_atomically(path, safetensors.torch.save(tensors, metadata), inputs, self.noun)

    def holds(self, path: str | os.PathLike[str]) -> bool:
        return kind_of(path) == self.noun

    def read(self, path: str | os.PathLike[str]) -> tuple[dict[str, Any], dict[str, Tensor]]:
        file = existing_file(path)
        place, remedy = printable(file), f"Give a file from {self.origin}."
        try:
            with safetensors.safe_open(file, framework="pt") as stored:
                metadata = stored.metadata() or {}
                if metadata.get("format") != f"tdformer-{self.noun}":
                    raise InputError(f"{place} is not a tdformer {self.noun}. {remedy}")
                version = metadata.get("version", "")
                if version not in map(str, range(1, self.version + 1)):
                    raise InputError(
                        f"{place} has format version {quoted(version)}, and this release reads up "
                        f"to version {self.version}. Upgrade tdformer."
                    )
                # Cloned, since they would otherwise map a file that may later change.
                tensors = {name: stored.get_tensor(name).clone() for name in stored.keys()}  # noqa: SIM118
        except (safetensors.SafetensorError, OSError) as error:
            raise InputError(
                f"{place} is damaged or is not a saved {self.noun} ({printable(error)}). {remedy}"
            ) from error
        text = metadata.get("description", "")
        if metadata.get("sha256") != checksum(text, tensors):
            raise InputError(f"{place} is damaged: its checksum does not match. Save it again.")
        description = json.loads(text)
        for migrate in self.migrations[int(version) - 1 :]:
            migrate(description, tensors)
        return description, tensors


def kind_of(path: str | os.PathLike[str]) -> str | None:
    """Return what tdformer saved in a file, if anything. One that was cut short is refused."""
    file = existing_file(path)
    kind = stored_kind(file)
    if kind is None and _starts_as_stored(file):
        raise InputError(
            f"{printable(file)} is damaged, or was not saved by tdformer. Copy or save it again."
        )
    return kind


def _starts_as_stored(file: Path) -> bool:
    with file.open("rb") as opened:
        opened.seek(8)  # past the length of the header
        return opened.read(len(_HEADER_START)) == _HEADER_START


def prefixed(prefix: str, tensors: Tensors) -> Tensors:
    return {prefix + name: tensor for name, tensor in tensors.items()}


def under(prefix: str, tensors: Tensors) -> Tensors:
    return {name.removeprefix(prefix): x for name, x in tensors.items() if name.startswith(prefix)}


def checksum(text: str, tensors: dict[str, Tensor]) -> str:
    digest = hashlib.sha256(text.encode())
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name}{list(tensor.shape)}".encode() + tensor.numpy().tobytes())
    return digest.hexdigest()
