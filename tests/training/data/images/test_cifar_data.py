import os
import pickle
import shutil
import struct
from pathlib import Path

import numpy as np
import pytest

from training import UserError
from training.data.images import cifar, plain_pickle

NAMES = ["cifar10", "cifar100"]


def pack(folder, archive):
    return Path(shutil.make_archive(archive, "gztar", folder.parent, folder.name))


def assert_same(loaded, expected):
    np.testing.assert_equal([cifar.stacked(loaded.train), cifar.stacked(loaded.test)], [expected.train, expected.test])
    assert [each.label for each in loaded.test] == [expected.class_names[label] for label in expected.test.labels]


@pytest.mark.parametrize("layout", ["binary", "python"])
@pytest.mark.parametrize("name", NAMES)
def test_every_layout_gives_the_same_arrays(name, layout, synthetic, write_layout, tmp_path, capsys):
    folder = write_layout(tmp_path / "unpacked", name, layout)
    archive = pack(folder, tmp_path / "packed" / f"cifar-{name[5:]}-{layout}")
    for place in (folder, folder.parent, archive, archive.parent):
        assert_same(cifar.load(name, str(place)), synthetic(name))
    assert "100 training and 30 test images" in capsys.readouterr().err


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_class_names_saved_on_windows(encoding, synthetic, write_layout, tmp_path):
    names = write_layout(tmp_path) / "batches.meta.txt"
    names.write_text(names.read_text() + "\n\n", encoding=encoding, newline="\r\n")
    assert cifar.load("cifar10", str(tmp_path)).train[0].class_names == synthetic("cifar10").class_names


@pytest.mark.parametrize(
    ("layout", "file", "damage", "cause"),
    [
        ("binary", "data_batch_3.bin", lambda content: content[:-1], "not a whole number of 3,073-byte records"),
        ("binary", "test_batch.bin", lambda content: b"", "no labelled 32×32 images"),
        ("binary", "test_batch.bin", lambda content: b"\x0a" + content[1:], "labels outside 0 to 9"),
        ("binary", "batches.meta.txt", lambda content: content[:13], "2 classes, not 10"),
        ("python", "data_batch_2", lambda content: content[:5000], "truncated"),
        ("python", "data_batch_2", lambda content: pickle.dumps({}), "no labelled 32×32 images"),
    ],
)
def test_a_damaged_file_is_named(layout, file, damage, cause, write_layout, tmp_path):
    path = write_layout(tmp_path, layout=layout) / file
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(UserError, match=f"{file} is truncated or damaged: .*{cause}.*Download it again"):
        cifar.load("cifar10", str(tmp_path))


def test_a_missing_file_is_named(write_layout, tmp_path):
    (write_layout(tmp_path) / "data_batch_4.bin").unlink()
    with pytest.raises(UserError, match=r"lacks data_batch_4\.bin\."):
        cifar.load("cifar10", str(tmp_path))


@pytest.mark.parametrize("kept", [0, 100_000, -4])
def test_a_truncated_archive_is_refused(kept, write_layout, tmp_path):
    archive = pack(write_layout(tmp_path), tmp_path / "cifar")
    archive.write_bytes(archive.read_bytes()[:kept])
    with pytest.raises(UserError, match=r"cifar\.tar\.gz is truncated"):
        cifar.load("cifar10", str(archive))


def test_a_wrong_folder_starts_no_download(served, write_layout, tmp_path):
    with pytest.raises(UserError, match="does not exist"):
        cifar.load("cifar10", str(tmp_path / "typo"))
    with pytest.raises(UserError, match="holds no cifar100"):
        cifar.load("cifar100", str(write_layout(tmp_path, "cifar10")))


def test_a_pickle_that_would_run_code_is_refused(write_layout, tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    (write_layout(tmp_path, layout="python") / "data_batch_1").write_bytes(pickle.dumps({b"data": MakesAFolder()}))
    with pytest.raises(UserError, match=r"data_batch_1 .* asks to run \w+\.mkdir"):
        cifar.load("cifar10", str(tmp_path))
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("protocol", [2, 4, 5])
def test_pickled_arrays(protocol, order):
    array = np.arange(6, dtype=np.uint8).reshape(2, 3).copy(order)
    np.testing.assert_array_equal(plain_pickle.loads(pickle.dumps({"data": array}, protocol))["data"], array)
    with pytest.raises(ValueError, match="not of uint8"):
        plain_pickle.loads(pickle.dumps({"data": array.astype(object)}, protocol))


def test_a_pickle_from_python_2_like_the_official_ones():
    content = (
        b"\x80\x02}U\x04datacnumpy.core.multiarray\n_reconstruct\ncnumpy\nndarray\nK\x00\x85U\x01b\x87R"
        b"(K\x01K\x01K\x03\x86cnumpy\ndtype\nU\x02u1K\x00K\x01\x87R"
        b"(K\x03U\x01|NNNJ\xff\xff\xff\xffJ\xff\xff\xff\xffK\x00tb\x89T" + struct.pack("<i", 3) + b"\x00\x80\xfftbs."
    )
    assert plain_pickle.loads(content)["data"].tolist() == [[0, 128, 255]]


def test_tfds_downloads_to_its_own_folder_by_default(served, synthetic, write_layout, tmp_path, capsys):
    pack(write_layout(tmp_path, "cifar100"), served / "cifar100")
    assert_same(cifar.load("cifar100", None), synthetic("cifar100"))
    assert (tmp_path / "default" / "cifar100").is_dir()
    assert capsys.readouterr().out == ""


def test_tfds_in_a_given_folder_from_failed_download_to_truncated_copy(served, synthetic, write_layout, tmp_path):
    folder = tmp_path / "empty"
    folder.mkdir()
    with pytest.raises(UserError, match=r"Could not download and prepare cifar10: .*404.*\n.*--data"):
        cifar.load("cifar10", str(folder))

    archive = pack(write_layout(tmp_path), served / "cifar10")
    assert_same(cifar.load("cifar10", str(folder)), synthetic("cifar10"))

    archive.unlink()
    shutil.rmtree(folder / "downloads")
    assert_same(cifar.load("cifar10", str(folder)), synthetic("cifar10"))

    shard = next(folder.glob("cifar10/*/*train.tfrecord*"))
    shard.write_bytes(shard.read_bytes()[:50_000])
    with pytest.raises(UserError, match="missing or truncated"):
        cifar.load("cifar10", str(folder))


def test_a_download_that_is_cut_short(served, write_layout, tmp_path):
    archive = pack(write_layout(tmp_path), served / "cifar10")
    archive.write_bytes(archive.read_bytes()[:100_000])
    with pytest.raises(UserError, match="Could not download and prepare cifar10"):
        cifar.load("cifar10", None)
