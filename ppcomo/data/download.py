"""Fetching a data set's files."""

import logging
from dataclasses import dataclass
from pathlib import Path

from ppcomo.errors import UserError

log = logging.getLogger(__name__)
TIMEOUT_SECONDS = 30


@dataclass(frozen=True)
class Download:
    url: str
    checksum: str | None
    """Such as `md5:eb90...`."""

    @property
    def file_name(self) -> str:
        return self.url.rpartition("/")[2]

    def fetch(self, folder: Path) -> Path:
        """The file in `folder`. A download gets that name only once it is whole and verified."""
        if (path := folder / self.file_name).exists():
            return path
        import pooch

        log.info("Downloading %s to %s", self.url, folder)
        pooch.get_logger().setLevel(logging.WARNING)
        downloader = pooch.HTTPDownloader(progressbar=True, timeout=TIMEOUT_SECONDS)
        try:
            pooch.retrieve(self.url, self.checksum, self.file_name, folder, downloader=downloader)
        except (OSError, ValueError) as error:
            reason = "its checksum is wrong" if type(error) is ValueError else type(error).__name__
            raise UserError(
                f"could not download {self.url} ({reason}). Try again, or fetch it yourself and "
                f"put it in {folder}. Global.data_dir or $PPCOMO_DATA picks another folder."
            ) from None
        return path
