"""`-o` for settings that hold text."""

from pathlib import Path

import pytest
from helpers import TINY

from ppcomo import UserError
from ppcomo.config import load_config
from ppcomo.config.layers import parse_override

SIGNS = [*",|;:# \t-*&!%@?>=\"'", "\N{FULLWIDTH COMMA}"]


def value_of(key, typed):
    return parse_override(f"DataLoader.Train.dataset.{key}={typed}")[1]


@pytest.mark.parametrize("key", ["delimiter", "label_column", "a_users_own_separator"])
def test_a_sign_is_itself(key):
    assert [value_of(key, sign) for sign in SIGNS] == SIGNS
    assert value_of(key, r"\t") == "\t"


@pytest.mark.parametrize(
    "key", ["delimiter", "label_column", "image_column", "title", "no_weight_decay_name"]
)
def test_text_is_taken_as_typed(key):
    texts = ["Class #", "0", "007", "1.10", "true", "a: b", "[kg] weight", "||", "~", "类别"]
    texts += ['"a" or "b"', "'tis", "  "]
    assert [value_of(key, text) for text in texts] == texts


def test_quoted_text_and_the_default_keep_their_meaning():
    meant = {"','": ",", '"|"': "|", "' '": " ", r'"\t"': "\t", "'Class #'": "Class #", "''": ""}
    meant |= {"'null'": "null", " ; ": ";", "": None, "None": None, "null": None}
    assert {typed: value_of("delimiter", typed) for typed in meant} == meant


@pytest.mark.parametrize("typed", ["[3,32", "[", "{", "{name: SGD", "[1,,2]", "'open"])
def test_a_malformed_list_or_mapping_is_refused(typed):
    with pytest.raises(UserError, match=r"-o Global\.image_shape, line 1: not valid YAML"):
        parse_override(f"Global.image_shape={typed}")


def test_a_sign_in_place_of_a_number_is_refused():
    with pytest.raises(UserError, match=r"Global\.epochs should be a valid integer"):
        load_config(TINY, ["Global.epochs=#"])


@pytest.mark.parametrize(("typed", "sign"), [(",", ","), ("#", "#"), (r"\t", "\t"), (" ", " ")])
def test_a_list_is_read_with_the_delimiter_typed(typed, sign, folders):
    (folders / "list.txt").write_text(f"train/blue/0.png{sign}0\ntrain/red/0.png{sign}1\n")
    key = "DataLoader.Train.dataset"
    section = f"{key}={{name: ImageNetDataset, cls_label_path: data/list.txt}}"
    source = load_config(TINY, [section, f"{key}.delimiter={typed}"]).split("Train").dataset
    assert source.delimiter == sign
    assert source.load(Path("data"), train=True).labels.tolist() == [0, 1]
