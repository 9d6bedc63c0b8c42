"""CSV, TSV and xlsx give each cell as it was typed, however they were saved."""

import csv
import gzip
from datetime import date, datetime, time
from io import StringIO

import pytest
import xlsxwriter

from internvl_train.errors import UserError
from tests.data.sources.reading_back import exchanges_of, index_of, write_files
from tests.data.writers import serving

HEADER = ["Image", "Question", "Answer"]
ROWS = [
    ("a.png", "Code?", "007"),
    ("a.png", "Total, in €?", "1.50"),
    ("b.png", 'Is it "NA"; or\tnot?', "NA"),
    ("b.png", "地址？", "1 Main St\n  Town"),
]


@pytest.fixture
def read(tmp_path):
    write_files(tmp_path, {"a.png": None, "b.png": None})

    def read_file(name, content=None, **settings):
        if content is not None:
            write_files(tmp_path, {name: content})
        return index_of(tmp_path / name, tmp_path / ".cache", **settings)

    return read_file


def as_csv(rows, **dialect):
    csv.writer(file := StringIO(), **dialect).writerows(rows)
    return file.getvalue()


PLAIN = as_csv([HEADER, *ROWS])
SAVED = {
    "plain.csv": PLAIN,
    "excel.CSV": PLAIN.replace("St\n", "St\r\n").encode("utf-8-sig"),
    "mac.csv": as_csv([HEADER, *ROWS], lineterminator="\r", quoting=csv.QUOTE_ALL),
    "german.csv": "sep=;\n" + as_csv([HEADER, *ROWS], delimiter=";"),
    "tabs.tsv": as_csv([HEADER, *ROWS], delimiter="\t"),
    "unicode.txt": as_csv([HEADER, *ROWS], delimiter="\t").encode("utf-16"),
    "titled.csv": as_csv([["Labels", "", ""], [], HEADER, ROWS[0], ["", " ", ""], *ROWS[1:], []]),
    "indexed.csv": as_csv([["", *HEADER, ""], *([number, *cells, ""] for number, cells in enumerate(ROWS))]),
    "joined.csv": as_csv([HEADER, *ROWS[:2], HEADER, *ROWS[2:]]),
    "packed.csv.gz": gzip.compress(PLAIN.encode()),
}


@pytest.mark.parametrize("name", SAVED)
def test_a_csv_file_reads_alike_however_it_was_saved(read, name):
    index = read(name, SAVED[name])
    assert exchanges_of(index) == ROWS
    assert not list(index.skipped())


def test_a_table_may_be_on_a_server(tmp_path, read):
    read("plain.csv", PLAIN)
    with serving(tmp_path) as server:
        assert exchanges_of(index_of(f"{server.url}/plain.csv", tmp_path / "other")) == ROWS


def test_files_that_were_typed_or_joined_by_a_script(read):
    assert exchanges_of(read("a.csv", 'image, question, answer\na.png, "Why, then?", So')) == [
        ("a.png", "Why, then?", "So")
    ]
    assert exchanges_of(read("a.tsv", 'image\tquestion\tanswer\na.png\t?\t"Go" he said\n')) == [
        ("a.png", "?", '"Go" he said')
    ]


def test_a_code_page_is_never_guessed(read):
    content = "image,question,answer\na.png,Où?,Ici".encode("cp1252")
    with pytest.raises(UserError, match=r"a.csv: it is not in UTF-8.*`encoding`"):
        read("a.csv", content)
    assert exchanges_of(read("a.csv", encoding="cp1252")) == [("a.png", "Où?", "Ici")]


def test_rows_are_numbered_as_a_spreadsheet_does_and_all_that_is_left_out_is_said(read):
    content = 'Bills\nScan,Total,Shop\na.png,"1\n2",x\n\nb.png,1,50,x\nb.png,,x\n'
    index = read("a.csv", content, columns={"image": "scan", "answer": "Total"}, prompt="Total?")
    assert exchanges_of(index) == [("a.png", "Total?", "1\n2")]
    assert [(skip.row, skip.reason[:16]) for skip in index.skipped()] == [
        (5, "it has 4 cells f"),
        (6, "no answer to lea"),
    ]
    assert "leaves out 1 row above" in index.notes[0]
    assert "not used: `Shop`" in index.notes[1]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", 'image,question,answer\na.png,?,x\na.png,"open,x\nb.png,?,x\n', "row 3 has a quote"),
        ("a.csv", "a.png,A cat.\nb.png,A dog.\n", "no header"),
        ("a.csv", "image,answer,Answer\n", "two of its columns"),
        ("a.xlsx", PLAIN, "no xlsx workbook"),
        ("a.xls", b"\xd0\xcf\x11\xe0\0\0", "Save it as xlsx or CSV"),
    ],
)
def test_a_file_that_is_no_sound_table_is_refused(read, name, content, message):
    with pytest.raises(UserError, match=f"{name}: .*{message}"):
        read(name, content)


