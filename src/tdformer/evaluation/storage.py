"""Versioned safetensors files with a JSON description and a checksum."""

import hashlib
import json
import os
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from tdformer._files import existing_file, write_atomically
from tdformer._messages import InputError, printable, quoted


def write_stored(
    path: str | os.PathLike[str],
    kind: str,
    version: int,
    description: dict[str, Any],
    tensors: dict[str, Tensor],
) -> None:
    tensors = {name: t.clone(memory_format=torch.contiguous_format) for name, t in tensors.items()}
    text = json.dumps(description, allow_nan=False)
    metadata = {
        "format": kind,
        "version": str(version),
        "description": text,
        "sha256": _checksum(text, tensors),
    }
    write_atomically(path, safetensors.torch.save(tensors, metadata))


def read_stored(
    path: str | os.PathLike[str], kind: str, version: int
) -> tuple[dict[str, Any], dict[str, Tensor]]:
    file = existing_file(path)
    place, remedy = printable(file), "Give a file from `tdformer evaluate --save` or Result.save."
    try:
        with safetensors.safe_open(file, framework="pt") as stored:
            metadata = stored.metadata() or {}
            if metadata.get("format") != kind:
                raise InputError(f"{place} is not a tdformer result. {remedy}")
            if metadata.get("version") != str(version):
                raise InputError(
                    f"{place} has format version {quoted(metadata.get('version'))}, and this "
                    f"release reads version {version}. Upgrade tdformer."
                )
            # Cloned, since they would otherwise map a file that may later change.
            tensors = {name: stored.get_tensor(name).clone() for name in stored.keys()}  # noqa: SIM118
    except (safetensors.SafetensorError, OSError) as error:
        raise InputError(
            f"{place} is damaged or is not a saved result ({printable(error)}). {remedy}"
        ) from error
    text = metadata.get("description", "")
    if metadata.get("sha256") != _checksum(text, tensors):
        raise InputError(f"{place} is damaged: its checksum does not match. Save it again.")
    return json.loads(text), tensors


def _checksum(text: str, tensors: dict[str, Tensor]) -> str:
    digest = hashlib.sha256(text.encode())
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name}{list(tensor.shape)}".encode() + tensor.numpy().tobytes())
    return digest.hexdigest()
