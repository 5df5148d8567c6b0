"""Display and export of the notebooks' tables, figures and text."""

from dbvae_lib.reporting import published
from dbvae_lib.reporting.figures import Z95, make_layer, plot_facets, save_figure, use_style
from dbvae_lib.reporting.result_tables import (
    format_differences,
    format_estimates,
    format_seed_counts,
    make_accuracy_table,
    make_bias_table,
    make_results_table,
    make_settings_table,
)
from dbvae_lib.reporting.tables import Table
from dbvae_lib.reporting.text import (
    Answer,
    display_not_run,
    display_text,
    display_widget,
    format_analysis_commits,
    format_change,
    format_comparison,
    format_dataset_name,
    format_test_result,
    join_names,
    wrap_as_output,
)

__all__ = [
    "Z95",
    "Answer",
    "Table",
    "display_not_run",
    "display_text",
    "display_widget",
    "format_analysis_commits",
    "format_change",
    "format_comparison",
    "format_dataset_name",
    "format_differences",
    "format_estimates",
    "format_seed_counts",
    "format_test_result",
    "join_names",
    "make_accuracy_table",
    "make_bias_table",
    "make_layer",
    "make_results_table",
    "make_settings_table",
    "plot_facets",
    "published",
    "save_figure",
    "use_style",
    "wrap_as_output",
]