def write_sheet(workbook, rows, name=None, corner=(0, 0)):
    sheet = workbook.add_worksheet(name)
    for number, cells in enumerate(rows):
        sheet.write_row(corner[0] + number, corner[1], cells)
    return sheet


def test_a_workbook_gives_the_sheet_that_has_rows_and_says_so(tmp_path, read):
    with xlsxwriter.Workbook(tmp_path / "a.xlsx") as workbook:
        write_sheet(workbook, [["How to label", "Be careful"]], "Help")
        write_sheet(workbook, [HEADER, *ROWS], "May", corner=(2, 1))
        write_sheet(workbook, [HEADER, ROWS[0]], "June")
    index = read("a.xlsx")
    assert exchanges_of(index) == ROWS
    assert index.samples["row"].tolist() == [4, 5, 6, 7]
    assert "`May` is read, and not Help, June" in index.notes[0]
    assert exchanges_of(read("a.xlsx", sheet="June")) == ROWS[:1]
    with pytest.raises(UserError, match="no sheet `July`"):
        read("a.xlsx", sheet="July")


SHOWN = [
    (7, "General", "7"),
    (0.1 + 0.2, "General", "0.3"),
    (4006381333931, "General", "4006381333931"),
    (7, "000", "007"),
    (1.5, "0.00", "1.50"),
    (2.675, "0.00", "2.68"),
    (0.5, "#.0#", ".5"),
    (-1234.5, "#,##0.00", "-1,234.50"),
    (-1234.5, '"$"#,##0.00_);[Red]\\("$"#,##0.00\\)', "($1,234.50)"),
    (12, "#,##0.00\\ [$€-407]", "12.00 €"),
    (9.9, '_("$"* #,##0.00_);_("$"* \\(#,##0.00\\);_("$"* "-"??_);_(@_)', "$9.90"),
    (1234.5, 44, "$1,234.50"),
    (date(2031, 3, 4), 31, "2031-03-04"),
    (0.125, "0.0%", "12.5%"),
    (55512, "000-0000", "005-5512"),
    (True, "General", "TRUE"),
    (date(2031, 3, 4), 14, "2031-03-04"),
    (date(2031, 3, 4), "dd/mm/yyyy", "04/03/2031"),
    (date(2031, 3, 4), "d-mmm-yy", "4-Mar-31"),
    (date(2031, 3, 4), 'yyyy"年"m"月"d"日"', "2031年3月4日"),
    (datetime(2031, 3, 4, 17, 5), "yyyy-mm-dd hh:mm:ss", "2031-03-04 17:05:00"),
    (time(17, 5), "h:mm AM/PM", "5:05 PM"),
]


def test_a_cell_gives_what_the_spreadsheet_shows(tmp_path, read):
    with xlsxwriter.Workbook(tmp_path / "a.xlsx") as workbook:
        sheet = write_sheet(workbook, [["answer", "image", "question"]])
        for number, (value, number_format, _) in enumerate(SHOWN, 1):
            sheet.write_row(number, 0, [value, "a.png", "?"], workbook.add_format({"num_format": number_format}))
    assert [answer for *_, answer in exchanges_of(read("a.xlsx"))] == [shown for *_, shown in SHOWN]


def test_merged_cells_formulas_and_errors(tmp_path, read):
    with xlsxwriter.Workbook(tmp_path / "a.xlsx") as workbook:
        sheet = write_sheet(workbook, [[*HEADER, "Check"], *([None, f"{number}?"] for number in range(4))])
        sheet.merge_range("A2:A4", "a.png")
        sheet.write_formula("C2", "=1+1", value=2)
        sheet.write_formula("D2", "=1/0", value="#DIV/0!")
        sheet.write_formula("C3", "=NA()", value="#N/A")
        sheet.write("C4", "Line\r\nbreak")
        sheet.write("A5", "b.png")
        sheet.write("C5", 0.5, workbook.add_format({"num_format": "# ?/?"}))
    index = read("a.xlsx")
    assert exchanges_of(index) == [("a.png", "0?", "2"), ("a.png", "2?", "Line\nbreak")]
    assert [skip.row for skip in index.skipped() if "make it a text" in skip.reason] == [3, 5]


def test_pictures_pasted_into_a_workbook_are_not_lost_in_silence(tmp_path, read):
    with xlsxwriter.Workbook(tmp_path / "a.xlsx") as workbook:
        write_sheet(workbook, [HEADER, ["", "?", "x"]]).insert_image("A2", tmp_path / "a.png")
    with pytest.raises(UserError, match="pictures in a workbook are not read"):
        read("a.xlsx")
