"""Downloading a data set's files, and unpacking them. Nothing is ever seen half-written."""

import gzip
import logging
import shutil
import tarfile
import zlib
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath

from filelock import FileLock, Timeout

from ppcomo.utils.errors import UserError
from ppcomo.utils.files import write_whole

log = logging.getLogger(__name__)
TIMEOUT_SECONDS = 30
INTERNET_ARCHIVE = "https://web.archive.org/web"
MAX_BYTES = 16 * 2**30
MAX_MEMBERS = 500_000
"""Three times and five times what Food-101, the largest data set here, holds."""


@dataclass(frozen=True)
class Download:
    """One published file: a tar archive, or a list that is used as it is."""

    url: str
    checksum: str | None
    """Such as `md5:eb90...`."""
    snapshot: str | None = None
    """The timestamp of a copy in the Internet Archive, which is tried if `url` fails."""
    contents: Sequence[str] = ()
    """Patterns of what it puts in the data set's folder."""
    top_folder: str = ""
    """The archive's, where that is the data set's folder."""

    @property
    def file_name(self) -> str:
        return self.url.rpartition("/")[2]

    @property
    def addresses(self) -> list[str]:
        # `id_` asks for the file itself, without the archive's frame around it.
        mirror = [f"{INTERNET_ARCHIVE}/{self.snapshot}id_/{self.url}"] if self.snapshot else []
        return [self.url, *mirror]

    def fetch(self, folder: Path) -> Path:
        """The file in `folder`. One process downloads it, and any others wait for that."""
        if (path := folder / self.file_name).exists():
            return path
        folder.mkdir(parents=True, exist_ok=True)
        lock = FileLock(folder / f".{self.file_name}.lock")
        try:
            lock.acquire(blocking=False)
        except Timeout:
            log.info("Waiting for another process to download %s", path)
            lock.acquire()
        try:
            if not path.exists():
                self._download(folder)
        finally:
            with suppress(OSError):  # On Windows an open file stays, and filelock deletes it.
                Path(lock.lock_file).unlink()
            lock.release()
        return path

    def _download(self, folder: Path) -> None:
        """A download gets its name only once it is whole and verified."""
        import pooch

        pooch.get_logger().setLevel(logging.WARNING)
        downloader = pooch.HTTPDownloader(progressbar=True, timeout=TIMEOUT_SECONDS)
        failures = []
        for url in self.addresses:
            log.info("Downloading %s to %s", url, folder)
            try:
                pooch.retrieve(url, self.checksum, self.file_name, folder, downloader=downloader)
                return
            except (OSError, ValueError) as error:
                failures.append(f"{url} ({_reason(error)})")
        raise UserError(
            f"could not download {' or '.join(failures)}. Try again, or fetch it yourself and "
            f"put it in {folder}. Global.data_dir or $PPCOMO_DATA picks another folder."
        )

    def is_installed(self, root: Path) -> bool:
        whole = not _staging_folder(root, self.file_name).exists()
        return whole and all(any(root.glob(pattern)) for pattern in self.contents)

    def install(self, file: Path, root: Path) -> None:
        if file.name in self.contents:
            with file.open("rb") as source, write_whole(root / file.name) as target:
                shutil.copyfileobj(source, target)
            return
        log.info("Unpacking %s into %s", file, root)
        unpack(file, root, self.top_folder)
        if not self.is_installed(root):
            raise UserError(f"{file} is not the published archive: it lacks {self.contents[0]}")


def _reason(error: Exception) -> str:
    if (response := getattr(error, "response", None)) is not None:
        return f"HTTP {response.status_code} {response.reason}"
    if type(error) is ValueError:
        return "its checksum is wrong"
    return getattr(error, "strerror", None) or type(error).__name__


def _staging_folder(folder: Path, archive_name: str) -> Path:
    """While this exists, what the archive has put into `folder` is not yet whole."""
    return folder / f".{archive_name}.unpacking"


def unpack(archive: Path, folder: Path, inside: str = "") -> None:
    """Put what the archive holds under `inside` into `folder`, replacing nothing that is there."""
    staging = _staging_folder(folder, archive.name)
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
            # `tarfile` takes a damaged or missing header for the end. The real end is zeros.
            stream = archive.fileobj
            if stream.tell() - archive.offset < tarfile.BLOCKSIZE or any(stream.read(2**20)):
                raise tarfile.ReadError
    except (tarfile.TarError, EOFError, zlib.error, gzip.BadGzipFile, FileExistsError):
        raise UserError(f"{path} is damaged or cut short; delete it and try again") from None


def _safe_parts(member: tarfile.TarInfo, archive: Path) -> tuple[str, ...]:
    name = PureWindowsPath(member.name)  # It knows both kinds of slash, and drives.
    if name.anchor or ".." in name.parts or any(":" in part[:2] for part in name.parts):
        raise UserError(f"{archive} is refused: {member.name!r} would land outside its folder")
    if not (member.isfile() or member.isdir()):
        raise UserError(f"{archive} is refused: {member.name!r} is a link or a device")
    return name.parts
