"""The user's own images, in whatever layout they have."""

from dataclasses import replace
from pathlib import Path

from ppcomo.data.layout import find_data
from ppcomo.data.source import SOURCES, Found, Request, Source, split_of_section
from ppcomo.utils.settings import Location


@SOURCES.register
class ImageFolder(Source):
    """The folder, list or table in `Global.data_dir`; or this section's own, in `image_root`."""

    image_root: Location | None = None

    standard_split = False

    def place(self, data_dir: Path) -> Path:
        return self.image_root or data_dir

    def find(self, request: Request) -> Found:
        found = find_data(self.place(request.data_dir), request, one_split=bool(self.image_root))
        if not self.image_root or len(found.readers) > 1:
            return found
        [reader], split = found.readers.values(), split_of_section(request, self.image_root)
        return replace(found, readers={split: reader}, origins={split: self.image_root.name})
