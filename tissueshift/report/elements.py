"""The parts of a page. Each function takes plain text, unless it says otherwise, and returns escaped HTML."""

import base64
import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from html import escape
from typing import Any
from urllib.parse import quote

from tissueshift.report.assets import read_script, read_style, render_security_policy

_UNITS = {"mm": "mm", "ml": "mL", "percent": "%", "degrees": "°"}


@dataclass(frozen=True)
class EncodedImage:
    """An encoded image file."""

    content: bytes
    kind: str  # "jpeg" or "png"

    def to_html(self) -> str:
        return f'<img alt="" src="data:image/{self.kind};base64,{base64.b64encode(self.content).decode()}">'


@dataclass(frozen=True)
class Link:
    text: str
    address: str  # relative to the page


@dataclass(frozen=True)
class Markup:
    html: str  # already escaped


class ViewerMarkup(Markup):
    """The interactive viewer, which is neither printed nor shown without JavaScript."""


type PageFigure = EncodedImage | Markup | Sequence[Mapping[str, Any]]  # the last is a table, by rows


def render_document(title: str, body: str, footer: str = "") -> str:
    """Return a whole page with the HTML `body`. `footer` is printed on every sheet, beside the page number."""
    css_footer = "".join(char if char.isalnum() else f"\\{ord(char):06x}" for char in footer)
    return f"""<!doctype html>
<html lang="en"><head><meta charset="utf-8">{render_security_policy()}
<meta name="viewport" content="width=device-width, initial-scale=1"><title>{escape(title)}</title>
<style>{read_style()}@page {{ @bottom-left {{ content: "{css_footer}" }} }}</style></head><body>
<h1>{escape(title)}</h1>
{body}
<script type="module">{read_script()}</script>
</body></html>
"""


def render_section(heading: str, *parts: str) -> str:
    """Return `heading` above the HTML `parts`, or nothing if all of them are empty."""
    return f"<section><h2>{escape(heading)}</h2>{''.join(parts)}</section>\n" if any(parts) else ""


def render_paragraph(text: str) -> str:
    return f"<p>{escape(text)}</p>"


def render_list(sentences: Iterable[str]) -> str:
    """Return a bulleted list, or nothing if there are no `sentences`."""
    items = "".join(f"<li>{escape(sentence)}</li>" for sentence in sentences)
    return items and f"<ul>{items}</ul>"


def render_banner(is_ok: bool, headline: str, sentences: Iterable[str] = ()) -> str:
    """Return a green or red box with `headline` and a list of `sentences`."""
    status = "ok" if is_ok else "review"
    return f'<div class="status {status}"><p><b>{escape(headline)}</b></p>{render_list(sentences)}</div>'


def render_verdict(is_ok: bool, text: str) -> Markup:
    """Return `text` as a green or red table cell."""
    return Markup(f'<b class="verdict {"ok" if is_ok else "review"}">{escape(text)}</b>')


def render_figures(figures: Mapping[str, PageFigure]) -> str:
    """Return `figures`, which are keyed by their captions."""
    parts = []
    for caption, figure in figures.items():
        caption_html = f"<figcaption>{escape(caption)}</figcaption>"
        if isinstance(figure, EncodedImage | Markup):
            content = figure.html if isinstance(figure, Markup) else figure.to_html()
            parts.append(f'<figure class="picture">{content}{caption_html}</figure>')
        elif figure:
            parts.append(f"<figure>{caption_html}{render_table(figure)}</figure>")
    return "".join(parts)


def render_table(rows: Sequence[Mapping[str, Any]]) -> str:
    """Return a table whose columns are the keys of the first of `rows`. Floats are given with one decimal."""
    if not rows:
        return ""

    def render_cell(cell: object) -> str:
        if isinstance(cell, float):
            return f'<td class="number">{round(cell, 1) + 0:.1f}</td>'
        return f"<td>{render_value(cell)}</td>"

    def render_heading(key: str) -> str:
        is_number = any(isinstance(row.get(key), float) for row in rows)
        return f"<th{' class="number"' * is_number}>{_format_label(key)}</th>"

    head = "".join(map(render_heading, rows[0]))
    body = "".join(f"<tr>{''.join(map(render_cell, row.values()))}</tr>" for row in rows)
    return f'<table class="rows"><thead><tr>{head}</tr></thead>{body}</table>'


def render_value(value: object, max_item_count: int | None = None) -> str:
    """Return a value of JSON, with a table for each mapping. Each mapping and list is cut at `max_item_count`."""
    if value is None:
        return ""
    if isinstance(value, Markup):
        return value.html
    if isinstance(value, Link):
        return f'<a href="{quote(value.address)}">{escape(value.text)}</a>'
    if not isinstance(value, Mapping | list | tuple):
        return f"{value:.4g}" if isinstance(value, float) else escape(str(value))
    ellipsis = " …" * (max_item_count is not None and len(value) > max_item_count)
    if isinstance(value, Mapping):
        rows = (
            f"<tr><th>{_format_label(key)}</th><td>{render_value(entry, max_item_count)}</td></tr>"
            for key, entry in itertools.islice(value.items(), max_item_count)
        )
        return f"<table>{''.join(rows)}</table>{ellipsis}"
    return " ".join(render_value(item, max_item_count) for item in value[:max_item_count]) + ellipsis


def _format_label(key: str) -> str:
    stem, _, unit = key.rpartition("_")
    return escape(f"{stem} ({_UNITS[unit]})" if stem and unit in _UNITS else key).replace("_", " ")
