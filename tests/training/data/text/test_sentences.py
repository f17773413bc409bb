import json

import openpyxl
import pytest

from training import UserError
from training.data import tfds
from training.data.reading import Reading
from training.data.text import sentences
from training.data.text.sentences import Example

CLEAN = [Example(('a "good", film',), "1"), Example(("café",), "0")]


@pytest.fixture
def load(tmp_path):
    def write_and_load(content, name="data.csv", encoding="utf-8", **headings):
        (tmp_path / name).write_bytes(content.encode(encoding))
        return sentences.load(str(tmp_path / name), Reading(**headings))

    return write_and_load


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.csv", 'text,label\n"a ""good"", film",1\ncafé,0\n'),
        ("a.csv", 'Reviews of May;\r\n;\r\nLABEL;Sentence\r\n1;"a ""good"", film"\r\n;\r\n0;café\r\n2;Total\r\n'),
        ("a.tsv", 'sentence\tlabel\na "good", film \t1\ncafé\t0\n'),
        ("a.tsv", 'gj04\t1\t\ta "good", film\ngj04\t0\t*\tcafé\n'),
        ("a.jsonl", '{"text": "a \\"good\\", film", "label": 1, "tags": []}\n\n{"label": "0", "text": "café"}\n'),
        ("a.json", json.dumps([{"Text": each.texts[0], "label": int(each.label)} for each in CLEAN], indent=1)),
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_layouts_read_alike(name, text, encoding, load):
    assert load(text, name, encoding).train == CLEAN


@pytest.mark.parametrize(
    "header",
    [
        "sentence1\tsentence2\tgold_label\tlabel1",
        "question1\tquestion2\tis_duplicate\tid",
        "question\tsentence\tlabel\tindex",
        "#1 String\t#2 String\tQuality\t#1 ID",
    ],
)
def test_glues_pairs(header, load):
    assert load(f'{header}\n"one\ttwo"\tyes\t7\n', "a.tsv").train == [Example(('"one', 'two"'), "yes")]


def test_named_columns_long_cells_and_newlines(load):
    text = "line\n" * 40_000 + "end"
    corpus = load(f'body,reply,stars\n"{text}",ok,5\n', text="body", pair="reply", label="Stars")
    assert corpus.train == [Example((text, "ok"), "5")]


def test_a_folder_holds_out_its_dev_set_or_else_a_share(load, tmp_path):
    load("sentence\tlabel\n" + "".join(f"text {i}\t{i % 11}\n" for i in range(110)), "train.tsv")
    (tmp_path / "test.tsv").write_text("index\tsentence\n0\tunlabelled\n")
    corpus = sentences.load(str(tmp_path), Reading()).drawn(0.2, None, 0, "examples")
    assert sentences.class_names(corpus) == [str(number) for number in range(11)]
    assert sorted(int(example.label) for example in corpus.held_out) == sorted([*range(11)] * 2)
    assert not {*corpus.train} & {*corpus.held_out}
    load("sentence\tlabel\nnew\t3\n", "dev.tsv")
    assert sentences.load(str(tmp_path), Reading()).held_out == [Example(("new",), "3")]


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.csv", "text,review,label\na,b,1\n", "could each be the text column"),
        ("a.csv", "body,label\na,1\n", "no text column.*--text-column"),
        ("a.csv", "text,label\na,Good\nb,good\n", "Spell them alike"),
        ("a.csv", "text,label\na,1\nb,1\n", "only the class '1'"),
        ("a.csv", "text,label\n" + "".join(f"t,{i / 8}\n" for i in range(20)), "not scores"),
        ("a.csv", "text,label,split\na,1,train\nb,2,train\nc,3,dev\n", "the class '3', which is not among"),
        ("a.jsonl", '{"text": "a", "label": 1}\n{"text": "b", "lab', "line 2 is not JSON"),
        ("a.jsonl", '{"text": "a", "label": 1}\n{"text": "b"}', "line 2: 'label' is empty"),
        ("a.jsonl", '{"text": "a", "label": [1, 2]}', "line 1: 'label' holds several values"),
        ("a.jsonl", '{"text": "a", "label": NaN}', "line 1: 'label' is empty"),
        ("a.csv", "text,label\na,01\nb,1\nc,2\n", "the classes '01' and '1'"),
        ("a.csv", "text,label\na,no\nb,yes\nc,#N/A\n", "the label '#N/A' beside 'no' and 'yes'"),
        ("a.csv", "text,label\na,0\nb,1\nc,NA\n", "the label 'NA' beside '0' and '1'"),
        ("a.csv", "text,label,set\na,0,train\nb,1,test\nc,1,\n", "line 4: the split is ''"),
        ("a.csv", "text,label,x,y\na,0,train,val\nb,1,test,train\n", "each hold a split. Give --split-column"),
        ("a.csv", 'text,label\n"a\nb",1\nc,\n', "line 4: 'label' is empty"),
        ("a.csv", "text,label,set\na,0,\nb,1,\nc,1,test\n", "line 2: the split is ''"),
        ("a.csv", "text,label\na,0\nb,1\nc,None\n", "the label 'None'"),
        ("a.csv", "text,label\na,0.5\nb,0.50\n", "Spell them alike"),
        ("a.csv", "text,label\na,cat\nb,dog\nc,NA\n", "the label 'NA' beside 'cat' and 'dog'"),
        ("a.csv", "text,label,slide,donor\na,0,1,1\nb,1,1,1\n", "'slide' and 'donor' .* Give --group-column"),
        ("a.csv", "text,label,donor\na,0,1\nb,1,1\nc,1,\n", "line 4: 'donor' is empty.* --group-column none"),
        ("a.csv", "text,label,donor,split\na,0,1,train\nb,1,2,train\nc,1,1,val\n", "group '1' is in the train and"),
        ("a.jsonl", "7\n", "line 1 is not an object"),
    ],
)
def test_what_cannot_be_used_is_explained(name, text, message, load):
    with pytest.raises(UserError, match=message):
        data = load(text, name)
        sentences.class_names(data)
        data.check("examples")


