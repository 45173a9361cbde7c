"""The files of a report: a self-contained `report.html`, its plots and its exported tables."""

import base64
from collections.abc import Iterable, Mapping
from pathlib import Path

import jinja2

from evals.report.grid import create_answer_grids, create_color_scale
from evals.report.headline import describe_finding
from evals.report.overview import create_overview_table
from evals.report.plots.files import ImagesByFormat, render_plots
from evals.report.tables.exports import write_tables
from evals.report.tables.runs import ReportSection, collect_report_notes, create_report_sections
from evals.report.tables.table import Table
from evals.runs.comparison_records import Findings

EXPORT_IMAGE_FORMATS = ("png", "pdf", "svg")

_REPRODUCTION_DIRECTORY = "again"
_PLOT_NAMES_BY_SECTION = {
    ReportSection.CURVES: ["curves"],
    ReportSection.RETRAINING: ["retraining"],
    ReportSection.TRADEOFF: ["trade-off"],
    ReportSection.POOLS: ["independence", "interference", "layer-jaccard"],
}


def write_report(output_directory: Path, findings: Findings, include_exports: bool = False) -> None:
    """Write `report.html` and its PNG plots to `output_directory`.

    If `include_exports`, also write the plots as PDF and SVG, and the tables as CSV, Markdown and
    LaTeX.
    """
    tables_by_section = create_report_sections(findings)
    images = render_plots(findings, EXPORT_IMAGE_FORMATS if include_exports else ["png"])
    sections = {}
    for section, tables in tables_by_section.items():
        plot_names = [name for name in _PLOT_NAMES_BY_SECTION.get(section, ()) if name in images]
        if plot_names or tables:
            sections[section] = (plot_names, tables)
    all_tables = [table for tables in tables_by_section.values() for table in tables]
    write_page(
        output_directory,
        Path(__file__).with_name("report.html"),
        images,
        all_tables if include_exports else [],
        runs=findings.runs,
        finding=describe_finding(findings),
        overview=create_overview_table(findings),
        sections=sections,
        notes=collect_report_notes(findings),
        answer_grids=create_answer_grids(findings.runs),
        color_scale=create_color_scale(),
        commands=_create_reproduction_commands(findings),
    )


def write_page(
    output_directory: Path,
    template_path: Path,
    images: Mapping[str, ImagesByFormat],
    exported_tables: Iterable[Table] = (),
    **template_variables: object,
) -> None:
    """Render a Jinja template to `report.html`, and write its images and tables.

    Args:
        output_directory: An existing directory.
        template_path: The template. It may extend `page.html` and import from `table.html`.
        images: The plots by name. Each is written as `NAME.FORMAT`, and the template's `images`
            variable maps its name to a data URL of its PNG.
        exported_tables: The tables to write to the `tables` subdirectory.
        **template_variables: The template's other variables.
    """
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader([template_path.parent, Path(__file__).parent]),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    data_urls = {}
    for name, images_by_format in images.items():
        for image_format, image in images_by_format.items():
            (output_directory / f"{name}.{image_format}").write_bytes(image)
        encoded_png = base64.b64encode(images_by_format["png"]).decode()
        data_urls[name] = f"data:image/png;base64,{encoded_png}"
    if exported_tables:
        write_tables(exported_tables, output_directory / "tables")
    template = environment.get_template(template_path.name)
    html = template.render(images=data_urls, **template_variables)
    (output_directory / "report.html").write_text(html, encoding="utf-8")


def _create_reproduction_commands(findings: Findings) -> list[str]:
    """Return the shell commands that reproduce each run, followed by their comparison.

    The runs write to a new directory, so that the comparison's glob patterns match no other runs.
    """
    commands = []
    for label, run in findings.runs.items():
        for seed_run in run.runs_by_seed.values():
            if command := seed_run.record.command:
                commands.append(f"{command} --out {_REPRODUCTION_DIRECTORY}")
            else:
                commands.append(f"# {label}: no command was recorded")
    if findings.command:
        patterns = dict.fromkeys(
            f"{_REPRODUCTION_DIRECTORY}/*-{record.mechanism}-*"
            for record in findings.records.values()
        )
        commands.append(" ".join([findings.command, *patterns]))
    return commands
