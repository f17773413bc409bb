import bz2
import gzip
import lzma
import zipfile

import openpyxl
import pytest

from training import UserError
from training.data.tables import table, text_file, workbook

COLUMNS = {
    "path": table.Column(("path", "file name")),
    "label": table.Column(("label", "class"), "--label-column"),
    "split": table.Column(("split",), required=False),
}
CLEAN = [{"path": "a,1.png", "label": "größe"}, {"path": "b.png", "label": "7"}]


@pytest.fixture
def read(tmp_path):
    def write_and_read(text, encoding="utf-8", columns=COLUMNS):
        (tmp_path / "t.csv").write_bytes(text.encode(encoding))
        return [row.cells for row in table.Table(tmp_path / "t.csv").rows(columns)]

    return write_and_read


@pytest.mark.parametrize(
    "text",
    [
        'path,label\n"a,1.png",größe\nb.png,7',
        "path;label\r\na,1.png;größe\r\n;\r\n\r\nb.png;7\r\n;\r\n",
        'path\tlabel\r"a,1.png"\tgröße\rb.png\t7\r',
        "sep=;\nLabels of March, by class;;\n\n;File_Name; CLASS ;note\n;a,1.png; größe\xa0;x\n;b.png;7\n",
        '"Label", "Path",,\n"größe", "a,1.png",,\nLabel,Path\n7,b.png,,,\n',
        '"path"\t"label"\n"1"\t"a,1.png"\t"größe"\n"2"\t"b.png"\t7\n',  # as R writes it, with row names
        '"path" "label"\n"x" "a,1.png" "größe"\n"y" "b.png" 7\n',
    ],
)
def test_layouts_read_alike(text, read):
    assert read(text) == CLEAN


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("given", [None, "windows-1251"])
def test_a_mark_gives_the_encoding(encoding, given, tmp_path):
    (tmp_path / "t.csv").write_bytes("\ufeffpath;label\r\na,1.png;größe\r\nb.png;7\r\n".encode(encoding))
    assert [row.cells for row in table.Table(tmp_path / "t.csv", given).rows(COLUMNS)] == CLEAN


@pytest.mark.parametrize(
    ("label", "encoding", "line"),
    [
        ("größe", "cp1252", 3),
        ("żółć", "cp1250", 3),
        ("кошка", "cp1251", 3),
        ("猫", "shift_jis", 3),
        ("ö", "utf-16le", 1),
    ],
)
def test_any_other_encoding_is_refused_until_it_is_named(label, encoding, line, tmp_path):
    (tmp_path / "t.csv").write_bytes(f"path,label\r\na,b\r\nc,{label}\r\n".encode(encoding))
    fault = "has a NUL byte" if encoding == "utf-16le" else "is not UTF-8 text"
    with pytest.raises(UserError, match=f'line {line} {fault}. Save the file as "CSV UTF-8", or .*--encoding'):
        table.Table(tmp_path / "t.csv")
    assert table.Table(tmp_path / "t.csv", encoding).rows(COLUMNS)[1].cells["label"] == label


def test_a_short_table_in_utf8_is_not_taken_for_utf16(read):
    assert read("path,label\nпривет,a\n") == [{"path": "привет", "label": "a"}]


@pytest.mark.parametrize(
    ("body", "paths"),
    [
        ('"say ""hi"""\t1\n"two\nlines"\t0\n', ['say "hi"', "two\nlines"]),
        ('"Hi," he said\t1\nplain\t0\n', ['"Hi," he said', "plain"]),
        ('"opens\t1\ncloses"\t0\n', ['"opens', 'closes"']),
    ],
)
def test_quotes_in_a_tsv_from_a_spreadsheet_or_a_program(body, paths, read):
    assert [row["path"] for row in read("path\tlabel\n" + body)] == paths


def test_a_named_column_and_an_optional_one(read):
    columns = COLUMNS | {"label": COLUMNS["label"].called("Grade 2")}
    assert read("path,label,grade_2,split\na,x,y,\n", columns=columns) == [{"path": "a", "label": "y", "split": ""}]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("\n\n", "is empty"),
        ("path,label\n,\n", "no rows below its header"),
        ("a.png,cat\nb.png,dog\n", "no path column: line 1 has 'a.png', 'cat'. Add a header row"),
        ("Title\npath;grade\na;1\n", "no label column: line 2 has 'path', 'grade'. Name it with --label-column"),
        ("path,label,Class\na,1,2\n", "line 1: 'label' and 'Class' could each be the label column"),
        ("path,label\na,1.png,cat\n", "line 2: there are 3 cells under 2 headings"),
        ('path,label\na,1\nb,"2\nc,3\n', "line 3: a quoted cell does not end"),
        ("PK\x03\x04", "is not an .xlsx file"),
        ('"path","label"\n"a","cat","Ann"\n"b","dog","Bo"\n', "line 2: there are 3 cells under 2 headings"),
        ("GIF89a\0\0", "line 1 has a NUL byte"),
    ],
)
def test_what_cannot_be_read_is_explained(text, message, read):
    with pytest.raises(UserError, match=message):
        read(text)


@pytest.mark.parametrize("mark", ["", "\ufeff"])
@pytest.mark.parametrize("bad", [b"b\xff.png,na\xc3\xafve", b"it\x92s,a"])
def test_utf8_with_one_bad_byte_is_refused_with_its_line(mark, bad, tmp_path):
    (tmp_path / "t.csv").write_bytes(f"{mark}path,label\nthé.png,a\ncrème.png,b\n".encode() + bad)
    with pytest.raises(UserError, match="line 4 is not UTF-8"):
        table.Table(tmp_path / "t.csv")