def test_a_name_in_tensorflow_datasets(tmp_path, monkeypatch):
    """The library's own builder for GLUE's RTE, on files of that layout."""
    library = tfds.library()
    monkeypatch.setattr("tensorflow_datasets.core.constants.DATA_DIR", str(tmp_path / "prepared"))
    (tmp_path / "RTE").mkdir()
    for split in ("train", "dev", "test"):
        rows = f"index\tsentence1\tsentence2\tlabel\n0\t{split} one\ttwo\tnot_entailment\n"
        (tmp_path / "RTE" / f"{split}.tsv").write_text(rows)
    monkeypatch.setattr(library.download.DownloadManager, "download_and_extract", lambda *_: tmp_path)
    corpus = sentences.load("glue/rte", Reading())
    assert corpus.train == [Example(("train one", "two"), "not_entailment")]
    assert corpus.held_out == [Example(("dev one", "two"), "not_entailment")]


@pytest.mark.parametrize(
    ("names", "note"),
    [(["AA", "Aa", "aa"], "differ only in their capitals"), (["EU", "NA"], "'NA' is taken as a class")],
)
def test_odd_names_that_are_classes(names, note, load, capsys):
    assert sentences.class_names(load("text,label\n" + "".join(f"t,{name}\n" for name in names))) == names
    assert note in capsys.readouterr().err


@pytest.mark.parametrize("heading", ["split", "set", "Usage"])
def test_a_split_column_under_any_heading_with_unlabelled_test_rows(heading, load):
    text = f"text,label,{heading}\na,0,train\nb,1,Training\nc,0,val\nd,1,test\n"
    assert [[each.texts[0] for each in part] for part in load(text + "e,,test\n").parts.values()] == [
        ["a", "b"],
        ["c"],
        ["d"],
    ]
    assert len(load(text, split="none").train) == 4


def test_a_column_called_set_may_hold_something_else(load):
    assert len(load("text,label,set\na,0,train\nb,1,chess\nc,0,tea\n").train) == 3


@pytest.mark.parametrize(
    "heading", ["patient", "Subject ID", "slide", "donor", "tcga_case_id", "PatientNo.", "Pacjent"]
)
def test_a_column_of_patients_gives_the_groups(heading, load, capsys):
    rows = [f"text {at},{at % 2},P{at // 4},{at},{at % 3}" for at in range(40)]
    text = "\n".join([f"text,label,{heading},specimen,patient age", *rows])
    for group, is_apart in ((None, True), ("none", False)):
        data = load(text, group=group).drawn(0.3, None, 0, "")
        train, held_out = ({int(each.texts[0][5:]) // 4 for each in part} for part in (data.train, data.held_out))
        assert train.isdisjoint(held_out) == is_apart
        assert (f"Each {heading!r} of" in capsys.readouterr().err) == is_apart


def test_a_patient_in_two_files_is_refused_though_neither_repeats_one(load, tmp_path):
    load("text,label,patient\na,0,P1\nb,1,P2\n", "train.csv")
    load("text,label,patient\nc,0,P1\n", "dev.csv")
    with pytest.raises(UserError, match="The group 'P1' is in the train and the validation split"):
        sentences.load(str(tmp_path), Reading()).check("examples")
    assert len(sentences.load(str(tmp_path), Reading(split="none")).train) == 3


def test_no_sheet_of_examples_is_passed_over(tmp_path):
    book = openpyxl.Workbook()
    for sheet in (book.active, book.create_sheet("April")):
        for row in (["text", "label"], ["good", 1]):
            sheet.append(row)
    book.save(tmp_path / "t.xlsx")
    with pytest.raises(UserError, match=r"The sheets 'Sheet' and 'April' .* both have examples"):
        sentences.load(str(tmp_path / "t.xlsx"), Reading())


@pytest.mark.parametrize("last", ["external test", "evaluation"])
def test_a_folders_training_file_may_mark_rows_to_hold_out(last, load, tmp_path):
    load(f"text,label,set\na,0,train\nb,1,train\nc,0,val\nd,1,{last}\n", "train.csv")
    assert [len(part) for part in sentences.load(str(tmp_path), Reading()).parts.values()] == [2, 1, 1]
