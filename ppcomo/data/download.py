"""Downloading a data set's files."""

import logging
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, Timeout

from ppcomo.utils.errors import UserError

log = logging.getLogger(__name__)
TIMEOUT_SECONDS = 30
INTERNET_ARCHIVE = "https://web.archive.org/web"


@dataclass(frozen=True)
class Download:
    url: str
    checksum: str | None
    """Such as `md5:eb90...`."""
    snapshot: str | None = None
    """The timestamp of a copy in the Internet Archive, which is tried if `url` fails."""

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


def _reason(error: Exception) -> str:
    if (response := getattr(error, "response", None)) is not None:
        return f"HTTP {response.status_code} {response.reason}"
    if type(error) is ValueError:
        return "its checksum is wrong"
    return getattr(error, "strerror", None) or type(error).__name__
