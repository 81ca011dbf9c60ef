import numpy as np
import pytest
from concept_sets import Sample, random_samples, read_rows, write_rows, write_set
from PIL import Image

from ppcomo.dissect.broden import Broden
from ppcomo.utils.errors import UserError

MASK = np.array([[0, 7], [256, 513]])


@pytest.fixture
def concepts(tmp_path):
    sample = Sample(np.zeros((4, 4, 3), "u1"), (2, 2), {"object": [MASK], "scene": [1100]})
    return write_set(tmp_path / "set", [sample] * 3)


def set_cell(path, line, column, text):
    rows = read_rows(path)
    rows[line - 1][rows[0].index(column)] = text
    write_rows(path, rows)


def refusal(folder):
    with pytest.raises(UserError) as caught:
        Broden.read(folder)
    return str(caught.value)


def content(folder):
    broden = Broden.read(folder)
    labels = map(broden.labels, range(len(broden.entries)))
    return broden.concepts, [(it.size, it.whole.tolist(), it.pixels.tolist()) for it in labels]


@pytest.mark.parametrize(
    ("file", "column", "text", "words"),
    [
        ("index.csv", "object", "all/gone.png", "the mask 'all/gone.png' is missing"),
        ("index.csv", "object", "x" * 5000 + ".png", "is missing"),
        ("index.csv", "object", "x" * 200_000, "field larger"),
        ("index.csv", "image", "", "the image '' is missing"),
        ("index.csv", "scene", "street", "'street' is neither"),
        ("index.csv", "scene", "-1", "'-1' is neither"),
        ("index.csv", "scene", "99", "label 99 is not in label.csv"),
        ("index.csv", "sh", "tall", "sh should be a number"),
        ("index.csv", "sw", "0", "sw should be a number"),
        ("index.csv", "sw", "100000", "at most 4096"),
        ("index.csv", "sw", "3", "it is 2 x 2, not 2 x 3"),
        ("label.csv", "number", "1", "label 1 is listed twice"),
        ("label.csv", "number", "70000", "from 1 to 65535"),
        ("label.csv", "category", "object(many)", "category should be like"),
        ("label.csv", "category", "", "category should be like"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_cell_is_reported_with_its_line(concepts, file, column, text, words):
    set_cell(concepts / file, 3, column, text)
    message = refusal(concepts)
    assert f"{file}, line 3: " in message
    assert words in message


def test_damaged_files_are_all_reported_with_their_lines(concepts):
    mask = concepts / "images/all/0_object0.png"
    mask.write_bytes(mask.read_bytes()[:45])
    (concepts / "images/all/1.png").write_text("no image")
    Image.new("RGB", (2, 2), (5, 1, 0)).save(concepts / "images/all/2_object0.png")
    first, second, third = refusal(concepts).splitlines()
    assert "line 2: cannot use the mask" in first
    assert "line 3: cannot read" in second
    assert "line 4: all/2_object0.png holds label 261" in third


def test_short_and_long_rows_are_reported_and_blank_lines_count(concepts):
    header, good, short, long = read_rows(concepts / "index.csv")
    write_rows(concepts / "index.csv", [header, good, [], short[:5], [*long, "more"]])
    first, second = refusal(concepts).splitlines()
    assert "line 4: the row has 5 cells" in first
    assert "line 5: the row has 13 cells" in second


def test_a_flood_of_problems_is_cut_short(concepts):
    write_rows(concepts / "index.csv", [read_rows(concepts / "index.csv")[0], *[["x"]] * 1000])
    assert len(refusal(concepts).splitlines()) == 21


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "no column image, sh, sw"),
        ("image,sh,sw,objects\n", "names no category"),
        (
            "image,sh,sw,object,colour\n",
            "category color, and these columns are no category: colour",
        ),
        ("image,sh,sw,object,object\n", "object twice"),
        ("image,sh,sw,object\n", "lists no images"),
    ],
)
def test_a_useless_index_is_refused(concepts, text, words):
    (concepts / "index.csv").write_text(text)
    assert words in refusal(concepts)


def test_a_column_of_notes_changes_nothing(concepts):
    expected = content(concepts)
    write_rows(concepts / "index.csv", [[*it, "notes"] for it in read_rows(concepts / "index.csv")])
    assert content(concepts) == expected


def test_another_folder_is_refused(tmp_path):
    assert "is not a concept set" in refusal(tmp_path)


@pytest.mark.parametrize("delimiter", ",;\t")
def test_files_from_a_spreadsheet_read_as_clean_ones(tmp_path, delimiter):
    folder = write_set(tmp_path / "set", random_samples(5))
    clean = content(folder)
    for path in folder.glob("*.csv"):
        header, *rows = read_rows(path)
        rows = [[f" {cell} ".replace("/", "\\") for cell in row] for row in rows]
        rows = [[name.title() for name in header], *rows, [""] * len(header)]
        write_rows(path, [[*reversed(row), ""] for row in rows], delimiter=delimiter)
        path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes())
    assert content(folder) == clean


@pytest.mark.parametrize("mode", ["P", "RGBA", "I;16"])
def test_a_mask_means_the_same_in_any_mode(concepts, mode):
    clean, path = content(concepts), concepts / "images/all/0_object0.png"
    with Image.open(path) as mask:
        forms = {"P": Image.frombytes("P", (2, 2), bytes(range(4))), "RGBA": mask.convert("RGBA")}
        forms["P"].putpalette(mask.tobytes())  # `quantize` may merge such near colours.
    forms.get(mode, Image.fromarray(MASK.astype("u2"))).save(path)
    assert content(concepts) == clean
