"""Unpacking a tar archive so that nothing lands outside its folder or is seen half-written."""

import gzip
import shutil
import tarfile
import zlib
from pathlib import Path, PureWindowsPath

from ppcomo.utils.errors import UserError

MAX_BYTES = 16 * 2**30
MAX_MEMBERS = 500_000
"""Three times and five times what Food-101, the largest data set here, holds."""


def staging_folder(folder: Path, archive_name: str) -> Path:
    """While this exists, what the archive has put into `folder` is not yet whole."""
    return folder / f".{archive_name}.unpacking"


def unpack(archive: Path, folder: Path, inside: str = "") -> None:
    """Put what the archive holds under `inside` into `folder`, replacing nothing that is there."""
    staging = staging_folder(folder, archive.name)
    shutil.rmtree(staging, ignore_errors=True)
    staging.mkdir(parents=True)
    try:
        _extract(archive, staging)
        if not (staging / inside).is_dir():
            raise UserError(f"{archive} is not the published archive: it has no {inside}/")
    except BaseException:
        shutil.rmtree(staging)
        raise
    for entry in sorted((staging / inside).iterdir()):
        if not (folder / entry.name).exists():
            entry.rename(folder / entry.name)
    shutil.rmtree(staging)


def _extract(path: Path, folder: Path) -> None:
    total = 0
    try:
        with tarfile.open(path) as archive:
            for count, member in enumerate(archive, start=1):
                if (total := total + member.size) > MAX_BYTES or count > MAX_MEMBERS:
                    raise UserError(
                        f"{path} unpacks to more than the limit of {MAX_BYTES // 2**30} GiB or "
                        f"{MAX_MEMBERS:,} files"
                    )
                target = folder.joinpath(*_safe_parts(member, path))
                (target if member.isdir() else target.parent).mkdir(parents=True, exist_ok=True)
                if source := archive.extractfile(member):
                    with target.open("wb") as file:
                        shutil.copyfileobj(source, file)
            _check_end(archive)
    except (tarfile.TarError, EOFError, zlib.error, gzip.BadGzipFile, FileExistsError):
        raise UserError(f"{path} is damaged or cut short; delete it and try again") from None


def _safe_parts(member: tarfile.TarInfo, archive: Path) -> tuple[str, ...]:
    name = PureWindowsPath(member.name)  # It knows both kinds of slash, and drives.
    if name.anchor or ".." in name.parts or any(":" in part[:2] for part in name.parts):
        raise UserError(f"{archive} is refused: {member.name!r} would land outside its folder")
    if not (member.isfile() or member.isdir()):
        raise UserError(f"{archive} is refused: {member.name!r} is a link or a device")
    return name.parts


def _check_end(archive: tarfile.TarFile) -> None:
    """`tarfile` takes a damaged or missing header for the end. The real end is blocks of zeros."""
    stream = archive.fileobj
    last_header = stream.tell() - archive.offset
    if last_header < tarfile.BLOCKSIZE or any(stream.read(2**20)):
        raise tarfile.ReadError
