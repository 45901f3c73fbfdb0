"""Pictures and PDFs, in prompts and in gadgets' results."""

from __future__ import annotations

import base64
import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, Literal, TypeAlias, TypeVar

from midstream._core.encoding import well_formed
from midstream._core.errors import LimitExceeded, UsageError
from midstream._core.limits import MAX_MEDIA_BYTES

T = TypeVar("T")

_IMAGE_SIGNATURE = re.compile(
    rb"(?P<png>\x89PNG)|(?P<jpeg>\xff\xd8\xff)|(?P<gif>GIF8)|(?P<webp>RIFF....WEBP)", re.DOTALL
)
# PDF readers look for the header this far into a file.
_PDF_HEADER_BYTES = 1_024
_TOO_LARGE = {"image": "Scale it down.", "document": "Split it, or send the pages that matter."}


@dataclass(frozen=True, slots=True, repr=False)
class Image:
    """A picture: a web address that the provider fetches, or a base64 `data:` URL."""

    type: ClassVar[Literal["image"]] = "image"
    url: str

    def __post_init__(self) -> None:
        _check_url(self, r"image/[\w.+-]+", "an image")

    @classmethod
    def from_bytes(cls, data: bytes) -> Image:
        """The image in `data`: a PNG, JPEG, GIF or WebP."""
        _check_bytes(data, cls.type)
        signature = _IMAGE_SIGNATURE.match(data)
        if signature is None:
            raise UsageError("The image is not a PNG, JPEG, GIF or WebP. Convert it to one of those.")
        return cls(f"data:image/{signature.lastgroup};base64,{base64.b64encode(data).decode()}")

    @classmethod
    def from_file(cls, path: str | os.PathLike[str]) -> Image:
        """The image in a PNG, JPEG, GIF or WebP file."""
        return _read(path, cls.type, cls.from_bytes)

    def __repr__(self) -> str:
        return _abridged(self)


@dataclass(frozen=True, slots=True, repr=False)
class Document:
    """A PDF: a web address that the provider fetches, or a base64 `data:` URL. The model sees its `name`."""

    type: ClassVar[Literal["document"]] = "document"
    url: str
    name: str = "document.pdf"

    def __post_init__(self) -> None:
        _check_url(self, "application/pdf", "a PDF")
        if not (isinstance(self.name, str) and self.name.strip()):
            raise UsageError(f"A document's name is a string such as 'invoice.pdf'; got {self.name!r}.")

    @classmethod
    def from_bytes(cls, data: bytes, name: str = "document.pdf") -> Document:
        """The PDF in `data`."""
        _check_bytes(data, cls.type)
        if b"%PDF-" not in bytes(data[:_PDF_HEADER_BYTES]):
            raise UsageError("The document is not a PDF. Convert it to one, or pass its text as a string.")
        return cls(f"data:application/pdf;base64,{base64.b64encode(data).decode()}", name)

    @classmethod
    def from_file(cls, path: str | os.PathLike[str]) -> Document:
        """The PDF in a file, under the file's name."""
        return _read(path, cls.type, lambda data: cls.from_bytes(data, well_formed(Path(path).name)))

    def __repr__(self) -> str:
        return _abridged(self)


Media: TypeAlias = Image | Document


def split_data_url(url: str) -> tuple[str, str]:
    """The media type and the base64 data. For a web address, the data is empty."""
    media_type, _, data = url.removeprefix("data:").partition(";base64,")
    return (media_type, data) if url.startswith("data:") else ("", "")


def _check_url(media: Media, media_type: str, what: str) -> None:
    url = media.url
    start = re.match(rf"https?://|data:{media_type};base64,", url) if isinstance(url, str) else None
    if start is None:
        raise UsageError(
            f"{str(url)[:80]!r} is not an http(s) or base64 data URL of {what}. "
            f"For a file, use {type(media).__name__}.from_file(path)."
        )
    _check_size((len(url) - start.end()) * 3 // 4 - url[-2:].count("="), media.type)


def _check_bytes(data: object, kind: str) -> None:
    if not isinstance(data, bytes | bytearray | memoryview):
        raise UsageError(f"from_bytes takes bytes; got {type(data).__name__}. For a path, use from_file.")
    _check_size(len(data), kind)


def _check_size(size: int, kind: str) -> None:
    if size > MAX_MEDIA_BYTES:
        raise LimitExceeded(f"The {kind} is larger than {MAX_MEDIA_BYTES:,} bytes. {_TOO_LARGE[kind]}")


def _read(path: str | os.PathLike[str], kind: str, from_bytes: Callable[[bytes], T]) -> T:
    try:
        with Path(path).open("rb") as file:
            return from_bytes(file.read(MAX_MEDIA_BYTES + 1))
    except OSError as error:
        raise UsageError(f"Cannot read the {kind} {path}: {error.strerror}.") from error
    except (UsageError, LimitExceeded) as error:
        raise type(error)(f"{path}: {error}") from None


def _abridged(media: Media) -> str:
    return f"{type(media).__name__}({media.url[:60]!r}{'...' if len(media.url) > 60 else ''})"
