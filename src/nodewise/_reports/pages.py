"""Fills the templates in `templates/`. A page is one file, with no script and no link."""

import functools
from typing import TYPE_CHECKING

from .._base import text

if TYPE_CHECKING:
    import jinja2


def render(template: str, title: str, **values: object) -> str:
    return _environment().get_template(template).render(title=title, **values)


def of_text(title: str, plain_text: str) -> str:
    return render("text.html", title, text=plain_text)


@functools.cache
def _environment() -> "jinja2.Environment":
    import jinja2  # It is imported here, because most commands make no page.

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("nodewise._reports"),
        autoescape=True,
        finalize=_spell_out_controls,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters.update(
        byte_size=text.byte_size,
        clip=text.clip,
        counted=text.counted,
        duration=text.duration,
        listed=text.listed,
        spec=format,  # `share|spec(".0%")` is Python's `f"{share:.0%}"`.
    )
    return environment


def _spell_out_controls(value: object) -> object:
    """Every value passes here before it is escaped. A macro's output is HTML already, and must stay that."""
    if hasattr(value, "__html__"):
        return value
    return text.printable(str(value), keep="\n")
