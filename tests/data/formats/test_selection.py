"""Selecting a subset of a dataset with a ?query."""

from tests.data.formats.utilities import assert_refused, get_box_set
from tests.helpers import layouts
from tests.helpers.layouts import write_lines
from vda.data.formats import read_labelled, read_unlabelled


def test_query_selects_parts_and_errors_list_valid_values(root):
    for scene, variant in ("Scene01", "clone"), ("Scene01", "fog"), ("Scene18", "fog"):
        layouts.write_vkitti2(root, scene, variant)

    def list_sequences(query):
        files = read_labelled(f"{root}?{query}").files
        assert files.tolist() == read_unlabelled(f"{root}?{query}").files.tolist()
        return sorted({"/".join(file.split("/")[-6:-4]) for file in files})

    assert list_sequences("scene=1") == ["Scene01/clone", "Scene01/fog"]
    assert list_sequences("scene=Scene01,18&variant=FOG") == ["Scene01/fog", "Scene18/fog"]
    assert list_sequences("scene!=1") == ["Scene18/fog"]
    assert get_box_set(read_labelled(f"{root}?camera=1&scene=18")) == {("Van", 5, 6, 55, 66, False)}
    assert_refused(f"{root}?scene=8", "has no scene '8'. It has 'Scene01', 'Scene18'")
    assert_refused(
        f"{root}?weather=fog", "unknown key 'weather'. It has 'scene', 'variant', 'camera'"
    )
    assert_refused(f"{root}?scene=18&variant=clone", "leaves no images")
    assert_refused(f"{root}?scene", "expected KEY=a,b")
    assert_refused(f"{root}?min_height=tall", "expected one number")


def test_list_file_selects_images(root):
    write_lines(
        layouts.write_kitti_object(root) / "ImageSets/val.txt", "000002", "", "D:\\old\\000001.png"
    )
    for name in f"{root}?list=val", f"{root}/training?list=val.txt", root / "ImageSets/val.txt":
        assert get_box_set(read_labelled(name), 1) == {("Car", 0, 0, 40, 48, False)}
        assert len(read_unlabelled(name)) == 2
    assert read_labelled(f"{root}?list!=val").image_indices.tolist() == [0, 0]
    write_lines(root / "typo.txt", "000002", "000003")
    assert_refused(f"{root}?list=typo", "typo.txt:2: '000003' names no image")
    assert_refused(f"{root}?list=none", "found no list file none")