@pytest.mark.parametrize(("suffix", "library"), [("gz", gzip), ("bz2", bz2), ("XZ", lzma)])
def test_compressed_tables(suffix, library, tmp_path, monkeypatch):
    (path := tmp_path / f"t.csv.{suffix}").write_bytes(
        library.compress("path;label\na,1.png;größe\nb.png;7".encode() + b"\n" * 999)
    )
    assert [row.cells for row in table.Table(path).rows(COLUMNS)] == CLEAN
    monkeypatch.setattr(text_file, "MAX_BYTES", 500)
    with pytest.raises(UserError, match="the limit for a table"):
        table.Table(path)
    path.write_bytes(path.read_bytes()[:30])
    with pytest.raises(UserError, match="cannot be unpacked"):
        table.Table(path)


def test_a_workbook(tmp_path, capsys, monkeypatch):
    book = openpyxl.Workbook()
    book.active.append(["Read me first"])
    sheet = book.create_sheet("Cells")
    for row in (["March"], [], ["Path", "Class", "ID"], ["a,1.png", " größe", 7], [], ["b.png", 7.0, True, "blurred"]):
        sheet.append(row)
    sheet["C4"].number_format = "000"
    book.save(path := tmp_path / "t.xlsx")
    assert table.Table(path).rows(COLUMNS) == [(4, CLEAN[0], {"ID": "007"}), (6, CLEAN[1], {"ID": "TRUE"})]
    assert "the sheet 'Cells'" in capsys.readouterr().err
    for limit in ("MAX_CELLS", "MAX_BYTES"):
        monkeypatch.setattr(workbook, limit, 5)
        with pytest.raises(UserError, match="Save it as CSV"):
            table.Table(path)


def edited_workbook(folder, *changes):
    """One whose text is in a part of its own, as Excel has it. Each change is made to the parts and their names."""
    book = openpyxl.Workbook()
    for row in (["path", "label"], ["CELL", 7]):
        book.active.append(row)
    book.active["B2"].number_format = "000"
    book.save(folder / "first.xlsx")
    with zipfile.ZipFile(folder / "first.xlsx") as source, zipfile.ZipFile(folder / "t.xlsx", "w") as target:
        for name in source.namelist():
            content = source.read(name).decode()
            for old, in_names, in_parts in changes:
                name, content = name.replace(old, in_names), content.replace(old, in_parts)
            target.writestr(name, content)
    return table.Table(folder / "t.xlsx").rows(COLUMNS)[0].cells


@pytest.mark.parametrize(
    ("stored", "shown"),
    [
        ("one_x000D_\ntwo_x000d_", "one\ntwo"),
        ("tab_x0009_bed", "tab\tbed"),
        ("_x005F_x000D_", "_x000D_"),
        ("box005F_1", "box005F_1"),
        ("_xD83D__xDE00_", "\U0001f600"),
    ],
)
def test_a_workbooks_escapes(stored, shown, tmp_path):
    assert edited_workbook(tmp_path, ("CELL", "", stored))["path"] == shown


@pytest.mark.parametrize(
    "change",
    [
        ("styles.xml", "formats.xml", "formats.xml"),
        ("sharedStrings.xml", "words.xml", "words.xml"),
        ("sharedStrings.xml", "SharedStrings.xml", "sharedStrings.xml"),
        ("sheet1.xml", "my sheet.xml", "my%20sheet.xml"),
        ("workbook.xml", "book.xml", "book.xml"),
        ("xl/", "excel/", "excel/"),
        ("spreadsheetml.sharedStrings+xml", "", "xml"),
    ],
)
def test_a_workbooks_parts_are_found_by_their_relationships(change, tmp_path):
    assert edited_workbook(tmp_path, change) == {"path": "CELL", "label": "007"}


def test_a_workbook_that_lacks_a_sheet_is_not_read_without_it(tmp_path):
    with pytest.raises(UserError, match="is damaged"):
        edited_workbook(tmp_path, ("sheet1.xml", "lost.xml", "sheet1.xml"))


@pytest.mark.parametrize(
    ("text", "paths"),
    [
        ('path\na\n""\nc\n""\n', ["a", "", "c", ""]),
        ("path\r\na\r\n\r\nc\r\n\r\n", ["a", "", "c"]),
        ("id,path\n1,\n,\n\n3,c\n,\n", ["", "", "", "c"]),
    ],
)
def test_empty_rows_can_be_kept(text, paths, tmp_path):
    (tmp_path / "t.csv").write_bytes(text.encode())
    rows = table.Table(tmp_path / "t.csv").rows({"path": COLUMNS["path"]}, keep_empty=True)
    assert [row.cells["path"] for row in rows] == paths


def test_a_bad_byte_on_the_only_line_with_accents(tmp_path):
    (tmp_path / "t.csv").write_bytes("path,label\ncafé".encode() + b"\x96,a\n")
    with pytest.raises(UserError, match="line 2 is not UTF-8"):
        table.Table(tmp_path / "t.csv")


def test_two_headings_are_not_taken_for_one(read):
    assert read("path,id\na.png,1\n", columns={"path": table.Column(("path", "path id"))}) == [{"path": "a.png"}]
