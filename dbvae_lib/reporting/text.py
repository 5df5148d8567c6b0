"""Sentences that describe results, and their display in a notebook. All text is escaped in HTML."""

import html
import os
from collections.abc import Iterable, Mapping
from typing import Any

import pandas as pd
from IPython.display import DisplayHandle, display
lazy from ipywidgets import HTML

from dbvae_lib.evaluation.metrics import find_metric, format_metric_label
from dbvae_lib.utils.progress import UNATTENDED

NO_MATH_CLASSES = "tex2jax_ignore mathjax_ignore"  # stop Jupyter from rendering $...$ as a formula
_DATASET_NAMES = {
    "sample": "MovieLens sample",
    "ml-1m": "ML-1M",
    "ml-20m": "ML-20M",
    "alishop-7c": "AliShop-7C",
    "amazon-book": "Amazon-book",
    "kuairec-likes": "KuaiRec",
    "coat": "Coat",
}

type MimeBundle = dict[str, str]


def format_dataset_name(dataset: str) -> str:
    return _DATASET_NAMES.get(dataset, dataset)


def join_names(names: Iterable[object], default: str = "none") -> str:
    """Return "A, B and C", or `default` if `names` is empty."""
    *others, last = [str(name) for name in names] or [default]
    return f"{', '.join(others)} and {last}" if others else last


def format_analysis_commits(results: Iterable[pd.DataFrame]) -> str:
    """Name the commits behind `results` of `Study.analyse`, which may be older than those of the runs."""
    origins = dict.fromkeys(origin for result in results for origin in result.attrs["commit"].items())
    commits = [f"{commit} on {format_dataset_name(dataset)}" for dataset, commit in origins]
    return f"It was run with the code of {join_names(commits)}."


def format_test_result(comparison: pd.Series) -> str:
    """Format one row of `dv.compare` as a sentence."""
    model, reference, metric = comparison["model"], comparison["against"], format_metric_label(comparison["metric"])
    if pd.isna(comparison["p"]):
        return f"There are too few users to test {model} against {reference} in {metric}."
    direction = "above" if comparison["difference"] > 0 else "below"
    relation = f"significantly {direction}" if comparison["significant"] else "not significantly different from"
    interval = "{difference:+z.3f}, 95% interval {low:+z.3f} to {high:+z.3f}".format(**comparison)
    if not comparison["significant"] and comparison["low"] * comparison["high"] > 0:
        interval += " before the correction for multiple comparisons"
    return f"{model} is {relation} {reference} in {metric} ({interval})."


def format_comparison(comparisons: pd.DataFrame) -> str:
    """Describe the `against` model of one metric's rows of `dv.compare`: "beats A, and loses to B and C"."""
    is_significant, is_above = comparisons["significant"], comparisons["difference"] < 0
    is_untested = comparisons["p"].isna()
    is_higher_better = all(
        metric.better == "higher" for metric in filter(None, map(find_metric, comparisons["metric"]))
    )
    above, below = ("beats", "loses to") if is_higher_better else ("is significantly above", "is significantly below")
    masks = {
        above: is_significant & is_above,
        below: is_significant & ~is_above,
        "is not significantly different from": ~is_significant & ~is_untested,
        "has too few users for a test against": is_untested,
    }
    clauses = [f"{verb} {join_names(comparisons.loc[mask, 'model'])}" for verb, mask in masks.items() if mask.any()]
    *others, last = clauses or ["has nothing to be compared with"]
    return f"{', '.join(others)}, and {last}" if others else last


def format_change(first: float, last: float, digits: int = 2) -> str:
    """Describe a change, rounded to `digits`: "falls from 0.53 to 0.50".

    A bias such as popularity lift is best at 0, so a change of sign that contradicts the verb is noted.
    """
    if pd.isna(first) or pd.isna(last):
        return "was not measured"
    start, end = (f"{value:z.{digits}f}" for value in (first, last))
    if start == end:
        return f"stays at {start}"
    magnitude_change = abs(float(end)) - abs(float(start))
    if last > first:
        return f"rises from {start} to {end}" + (" (no further from 0)" if magnitude_change <= 0 else "")
    return f"falls from {start} to {end}" + (" (no closer to 0)" if magnitude_change >= 0 else "")


def format_paragraph(text: str) -> str:
    return f'<p class="{NO_MATH_CLASSES}">{html.escape(text)}</p>' if text else ""


def make_text_bundle(text: str, dataset: str | None = None) -> MimeBundle:
    if dataset is None:
        return {"text/html": format_paragraph(text), "text/plain": text}
    name = format_dataset_name(dataset)
    paragraph = f'<p class="{NO_MATH_CLASSES}"><b>{html.escape(name)}.</b> {html.escape(text)}</p>'
    return {"text/html": paragraph, "text/plain": f"{name}. {text}"}


def display_text(text: str, dataset: str | None = None) -> None:
    """Display `text` as a paragraph that starts with the name of `dataset`, if one is given."""
    if text:
        display(make_text_bundle(text, dataset), raw=True)


def display_not_run(subject: str, reasons: Mapping[str, str]) -> None:
    """Display why `subject` was not run. `reasons` maps each data set to a message."""
    for reason in dict.fromkeys(reasons.values()):
        names = [format_dataset_name(dataset) for dataset in reasons if reasons[dataset] == reason]
        display_text(f"Not run on {join_names(names)}: {subject}. {reason}")


def display_widget(widget: Any, fallback_text: str) -> None:
    """Display `widget`. A static page shows `fallback_text` instead."""
    display(widget._repr_mimebundle_() | {"text/plain": fallback_text}, raw=True)


class Answer:
    """A placeholder output at the top of a notebook, which a later cell updates.

    In an interactive session it is a widget, whose text is in the kernel. An ordinary output would stop receiving
    updates after a browser reload, and be saved with an outdated answer.
    """

    def __init__(self) -> None:
        placeholder = _make_blockquote([make_text_bundle("Run all cells, and the answer appears here.")])
        self._handle = DisplayHandle()
        self._widget = None if UNATTENDED in os.environ else HTML(wrap_as_output(placeholder["text/html"]))
        if self._widget:
            display_widget(self._widget, "The answer is at the end of this notebook.")
        else:
            self._handle.display(placeholder, raw=True)

    def update(self, texts_by_dataset: Mapping[str, str]) -> None:
        """Display the texts in the placeholder and in the current cell."""
        paragraphs = [make_text_bundle(text, dataset) for dataset, text in texts_by_dataset.items()]
        bundle = _make_blockquote(paragraphs or [make_text_bundle("The required runs are missing; see below.")])
        if self._widget:
            self._widget.value = wrap_as_output(bundle["text/html"])
        else:
            self._handle.update(bundle, raw=True)
        display(bundle, raw=True)


def wrap_as_output(markup: str) -> str:
    """Apply JupyterLab's style sheet for outputs to the contents of a widget."""
    return f'<div class="jp-RenderedHTMLCommon">{markup}</div>'


def _make_blockquote(paragraphs: list[MimeBundle]) -> MimeBundle:
    markup, text = ("\n".join(bundle[mime_type] for bundle in paragraphs) for mime_type in ("text/html", "text/plain"))
    return {"text/html": f"<blockquote>{markup}</blockquote>", "text/plain": text}
