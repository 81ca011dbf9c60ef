"""HTML pages that need no other file, and in which users' text stays text."""

from base64 import b64encode
from pathlib import Path

import jinja2

from ppcomo.utils.files import write_text
from ppcomo.utils.pages.fonts import web_font, with_code_points


def write_page(path: Path, template: Path, **values: object) -> None:
    """`template` may use those beside it, and extend base.html, which needs a `title`."""
    loader = jinja2.FileSystemLoader([template.parent, Path(__file__).parent])
    environment = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True)
    environment.filters["data_uri"] = _data_uri
    render = environment.get_template(template.name).render
    page = render(values)
    if font := web_font(page):
        page = render(values, web_font=font)
    write_text(path, with_code_points(page))


def _data_uri(content: bytes, mime: str) -> str:
    return f"data:{mime};base64,{b64encode(content).decode()}"
