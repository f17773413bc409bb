import itertools
import json

import nibabel
import numpy as np
import pytest
import tifffile

from training import UserError
from training.data.segmentation import masks, scans, volumes

VALUES = np.arange(5 * 6 * 7, dtype=np.int16).reshape(5, 6, 7)
AFFINE = nibabel.affines.from_matvec(nibabel.eulerangles.euler2mat(0.1, 0.2) * [0.5, 1, 3], [10, -20, 30])
TURNS = [
    [*zip(order, signs, strict=True)]
    for order in itertools.permutations(range(3))
    for signs in ([1, 1, 1], [-1, 1, -1])
]


def nifti(path, values=VALUES, affine=AFFINE, turn=TURNS[0]):
    nibabel.Nifti1Image(values, affine).as_reoriented(np.array(turn)).to_filename(path)
    return path


@pytest.mark.parametrize("turn", TURNS)
def test_every_orientation_reads_alike_and_is_written_back_as_it_was(turn, tmp_path):
    scan = scans.read([path := nifti(tmp_path / "a.nii.gz", turn=turn)], 3)
    np.testing.assert_array_equal(scan.values[..., 0], VALUES)
    assert scan.spacing == pytest.approx([0.5, 1, 3])
    scans.require_one_grid(path, scan, path, volumes.read(nifti(tmp_path / "upright.nii")))
    volumes.write(np.uint8(VALUES), path, tmp_path / "mask.nii.gz")
    image, mask = nibabel.load(path), nibabel.load(tmp_path / "mask.nii.gz")
    np.testing.assert_array_equal(mask.dataobj, image.dataobj)
    np.testing.assert_array_equal(mask.affine, image.affine)
    assert mask.get_data_dtype() == np.uint8


def test_a_mask_takes_neither_the_scale_nor_the_channels_of_its_image(tmp_path):
    image = nibabel.Nifti1Image(np.stack([VALUES / 7 - 1000] * 2, axis=-1), np.eye(4), dtype=np.int16)
    image.header.set_xyzt_units("micron")
    image.to_filename(path := tmp_path / "a.nii")
    scan = scans.read([path], 3, [1])
    np.testing.assert_allclose(scan.values[..., 0], VALUES / 7 - 1000, atol=0.01)
    assert scan.spacing == pytest.approx([0.001] * 3)
    volumes.write(np.uint8(VALUES), path, tmp_path / "mask.nii")
    np.testing.assert_array_equal(nibabel.load(tmp_path / "mask.nii").dataobj, VALUES)


@pytest.mark.parametrize("change", [np.diag([-1, 1, 1, 1]), np.diag([1, 1, 2, 1]), np.eye(4) + np.eye(4, k=3)])
def test_a_mask_that_lies_elsewhere_is_refused(change, tmp_path):
    image, mask = nifti(tmp_path / "a.nii"), nifti(tmp_path / "mask.nii", affine=AFFINE @ change)
    with pytest.raises(UserError, match=r"mask\.nii has another orientation, spacing or origin"):
        scans.require_one_grid(image, volumes.read(image), mask, masks.read(mask, 3).scan)


def test_values_that_are_not_finite_become_the_lowest(tmp_path):
    values = np.where(VALUES > 200, np.nan, VALUES - 50).astype(np.float32)
    assert scans.read([nifti(tmp_path / "a.nii", values)], 3).values.ravel()[-10:].tolist() == [150] + [-50] * 9


def page_by_page(path):
    for page in VALUES:
        tifffile.imwrite(path, page, append=True)


def with_a_side_file(path):
    tifffile.imwrite(path, VALUES)
    path.with_name("a.json").write_text(json.dumps({"spacing": [0.003, 0.0005, 0.00025]}))


IMAGEJ = {"imagej": True, "resolution": (4, 2), "metadata": {"axes": "ZYX", "spacing": 3, "unit": "micron"}}
OME = {"axes": "CZYX", "PhysicalSizeZ": 3, "PhysicalSizeY": 500, "PhysicalSizeYUnit": "nm", "PhysicalSizeX": 0.25}


@pytest.mark.parametrize(
    ("write", "has_spacing"),
    [
        (lambda path: tifffile.imwrite(path, VALUES), False),
        (lambda path: tifffile.imwrite(path, VALUES, imagej=True), False),
        (page_by_page, False),
        (with_a_side_file, True),
        (lambda path: tifffile.imwrite(path, VALUES, **IMAGEJ), True),
        (lambda path: tifffile.imwrite(path, np.stack([VALUES, -VALUES]), ome=True, metadata=OME), True),
    ],
)
def test_tiff_stacks_keep_their_spacing(write, has_spacing, tmp_path):
    write(path := tmp_path / "a_0000.tif")
    volumes.write(np.uint8(VALUES), path, tmp_path / "mask.tif")
    for scan in (volumes.read(path), masks.read(tmp_path / "mask.tif", 3).scan):
        np.testing.assert_array_equal(scan.values[..., 0], VALUES)
        assert scan.spacing == (pytest.approx([0.003, 0.0005, 0.00025]) if has_spacing else None)


def test_damaged_and_huge_files_are_named(tmp_path):
    path = nifti(tmp_path / "a.nii.gz")
    path.write_bytes(path.read_bytes()[:-200])
    with pytest.raises(UserError, match=r"a\.nii\.gz cannot be read"):
        volumes.read(path)
    header = nibabel.Nifti1Header()
    header.set_data_shape((30_000,) * 3)
    (tmp_path / "huge.nii").write_bytes(header.binaryblock + bytes(4))
    with pytest.raises(UserError, match="it has 27,000,000,000,000 values"):
        volumes.read(tmp_path / "huge.nii")
