import pytest

from framework import UsageError
from framework.data.datasets.voc import read_voc


def box(name, *edges):
    corners = "".join(
        f"<{key}>{edge}</{key}>" for key, edge in zip(("xmin", "ymin", "xmax", "ymax"), edges, strict=True)
    )
    return f"<object><name>{name}</name><bndbox>{corners}</bndbox></object>"


def write(folder, objects, listing="a\nb\n"):
    for part in ("Annotations", "ImageSets/Main"):
        (folder / part).mkdir(parents=True)
    (folder / "ImageSets/Main/val.txt").write_bytes(listing.encode())
    for name, content in (("a", ""), ("b", objects)):
        size = "<size><width>64</width><height>48</height></size>"
        (folder / f"Annotations/{name}.xml").write_text(f"<annotation>{size}{content}</annotation>")
    return folder


@pytest.mark.parametrize("listing", ["a\nb", "\ufeffa \r\n\r\nb\r\n"])
def test_boxes_count_from_zero_and_those_with_no_area_go(tmp_path, listing):
    records = read_voc(
        write(tmp_path, box("\n dog ", 1, 2.5, 10, 20) + box("cat", 5, 5, 5, 5), listing), "val", ["cat", "dog"]
    )
    assert [record["annotations"] for record in records] == [[], [{"category_id": 1, "bbox": [0, 1.5, 10, 20]}]]
    assert (records[1]["height"], records[1]["width"], records[1]["file_name"]) == (
        48,
        64,
        f"{tmp_path}/JPEGImages/b.jpg",
    )


@pytest.mark.parametrize(
    ("objects", "listing", "message"),
    [
        (box("Dog", 1, 1, 2, 2), "a\nb", r"Sample 1 .*b\.xml: 'Dog' is not among .* Did you mean 'dog'"),
        (box("dog", "1,5", 1, 2, 2), "a\nb", r"Sample 1 .*b\.xml: bndbox/xmin is '1,5'"),
        ("<object>", "a\nb", r"Sample 1 .*b\.xml: mismatched tag"),
        ("", "a\nb\nc", r"Sample 2 .*c\.xml: .*No such file"),
    ],
)
def test_a_bad_annotation_is_named_with_its_sample(tmp_path, objects, listing, message):
    with pytest.raises(UsageError, match=message):
        read_voc(write(tmp_path, objects, listing), "val", ["cat", "dog"])
