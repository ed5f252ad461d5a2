"""What the commands write to a file, and when they refuse to."""

import csv
from datetime import datetime

import duckdb
import openpyxl
import pyarrow as pa
import pytest

from promlake.common.errors import BadInputError, IncompleteAnswerError, OverLimitError
from promlake.query.client.result_table import summary_of
from promlake.query.sql.messages import Summary
from promlake.server.commands import spreadsheet
from promlake.server.commands.output import OutputFormat, ResultWriter

TEXTS = ["=1+1", "{=SUM(A1)}", "http://example.invalid", "007", 'a\tb\n"é"', "<r><t>&</t></r>"]


def write(path, table, wanted=None, summary=None):
    ResultWriter(wanted, path).write_rows(table.to_reader(), summary)


def test_in_xlsx_text_stays_text(tmp_path):
    write(tmp_path / "week.xlsx", pa.table({"=name": TEXTS}))
    cells = [cell for (cell,) in openpyxl.load_workbook(tmp_path / "week.xlsx").active]
    assert [(cell.value, cell.data_type) for cell in cells] == [(text, "s") for text in ["=name", *TEXTS]]


def test_in_xlsx_numbers_and_times_keep_their_values(tmp_path):
    query = """SELECT 1.5::DOUBLE, 'nan'::DOUBLE, 9007199254740991, -3, NULL, true, MAP {'a': 'b'},
        TIMESTAMPTZ '2026-01-31 12:00:00.25+01', DATE '2026-01-31', DATE '1000-01-01'"""
    write(tmp_path / "week.XLSX", duckdb.sql(query).to_arrow_table())
    _, row = openpyxl.load_workbook(tmp_path / "week.XLSX").active.values
    assert row[:7] == (1.5, "NaN", "9007199254740991", -3, None, True, '{"a":"b"}')
    assert row[7:] == (datetime(2026, 1, 31, 11, 0, 0, 250_000), datetime(2026, 1, 31), "1000-01-01")


@pytest.mark.parametrize("column", [range(spreadsheet.MAX_ROWS), ["x" * 32_768]], ids=["rows", "characters"])
def test_what_does_not_fit_a_sheet_is_an_error(tmp_path, column):
    with pytest.raises(OverLimitError, match="an Excel sheet holds at most"):
        write(tmp_path / "week.xlsx", pa.table({"n": column}))
    assert not list(tmp_path.iterdir())


def test_tsv(tmp_path):
    write(tmp_path / "week.tsv", pa.table({"text": TEXTS, "n": range(len(TEXTS))}))
    with (tmp_path / "week.tsv").open(newline="") as file:
        found = list(csv.reader(file, "excel-tab"))
    assert found == [["text", "n"], ["'=1+1", "0"], *([text, str(n)] for n, text in enumerate(TEXTS) if n)]


@pytest.mark.parametrize(
    ("name", "wanted"), [("week.xls", None), ("week.csv.gz", None), ("week.xlsx", OutputFormat.CSV)]
)
def test_a_name_that_promises_another_format_is_refused(tmp_path, name, wanted):
    with pytest.raises(BadInputError, match="--format"):
        ResultWriter(wanted, tmp_path / name)


@pytest.mark.parametrize("wanted", OutputFormat)
@pytest.mark.parametrize("summary", [Summary(truncation="cut"), Summary(gaps="a writer is down")])
def test_part_of_an_answer_is_never_written_to_a_file(tmp_path, wanted, summary):
    with pytest.raises(IncompleteAnswerError, match=summary.warnings[0]):
        write(tmp_path / "out", pa.table({"n": [1]}), wanted, summary)
    assert not list(tmp_path.iterdir())


def test_a_failure_halfway_leaves_the_target_of_a_link_alone(tmp_path):
    def pieces():
        yield b"half"
        raise IncompleteAnswerError("damage")

    (tmp_path / "old.csv").write_text("whole")
    (tmp_path / "link.csv").symlink_to("old.csv")
    with pytest.raises(IncompleteAnswerError):
        ResultWriter(None, tmp_path / "link.csv").write(pieces())
    assert (tmp_path / "link.csv").read_text() == "whole"


def test_annotations_do_not_make_an_answer_partial():
    annotations = [
        "PromQL warning: quantile value should be between 0 and 1",
        "3 more warning annotations omitted",
    ]
    assert summary_of({"warnings": annotations}) == Summary()
    assert summary_of({"warnings": [*annotations, "A new kind of gap."]}).gaps == "A new kind of gap."
