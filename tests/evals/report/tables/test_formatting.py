"""Number formatting."""

from evals.report.tables.formatting import format_change, format_number


def test_large_relative_change_is_printed_as_a_factor():
    assert list(map(format_change, (0.106, 24, 5.2e20))) == ["+10.6%", "25x", "5.2e+20x"]


def test_negative_zero_is_printed_as_zero():
    assert [format_number(-1e-6, format_spec) for format_spec in (".3f", "+.0%")] == [
        "0.000",
        "+0%",
    ]
