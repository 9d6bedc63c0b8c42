"""Writes the HTML pages. Each is one file that has no script, and loads nothing from outside."""

import base64
from pathlib import Path
from typing import Any, NamedTuple

from internvl_train.errors import UserError
from internvl_train.io.atomic import atomic_file


class PageKind(NamedTuple):
    template: str
    # A page's title ends with this, by which an earlier page of the kind is known.
    title: str


DATA_REPORT = PageKind("page.html", "data report")
COMPARISON = PageKind("comparison.html", "comparison of runs")
AUDIT = PageKind("audit.html", "audit of data")
WORST_ANSWERS = PageKind("worst_answers.html", "worst answers")


def check_page_path(path: Path, kind: PageKind) -> None:
    """Refuse a path at which the page would replace anything but an earlier one of its kind."""
    if path.suffix.lower() not in (".html", ".htm"):
        raise UserError(f"--output: {path} would be replaced by a web page. Give a name that ends in .html.")
    if path.exists() and f": {kind.title}</title>".encode() not in path.read_bytes():
        raise UserError(f"{path}: is not a report of this kind, and would be replaced. Name a new file with --output.")


def write_page(path: Path, kind: PageKind, filters: dict[str, Any], **values: Any) -> None:
    """Fill in the kind's template. All values are escaped, so users' text stays text."""
    from jinja2 import Environment, PackageLoader, StrictUndefined

    environment = Environment(
        loader=PackageLoader(__package__, ""),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"number": "{:,}".format, "percent": "{:.1%}".format, **filters}
    page = environment.get_template(kind.template).render(kind=kind.title, **values)
    with atomic_file(path) as file:
        file.write(page.encode(errors="backslashreplace"))


def data_url(image_format: str, content: bytes) -> str:
    return f"data:image/{image_format};base64,{base64.b64encode(content).decode()}"
