import pytest

from training import UserError
from training.data import table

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
        return [row.cells for row in table.read(tmp_path / "t.csv", columns)]

    return write_and_read


@pytest.mark.parametrize(
    "text",
    [
        'path,label\n"a,1.png",größe\nb.png,7',
        "path;label\r\na,1.png;größe\r\n;\r\n\r\nb.png;7\r\n;\r\n",
        'path\tlabel\r"a,1.png"\tgröße\rb.png\t7\r',
        "sep=;\nLabels of March, by class;;\n\n;File_Name; CLASS ;note\n;a,1.png; größe\xa0;x\n;b.png;7\n",
        '"Label", "Path",,\n"größe", "a,1.png",,\nLabel,Path\n7,b.png,,,\n',
    ],
)
def test_layouts_read_alike(text, read):
    assert read(text) == CLEAN


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"])
def test_encodings_read_alike(encoding, read, capsys):
    assert read("path;label\r\na,1.png;größe\r\nb.png;7\r\n", encoding) == CLEAN
    assert ("read as Windows-1252" in capsys.readouterr().err) == (encoding == "cp1252")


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
        ('path,label\n"a\nb",1\nc,\n', "line 4: 'label' is empty"),
        ("path,label\na,1.png,cat\n", "line 2: there are 3 cells under 2 headings"),
        ('path,label\na,1\nb,"2\nc,3\n', "line 3: a quoted cell does not end"),
        ("PK\x03\x04", "is a workbook"),
        ("GIF89a\0\0", "not a text table"),
    ],
)
def test_what_cannot_be_read_is_explained(text, message, read):
    with pytest.raises(UserError, match=message):
        read(text)


def test_utf8_with_one_bad_byte_is_refused_with_its_line(tmp_path):
    (tmp_path / "t.csv").write_bytes("path,label\ngröße.png,café\n".encode() + b"b\xff.png,na\xc3\xafve\n")
    with pytest.raises(UserError, match="damaged at line 3"):
        table.read(tmp_path / "t.csv", COLUMNS)
