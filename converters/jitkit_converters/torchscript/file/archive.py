"""The zip container: checked reading, and writing with the alignment that libtorch expects."""

import copy
import os
import struct
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import torch
from torch import Tensor

from jitkit_converters.torchscript.file import limits
from jitkit_converters.torchscript.file.faults import Fault, OverLimit

ALIGNMENT = 64
CHUNK = 16 << 20
LARGE = 512 << 10
LOCAL_HEADER = struct.Struct("<4s22xHH")
ROOT_MARKS = ("data.pkl", "model.json")


class Archive:
    """The entries of an open file, by their names below its one top folder."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._file_size = file.seek(0, 2)
        try:
            infos = zipfile.ZipFile(file).infolist()
        except (zipfile.BadZipFile, OSError) as error:
            raise Fault("its zip directory is missing or unreadable, as happens when a file is cut short") from error
        _check_sizes(infos, self._file_size)
        self.folder = _top_folder(infos)
        prefix = self.folder + "/"
        self._infos = {i.filename[len(prefix) :]: i for i in infos if i.filename.startswith(prefix) and not i.is_dir()}

    def __contains__(self, name: str) -> bool:
        return name in self._infos

    def __iter__(self) -> Iterator[str]:
        return iter(self._infos)

    def size(self, name: str) -> int:
        return self._info(name).file_size

    def read(self, name: str) -> bytes:
        buffer = bytearray(self.size(name))
        self._fill(name, memoryview(buffer))
        return bytes(buffer)

    def read_storage(self, name: str) -> Tensor:
        """An entry as bytes in torch's own memory, so that tensors can view it without a second copy."""
        storage = torch.empty(self.size(name), dtype=torch.uint8, device="cpu")
        self._fill(name, storage.numpy().data)
        return storage

    @contextmanager
    def reading_ahead(self, names: Iterable[str]) -> Iterator[Callable[[str], Tensor]]:
        """Gives `read_storage`, while other threads already read and check the large ones of `names`."""
        large = sorted((name for name in names if self.size(name) >= LARGE), key=self.size, reverse=True)
        pool = ThreadPoolExecutor(min(os.cpu_count() or 1, 4))
        try:
            started = {name: pool.submit(self._read_apart, name) for name in large}
            yield lambda name: started[name].result() if name in started else self.read_storage(name)
        finally:
            pool.shutdown(cancel_futures=True)

    def _read_apart(self, name: str) -> Tensor:
        twin = copy.copy(self)
        with open(self._file.name, "rb") as twin._file:
            if not os.path.sameopenfile(twin._file.fileno(), self._file.fileno()):
                raise Fault("it was replaced while it was being read")
            return twin.read_storage(name)

    def _info(self, name: str) -> zipfile.ZipInfo:
        if name not in self._infos:
            raise Fault(f"its entry {name} is missing")
        return self._infos[name]

    def _fill(self, name: str, target: memoryview) -> None:
        info = self._info(name)
        self._seek_data(info)
        pieces = self._copy(target) if info.compress_type == zipfile.ZIP_STORED else self._inflate(info, target)
        checksum = filled = 0
        try:
            for piece in pieces:
                checksum = zlib.crc32(piece, checksum)
                filled += len(piece)
        except zlib.error as error:
            raise Fault(f"its entry {name} cannot be unpacked") from error
        if filled != info.file_size:
            raise Fault(f"its entry {name} is shorter than the {info.file_size} bytes that it declares")
        # Some builds of libtorch compute no checksums and write zeros.
        if info.CRC not in (0, checksum):
            raise Fault(f"the checksum of its entry {name} is wrong, so bytes have changed since it was saved")

    def _seek_data(self, info: zipfile.ZipInfo) -> None:
        if info.flag_bits & 1 or info.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise Fault(f"its entry {info.filename} is encrypted, or packed in a way that torch does not read")
        if not 0 <= info.header_offset <= self._file_size - LOCAL_HEADER.size:
            raise Fault(f"its entry {info.filename} lies outside the file")
        self._file.seek(info.header_offset)
        mark, name_length, extra_length = LOCAL_HEADER.unpack(self._file.read(LOCAL_HEADER.size))
        if mark != b"PK\x03\x04":
            raise Fault(f"its entry {info.filename} is not where the zip directory puts it")
        self._file.seek(name_length + extra_length, 1)

    def _copy(self, target: memoryview) -> Iterator[memoryview]:
        for start in range(0, len(target), CHUNK):
            piece = target[start : start + CHUNK]
            yield piece[: self._file.readinto(piece)]  # type: ignore[attr-defined]

    def _inflate(self, info: zipfile.ZipInfo, target: memoryview) -> Iterator[memoryview]:
        inflater = zlib.decompressobj(-zlib.MAX_WBITS)
        unread, filled = info.compress_size, 0
        while filled < len(target) and not inflater.eof:
            packed = inflater.unconsumed_tail
            if not packed:
                packed = self._file.read(min(unread, CHUNK))
                unread -= len(packed)
            piece = inflater.decompress(packed, min(len(target) - filled, CHUNK))
            if not packed and not piece:
                return
            target[filled : filled + len(piece)] = piece
            yield target[filled : filled + len(piece)]
            filled += len(piece)


def _check_sizes(infos: list[zipfile.ZipInfo], file_size: int) -> None:
    if len(infos) > limits.ENTRIES:
        raise OverLimit(f"it has {len(infos):,} entries, and the limit is {limits.ENTRIES:,}")
    packed = sum(i.file_size if i.compress_type == zipfile.ZIP_STORED else i.compress_size for i in infos)
    if packed > file_size:
        raise Fault(f"its entries declare {packed:,} bytes, but the file has {file_size:,}")
    unpacked = sum(info.file_size for info in infos)
    if unpacked > max(limits.FREE_EXPANSION_BYTES, limits.EXPANSION_RATIO * file_size):
        raise OverLimit(f"it unpacks to {unpacked:,} bytes, more than {limits.EXPANSION_RATIO} times its size")


def _top_folder(infos: list[zipfile.ZipInfo]) -> str:
    for info in infos:
        folder, _, name = info.filename.partition("/")
        if name in ROOT_MARKS:
            return folder
    raise Fault("it is a zip file, but has no data.pkl in its top folder")


def write_archive(path: Path, folder: str, entries: Iterable[tuple[str, bytes | memoryview]]) -> None:
    """Write `entries` below `folder`. They may be made one at a time, so that only one is in memory."""
    with zipfile.ZipFile(path, "w") as archive:
        assert archive.fp is not None
        for name, data in entries:
            info = zipfile.ZipInfo(f"{folder}/{name}")
            info.external_attr = 0o644 << 16
            info.file_size = info.compress_size = len(data)
            info.CRC = 0
            large = len(data) * 1.05 > zipfile.ZIP64_LIMIT
            if name.startswith("code/"):
                info.compress_type = zipfile.ZIP_DEFLATED
            else:
                padding = -(archive.fp.tell() + len(info.FileHeader(large)) + 4) % ALIGNMENT
                info.extra = b"FB" + struct.pack("<H", padding) + b"Z" * padding
            with archive.open(info, "w", force_zip64=large) as entry:
                entry.write(data)
