"""Labels whose stated image size precedes the EXIF rotation."""

import pytest
from PIL import ExifTags, Image, ImageOps

from tests.data.formats.utilities import assert_refused, format_xml, write_coco, write_voc
from vda.data.formats import read_labelled


def write_rotated_image(file, orientation):
    """Write a 200x100 image, and return the displayed extent of its block at [150, 10, 190, 40]."""
    image, exif = Image.new("L", (200, 100)), Image.Exif()
    image.paste(255, (150, 10, 190, 40))
    exif[ExifTags.Base.Orientation] = orientation
    file.parent.mkdir(parents=True, exist_ok=True)
    image.save(file, exif=exif)
    with Image.open(file) as saved:
        return list(ImageOps.exif_transpose(saved).point(lambda value: value > 128).getbbox())


@pytest.mark.parametrize("orientation", [5, 6, 7, 8])
def test_boxes_in_stored_coordinates_are_rotated(root, orientation):
    expected = write_rotated_image(root / "JPEGImages/0.jpg", orientation)
    file = write_coco(root / "a.json", [[150, 10, 40, 30]], (200, 100))
    box = format_xml(xmin=151, ymin=11, xmax=190, ymax=40)
    size = format_xml(size=format_xml(width=200, height=100))
    for name in file, write_voc(root, format_xml(name="car", bndbox=box), header=size):
        dataset = read_labelled(name)
        assert dataset.boxes.tolist() == [expected] and dataset.sizes.tolist() == [[100, 200]]


def test_boxes_in_displayed_coordinates_disambiguate_other_images(root):
    names = "0.jpg", "1.jpg"
    for name in names:
        write_rotated_image(root / name, 6)
    file = write_coco(root / "a.json", [[10, 20, 30, 40], [10, 120, 30, 40]], (200, 100), names)
    dataset = read_labelled(file)
    assert dataset.boxes.tolist() == [[10, 20, 40, 60], [10, 120, 40, 160]]
    assert dataset.sizes.tolist() == [[100, 200]] * 2
    assert_refused(write_coco(file, [[10, 20, 30, 40]], (200, 100)), "0.jpg, which its EXIF")
