"""Saving a run with its report."""

import re

import pytest

from evals.workflows.saving import save_run
from tests.support.synthetic_runs import SLOW_DECAY, create_synthetic_run


def test_report_is_self_contained_and_escapes_user_text(tmp_path):
    run = create_synthetic_run(
        "../$\\bad{$<b>", SLOW_DECAY, prompt_prefix="<script>alert(1)</script>"
    )
    save_run(run, tmp_path)
    html = (run.folder / "report.html").read_text(encoding="utf-8")
    assert run.folder.parent == tmp_path
    assert "<script" not in html
    assert "&lt;script&gt;alert(1)" in html
    assert "$&lt;b&gt;" in html
    assert {url[:5] for url in re.findall(r'(?:src|href)="([^"#]+)', html)} == {"data:"}
    assert (run.folder / "curves.png").read_bytes().startswith(b"\x89PNG")


def test_interrupted_save_leaves_no_files(tmp_path):
    def write_partial_file(temporary_directory):
        (temporary_directory / "partial").write_text("written")
        assert not list(tmp_path.glob("[!.]*"))
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        save_run(create_synthetic_run("a", SLOW_DECAY), tmp_path, write_partial_file)
    assert not list(tmp_path.iterdir())
